"""Command lines as this system's users write them."""

import sys
from collections.abc import Iterable

if sys.platform == "win32":
    from strop.system.windows.shell import expand_wildcards, quote, split
else:
    from shlex import quote, split

    def expand_wildcards(word: str) -> list[str]:
        """The shell has done so."""
        return [word]


__all__ = ["expand_wildcards", "join", "quote", "split"]


def join(words: Iterable[str]) -> str:
    """Return a command line that a user can copy into a shell."""
    return " ".join(map(quote, words))
