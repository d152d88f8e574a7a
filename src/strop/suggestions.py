"""Near names, for messages about one that matched nothing."""

import difflib
from collections.abc import Iterable

_SHOWN = 3


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A sentence that starts with a space, or nothing."""
    spellings = {option.lower(): option for option in known}
    containing = [option for option in spellings if name and name.lower() in option]
    near = dict.fromkeys([*sorted(containing, key=len), *difflib.get_close_matches(name.lower(), spellings, _SHOWN)])
    return f" Did you mean {' or '.join(repr(spellings[option]) for option in list(near)[:_SHOWN])}?" if near else ""
