"""Which random numbers a model's next run draws."""

import itertools
import secrets
from collections.abc import Iterator

from strop.ir.dtypes import UINT64


class Draws:
    """A seed, and the numbers of the runs. Any thread may take the next number, and each is given once."""

    seed: int
    runs: Iterator[int]

    def __init__(self) -> None:
        self.restart(None)

    def restart(self, seed: int | None, is_repeated: bool = False) -> None:
        """Start again at run 0, and stay there if `is_repeated`. Without a seed, the system picks one."""
        self._is_chosen = seed is not None
        self.seed = secrets.randbits(UINT64.bits) if seed is None else seed
        self.runs = itertools.repeat(0) if is_repeated else itertools.count()

    def part_from_parent(self) -> None:
        """In a forked child: draw other numbers than the parent does, unless the user has chosen them."""
        if not self._is_chosen:
            self.seed = secrets.randbits(UINT64.bits)
