"""Operators that fit no tensor expression, because data decides where they write."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from strop.ir.builder import KernelBuilder
from strop.ir.loops import Array, View
from strop.ops.base import Op


@dataclass(frozen=True)
class Procedure(Op, ABC):
    """`define` only checks the inputs and returns a placeholder. Nothing is fused after a procedure."""

    @abstractmethod
    def evaluate(self, *arrays: Array) -> Array:
        """Compute the output in NumPy. This defines the operator."""

    @abstractmethod
    def emit(self, k: KernelBuilder, inputs: Sequence[View], output: View) -> None:
        """Write the same computation as loop IR, for any strides."""
