"""How a convolution of narrow numbers reads its patches in whole words, whatever its channels and its layout.

A dot instruction takes a *word* of several neighbouring inputs at once. So a patch is cut into *stretches* of inputs
that lie side by side: the channels of one tap or, where the pixels have no gaps, a whole row of the window. If a
stretch does not end with a word, its last word is moved back, and the inputs that it repeats meet zero weights:

    inputs   a b c d e f        words   a b c d | c d e f        weights   A B C D | 0 0 E F

That reads nothing outside the stretch. Only one that is shorter than a word reads on, and therefore needs a copy.

In a copy with room after its end, any stretch of integers may read on. Floats may not do either, since a zero weight
does not hide an infinity. Their last word is cut short.
"""

from typing import Literal, NamedTuple

import numpy as np

from strop.graph.task import Operand
from strop.ir.dtypes import DType
from strop.ir.loops import Array, round_up
from strop.ir.sizes import Dim
from strop.targets.dots import Dot
from strop.templates.correlation import Correlation
from strop.templates.operands import CHANNEL


class Stretches(NamedTuple):
    """How a convolution's patches are cut."""

    length: int
    word: int  # the inputs in one
    is_row: bool  # whether each is a row of the window, and not one tap
    is_copied: bool  # whether they are read from a channels-last copy of the input
    last_word: Literal["moved_back", "reads_on", "cut"] = "moved_back"

    @staticmethod
    def of(conv: Correlation, x: Operand, dot: Dot, copies: bool, lanes: int = 1) -> "Stretches":
        """With `copies`, a copy pads and widens the input. Otherwise each tile checks its taps and widens them.

        Given `lanes`, a word is the inputs of that many lanes.
        """
        word = dot.products * lanes
        wants_copy = copies and (conv.is_padded or copied_dtype(dot) != dot.left)
        if (x.strides[CHANNEL] == 1 or conv.channels == 1) and not wants_copy:
            is_row = not conv.is_padded and _has_whole_rows(conv, x.strides[-1])
            length = conv.channels * (conv.window[-1] if is_row else 1)
            if length >= word:
                return Stretches(length, word, is_row, is_copied=False)
        is_row = _has_whole_rows(conv, x.shape[CHANNEL])
        return Stretches(conv.channels * (conv.window[-1] if is_row else 1), word, is_row, is_copied=True)

    @staticmethod
    def of_codes(conv: Correlation, dot: Dot) -> "Stretches":
        """For a rounded copy that holds the channels of one group."""
        is_row = _has_whole_rows(conv, conv.channels)
        length = conv.channels * (conv.window[-1] if is_row else 1)
        return Stretches(length, dot.products, is_row, True, "cut" if dot.left.is_float else "reads_on")

    @property
    def steps(self) -> int:
        """The steps of the sum that each takes."""
        return round_up(self.length, self.word)

    @property
    def steps_in_order(self) -> int:
        """Those before the word that is moved back. If there is none, all of them."""
        if self.last_word != "moved_back":
            return self.length if self.last_word == "cut" else self.steps
        return max(self.length - self.length % self.word, self.word)

    def depth(self, conv: Correlation) -> int:
        """Return the steps of a whole patch."""
        return conv.depth // self.length * self.steps

    def spread(self, weights: Array) -> Array:
        """Give weights that are indexed by [group, input of the patch, filter] a row for each step of the sum."""
        groups, depth, filters = weights.shape
        each = weights.reshape(groups, depth // self.length, self.length, filters)
        zeros_at = min(self.steps_in_order, self.length)
        zeros = np.zeros((*each.shape[:2], self.steps - self.length, filters), weights.dtype)
        spread = np.concatenate([each[:, :, :zeros_at], zeros, each[:, :, zeros_at:]], axis=2)
        return spread.reshape(groups, depth // self.length * self.steps, filters)


def copied_dtype(dot: Dot) -> DType:
    """Return the type of a copy of the input. If the instruction takes wider inputs, a copy widens each only once."""
    return dot.inputs_as if dot.inputs_as and dot.inputs_as.bits > dot.left.bits else dot.left


def _has_whole_rows(conv: Correlation, pixel_stride: Dim) -> bool:
    """Whether the taps of one row of the window have no gaps between them, and all phases have as many."""
    axis = conv.axes[-1]
    return len(set(axis.tap_counts)) == 1 and conv.window[-1] > 1 and axis.dilation * pixel_stride == conv.channels
