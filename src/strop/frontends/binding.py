"""What a caller settles about a model before any front end reads it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from strop.ir.loops import Array

SOLE_INPUT = ""  # in the place of a name: the model's one open input


@dataclass(frozen=True)
class Binding:
    """What the caller settles about a model."""

    shapes: Mapping[str, Sequence[int]] = field(default_factory=dict)  # of inputs with open dimensions
    outputs: Sequence[str] = ()  # any values of the graph, in the place of its own outputs
    values: Mapping[str, Array] = field(default_factory=dict)  # of inputs that are to be constants
    dims: Mapping[str, int] = field(default_factory=dict)  # of open dimensions, by their names
    is_open: bool = False  # whether the dimensions that remain become symbols. Otherwise they are an error
