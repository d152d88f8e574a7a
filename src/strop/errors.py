"""The errors that Strop raises. Each message names a cause and a remedy, and fits on a screen."""

import sysconfig
import traceback
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from os import sep
from os.path import dirname
from typing import Self

# A screen has 24 lines of 80 characters. A message starts with its cause and ends with its remedy, so both ends stay.
_HEAD_LINES = 14
_HEAD_CHARACTERS = 1000
_TAIL_LINES = 5
_TAIL_CHARACTERS = 400
_LEAST_CUT = 100  # characters; it is not worth a note to leave out fewer


def shortened(text: str) -> str:
    """Cut the middle out of a text that would not fit on a screen. Cutting it again changes nothing."""
    head = "\n".join(text[:_HEAD_CHARACTERS].split("\n")[:_HEAD_LINES])
    tail = "\n".join(text[-_TAIL_CHARACTERS:].split("\n")[-_TAIL_LINES:])
    left_out = len(text) - len(head) - len(tail)
    if left_out < _LEAST_CUT and text.count("\n") < _HEAD_LINES + _TAIL_LINES:
        return text
    return f"{head} [... {left_out:,} characters left out ...] {tail}"


class Listing:
    """Any number of things in a message. It prints as the first few: `a, b, c and 97 more`."""

    def __init__(self, items: Iterable[str], separator: str = ", ", shown: int = 5) -> None:
        self._items = list(items)
        self._separator = separator
        self._shown = shown

    @property
    def details(self) -> str:
        """All of them."""
        return self._separator.join(self._items) or "none"

    def __str__(self) -> str:
        rest = len(self._items) - self._shown
        if rest <= 1:
            return self.details
        first_few = self._separator.join(self._items[: self._shown])
        gap = self._separator.removeprefix(",")
        return f"{first_few}{gap}and {rest:,} more"


class StropError(Exception):
    """The base class of every error that Strop raises on purpose.

    `str(error)` fits on a screen. It gives only the first few items of a long list, and leaves out the middle of any
    other long message. `error.details` is the whole message.
    """

    _full_forms: tuple[tuple[str, str], ...] = ()  # each part of the message that is abridged, and all of that part

    def __str__(self) -> str:
        return shortened(super().__str__())

    def quoting(self, *parts: "Listing | StropError") -> Self:
        """Note that the message holds the short form of these parts, so that `details` can give them in full."""
        self._full_forms += tuple((str(part), part.details) for part in parts)
        return self

    @property
    def details(self) -> str:
        """The message with nothing left out."""
        text = super().__str__()
        full_forms = dict(self._full_forms)
        if isinstance(self.__context__, StropError):  # a message often quotes the error that led to it
            full_forms.setdefault(str(self.__context__), self.__context__.details)
        for short, full in full_forms.items():
            text = text.replace(short, full)
        return text


class InputError(StropError):
    """A file, option or array that you gave cannot be used. A command then exits with status 2."""


class ModelError(InputError):
    """A model cannot be read, or is not valid."""


class UnsupportedError(ModelError):
    """A valid model uses an operator, attribute or type that Strop lacks."""


class OpenSizeError(UnsupportedError):
    """Something needs a size as a number while the model is compiled, and the size is open."""


class ShapeError(InputError):
    """A shape that is needed was not given, or a shape does not fit where it is used."""


class PluginError(InputError):
    """Your own operator, template, pass or strategy cannot be loaded, or has failed."""


class DatabaseError(StropError):
    """The tuning database cannot be read or written."""


class StoppedError(StropError):
    """A run was stopped because `terminate` was set in its options. The model can run again."""


class NotTunedError(StropError):
    """`strict` was given, and a task has no verified trial on this device."""


@contextmanager
def blaming(part: str) -> Iterator[None]:
    """Report whatever the user's code raises under the name of that part, with the last line of theirs that ran."""
    try:
        yield
    except (Exception, SystemExit) as error:
        ours = (dirname(__file__) + sep, "<frozen")
        libraries = tuple(map(sysconfig.get_path, ("stdlib", "purelib")))
        frames = [x for x in traceback.extract_tb(error.__traceback__) if not x.filename.startswith(ours)]
        theirs = [x for x in frames if not x.filename.startswith(libraries)] or frames[:1]  # an installed plugin's
        place = f" at {theirs[-1].filename}, line {theirs[-1].lineno}" if theirs else ""
        cause = error if isinstance(error, StropError) else f"{type(error).__name__}: {error}"
        raise PluginError(f"{part} failed{place}: {cause}") from error


_warned: ContextVar[list[str] | None] = ContextVar("warned", default=None)


def warn_while_compiling(text: str) -> None:
    """Issue a warning that the user has to see each time, so that the program is not taken from a cache instead."""
    warned = _warned.get()
    if warned is not None:
        warned.append(text)
    warnings.warn(text, stacklevel=3)


@contextmanager
def noting_warnings() -> Iterator[list[str]]:
    """Yield a list of what this thread gives to `warn_while_compiling` inside the block."""
    warned: list[str] = []
    token = _warned.set(warned)
    try:
        yield warned
    finally:
        _warned.reset(token)


def unsupported(feature: str, remedy: str = "Export the model without it") -> UnsupportedError:
    return UnsupportedError(f"Strop does not support {feature}. {remedy}")
