"""Non-maximum suppression: keep the best boxes, and drop those that overlap a better one."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from strop.ir.builder import KernelBuilder
from strop.ir.dtypes import FLOAT32, INDEX, INT64
from strop.ir.expr import FALSE, Expr, cast, clamp, constant, equal, maximum, minimum, where, with_lanes
from strop.ir.lanes import any_lane
from strop.ir.loops import Array, View, round_up
from strop.ir.sizes import Dim
from strop.ir.tensor import Tensor, placeholder
from strop.ops.base import require, require_equal
from strop.ops.non_zero import true_positions
from strop.ops.procedure import Procedure
from strop.ops.sorting import Keys, Sorter, key_type, sort_key

_GROUP = 32  # kept boxes with which a candidate is compared at once
_USUAL_TRIES = 4  # candidates that are looked at, for each box that is kept
_NEARLY = 0.999  # leaves room for the rounding of a product that stands in for a quotient


@dataclass(frozen=True)
class KeptBoxes(Procedure):
    """Inputs: boxes (images, n, 4), scores (images, classes, n), and the scalars `most`, `overlap` and `threshold`.

    The output is (images, classes, capacity). It lists the boxes that each class keeps, best first, and then -1.
    Of boxes with equal scores, the earlier is the better. A class keeps up to `most` boxes. It drops those whose
    intersection over union with a kept one is above `overlap`, and those whose score is not above `threshold`,
    which may be left out.
    """

    kind: ClassVar[str] = "kept_boxes"

    capacity: Dim
    centered: bool = False  # whether a box is its centre and its size, and not two opposite corners

    def define(self, *inputs: Tensor) -> Tensor:
        boxes, scores, most, *limits = inputs
        problem = f"boxes {boxes.type} do not fit scores {scores.type}"
        require(scores.rank == 3, problem)
        images, classes, count = scores.shape
        require_equal(boxes.shape, (images, count, 4), problem)
        are_floats = all(x.dtype == FLOAT32 for x in (boxes, scores, *limits))
        require(are_floats and most.dtype == INT64, "the count must be int64, and the other inputs float32")
        require(len(limits) in (1, 2) and not any(x.rank for x in (most, *limits)), "each limit must be one number")
        require(self.capacity >= 0, f"there cannot be {self.capacity} boxes")
        return placeholder((images, classes, self.capacity), INT64)

    def evaluate(self, *arrays: Array) -> Array:
        boxes, scores, most, overlap, *threshold = arrays
        result = np.full((*scores.shape[:2], self.capacity), -1, INT64)
        with np.errstate(all="ignore"):
            a = boxes[..., :2]
            b = boxes[..., 2:]
            lows, highs = (a - b / 2, a + b / 2) if self.centered else (np.minimum(a, b), np.maximum(a, b))
            for image, category in np.ndindex(scores.shape[:2]):
                low = lows[image]
                high = highs[image]
                areas = (high - low).prod(1)
                score = scores[image, category]
                waiting = len(score) - 1 - np.argsort(score[::-1], kind="stable")[::-1]
                if threshold:
                    waiting = waiting[score[waiting] > threshold[0]]
                for slot in range(min(int(most), self.capacity)):
                    if not waiting.size:
                        break
                    best = result[image, category, slot] = waiting[0]
                    waiting = waiting[1:]
                    sides = np.minimum(high[best], high[waiting]) - np.maximum(low[best], low[waiting])
                    shared = sides.clip(0).prod(1)
                    waiting = waiting[~((shared > 0) & (shared / (areas[best] + areas[waiting] - shared) > overlap))]
        return result

    def emit(self, k: KernelBuilder, inputs: Sequence[View], output: View) -> None:
        boxes, scores, most, overlap, *threshold = inputs
        for image, category in k.parallel(*scores.shape[:2]):
            own_scores = View(scores.at(image, category, 0), scores.shape[2:], scores.strides[2:])
            candidates = _Candidates(k, own_scores, threshold[0].at().load() if threshold else None)
            room = k.let(clamp(cast(most.at().load(), INDEX), 0, self.capacity), "room")
            kept = _KeptList(k, self.capacity, k.let(overlap.at().load()))
            for position in candidates.best_first(room * _USUAL_TRIES, wanted=kept.count < room):
                box = self._box(k, [boxes.at(image, position, side).load() for side in range(4)])
                with k.when(~kept.suppresses(box)):
                    k.store(output.at(image, category, kept.count), cast(position, INT64))
                    kept.append(box)
            for slot in k.loop(self.capacity, k.let(kept.count)):
                k.store(output.at(image, category, slot), constant(-1, INT64))

    def _box(self, k: KernelBuilder, numbers: Sequence[Expr]) -> "_Box":
        def ends(a: Expr, b: Expr) -> tuple[Expr, Expr]:
            if self.centered:
                return k.let(a - b / 2), k.let(a + b / 2)
            return k.let(where(a < b, a, b)), k.let(where(a < b, b, a))  # one of them keeps a NaN

        top, bottom = ends(numbers[0], numbers[2])
        left, right = ends(numbers[1], numbers[3])
        return _Box(top, left, bottom, right, k.let((bottom - top) * (right - left)))


class _Candidates:
    """The positions of the scores that are above a threshold."""

    def __init__(self, k: KernelBuilder, scores: View, threshold: Expr | None) -> None:
        self._k = k
        (self._capacity,) = scores.shape
        self._keys = Keys(k, self._capacity, key_type(FLOAT32))  # the least is the best
        self._positions = k.scratch("candidates", self._capacity, "private", INDEX)
        if threshold is None:
            positions = k.loop(self._capacity)
        else:
            positions = true_positions(k, lambda at, lanes: scores.load([at], 0, lanes) > threshold, 0, self._capacity)
        count = k.register(constant(0), "count")
        for position in positions:
            self._keys.store(count, ~sort_key(scores.at(position).load()))
            k.store(self._positions + count, position)
            k.assign(count, count + 1)
        self._count = k.let(maximum(count, 0), "count")

    def best_first(self, usual: Expr, wanted: Expr) -> Iterator[Expr]:
        """Loop over the positions while `wanted` holds. The `usual` number are sorted first, and the rest on demand."""
        k = self._k
        limit = self._keys.limit_for(usual, self._count)
        for part in k.loop(2):

            def is_in_part(slot: Expr, lanes: int) -> Expr:
                return equal(self._keys.load(slot, lanes) <= limit, part < 1)

            with k.when(wanted):
                sorter = Sorter(k, self._capacity, key_type(FLOAT32))
                for slot in true_positions(k, is_in_part, 0, self._count):
                    sorter.append(self._keys.load(slot), (self._positions + slot).load())
                sorter.sort()
                for rank in k.loop(k.let(sorter.count), may_be_long=True):
                    with k.when(wanted):
                        yield sorter.position(rank)


class _Box(NamedTuple):
    top: Expr
    left: Expr
    bottom: Expr
    right: Expr
    area: Expr


class _KeptList:
    """The boxes that are kept so far, in groups of one vector for each field. Empty boxes fill the last group."""

    def __init__(self, k: KernelBuilder, capacity: Dim, overlap: Expr) -> None:
        self._k = k
        self._overlap = overlap
        self._fields = [k.scratch(name, round_up(capacity, _GROUP), "private") for name in _Box._fields]
        self.count = k.register(constant(0), "kept")

    def append(self, box: _Box) -> None:
        k = self._k
        slot = k.let(maximum(self.count, 0))
        with k.when(slot % _GROUP < 1):
            for field in self._fields:
                k.store(field + slot, with_lanes(constant(0, FLOAT32), _GROUP))
        for field, value in zip(self._fields, box):
            k.store(field + slot, value)
        k.assign(self.count, slot + 1)

    def suppresses(self, box: _Box) -> Expr:
        k = self._k
        is_suppressed = k.register(FALSE, "is_suppressed")
        for group in k.loop(k.let((maximum(self.count, 0) + _GROUP - 1) // _GROUP)):
            with k.when(~is_suppressed):
                others = _Box(*((field + group * _GROUP).load(_GROUP) for field in self._fields))
                height = minimum(others.bottom, box.bottom) - maximum(others.top, box.top)
                width = minimum(others.right, box.right) - maximum(others.left, box.left)
                shared = k.let(maximum(height, 0) * maximum(width, 0))
                union = k.let(others.area + box.area - shared)
                # Few groups come near the limit, and only those pay for a division.
                with k.when(any_lane(shared > union * (self._overlap * _NEARLY))):
                    k.assign(is_suppressed, any_lane((shared > 0) & (shared / union > self._overlap)))
        return k.let(is_suppressed)
