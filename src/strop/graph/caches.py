"""Caches: the inputs to which a model appends rows, and which it then gives back as outputs.

One program serves two kinds of run. In a plain run, the past and the present have a buffer each, and the past is
copied. If the caller sets the setting `room`, both lie in one buffer that has so many rows, and nothing is copied.
"""

from msgspec import Struct


class Cache(Struct, frozen=True, omit_defaults=True):
    past: str  # the input
    present: str  # the output
    axis: int  # along which it grows
    follows_lengths: bool = False  # whether each sample's new rows end at a length that is data, such as a mask's sum
    window: int = 0  # if not 0, a plain run keeps only about so many of the latest rows. A run in place keeps all
