"""Caches: the inputs to which a model appends rows, and which it then gives back as outputs.

One program serves two kinds of run. In a plain run, the past and the present have a buffer each, and the past is
copied. If the caller sets the setting `room`, both lie in one buffer that has so many rows, and nothing is copied.
"""

from msgspec import Struct


class Cache(Struct, frozen=True, omit_defaults=True):
    past: str  # the input
    present: str  # the output
    axis: int  # along which it grows
    overwrites: bool = False  # whether data may have a run write over rows of the past, and not only after them
