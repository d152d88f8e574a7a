"""One kernel on its way from loop IR to running code: first as text, then built."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace

from strop.ir.host import UNKNOWN_CYCLES
from strop.ir.loops import Packing
from strop.ir.sizes import Dim, value_of


@dataclass(frozen=True)
class Module:
    """A kernel as text for another compiler: LLVM IR, OpenCL C or WGSL."""

    text: str
    digest: str  # equal for kernels that do the same things in the same way
    symbols: tuple[str, ...]  # the name of each stage's function
    extensions: frozenset[str] = frozenset()  # those of its target that it uses
    dots: frozenset[str] = frozenset()  # the names of its dot instructions for integers

    @staticmethod
    def named_by_digest(text: str, placeholder: str, stages: int, sigil: str = "") -> "Module":
        """Give the functions, which `text` calls `{placeholder}0`, `{placeholder}1`, ..., their final names.

        The names hold a hash of the text, so different kernels can be loaded side by side.
        `sigil` is what the language writes before a function's name.
        """
        digest = hashlib.sha256(text.encode()).hexdigest()[:20]
        prefix = f"strop_{digest}_"
        symbols = tuple(f"{prefix}{number}" for number in range(stages))
        return Module(text.replace(placeholder, sigil + prefix), digest, symbols)


@dataclass(frozen=True)
class BuiltKernel:
    """A kernel that its back end can load."""

    digest: str
    code: bytes  # object code, or source text for a GPU's driver
    stages: tuple[tuple[str, Dim], ...]  # each function's symbol, and its number of work items
    packings: dict[int, Packing]  # how to rearrange a constant input, by its position
    shared_bytes: Dim  # of scratch that all threads see
    private_bytes: Dim  # of scratch for each thread
    symbol_values: tuple[int, ...] = ()  # set by `at`; they end the kernel's arguments
    rounds: tuple[tuple[str, Dim], ...] = ()  # of each stage that runs more than once, by its symbol
    extensions: frozenset[str] = frozenset()  # those of its target that it uses
    threads: tuple[tuple[str, int], ...] = ()  # of each stage whose schedule says how many may take part
    cycles: int = UNKNOWN_CYCLES  # of a call on one thread, where a trial is to use as many threads as a model would

    def at(self, values: Sequence[int]) -> "BuiltKernel":
        """Return the same code, ready to be called with these values of its symbols."""
        return replace(
            self,
            stages=tuple((symbol, value_of(items, values)) for symbol, items in self.stages),
            rounds=tuple((symbol, value_of(count, values)) for symbol, count in self.rounds),
            shared_bytes=value_of(self.shared_bytes, values),
            private_bytes=value_of(self.private_bytes, values),
            symbol_values=tuple(values),
        )
