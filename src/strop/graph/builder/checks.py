"""The builder's third layer: checks of data, which fail a run, and warnings."""

from strop.graph.builder.tensors import TensorBuilder
from strop.graph.graph import Node, Value
from strop.graph.size_arithmetic import formula_array
from strop.ir.sizes import Dim
from strop.ir.substitution import has_open_sizes
from strop.ops import Reduce, Slice
from strop.ops.base import require
from strop.ops.indexing import AnyOutside
from strop.ops.movement import Movement
from strop.ops.sizes import FromSizes, Progression


class CheckBuilder(TensorBuilder):
    def check(self, failed: Value, problem: str) -> None:
        """Raise `ShapeError(problem)` if one bool is true: now if it is known, and otherwise after each run."""
        known = self.contents(failed)
        if known is not None:
            require(not known.any(), problem)
            return
        problem = self._in_words(problem)
        message = "node {!r} ({}): {}".format(*self._origin, problem) if self._origin else problem
        failed = self.reshape(failed, ())
        if message in self._checks:
            failed = self.apply("or", self._checks[message], failed)
        self._checks[message] = failed

    def check_indices(self, indices: Value, *extents: Dim, wraps: bool = True) -> None:
        """Check that indices lie from -extent, or from 0 without `wraps`, to extent - 1.

        Several extents go with the last axis of `indices`.
        """
        if indices.type.size == 0:
            return
        ranges = [(-extent if wraps else 0, extent) for extent in extents]
        limits = " and ".join(f"{least} to {extent - 1}" for least, extent in ranges)
        problem = f"an index is out of range. Keep indices within {limits}"
        conditions = self._index_conditions(indices, *ranges[0]) if self._symbols.count and len(extents) == 1 else None
        if conditions is None:
            self.check(self.emit(AnyOutside(extents, wraps), indices), problem)
            return
        for condition in conditions:  # the sizes alone decide, so a run can be refused before it starts
            self.require(condition, problem)

    def _index_conditions(self, indices: Value, least: Dim, extent: Dim) -> list[bool] | None:
        """Return what sizes must satisfy for indices to be in range, or None if only a kernel can tell."""
        if self.source(indices):
            return None
        is_part = False
        while isinstance(indices, Node) and isinstance(indices.op, Movement):
            is_part = is_part or isinstance(indices.op, Slice)
            indices = indices.inputs[0]
        op = indices.op if isinstance(indices, Node) else None
        known = self.contents(indices)
        if isinstance(op, Progression) and op.step == 1 and self.facts.surely(op.start >= 0):
            conditions = [op.start + op.count <= extent]
        elif isinstance(op, FromSizes):
            dims = formula_array(op.formulas, [-1])
            conditions = [condition for index in dims for condition in (index < extent, index >= least)]
        elif known is not None and known.size:
            conditions = [int(known.max()) < extent, int(known.min()) >= least]
        else:
            return None
        return None if is_part and not all(map(self.facts.surely, conditions)) else conditions

    def check_between(self, x: Value, least: Dim, most: Dim, role: str, remedy: str = "") -> None:
        """Check that `least <= x <= most` everywhere. `role`, such as "position", names an element in the error.

        If the limits are open, a `remedy` in words takes the place of their formulas.
        """
        if self.source(x) and x.dtype.is_integer and has_open_sizes((x.type, least, most)):
            failed = self.emit(AnyOutside((most + 1,), wraps=False, first=least), x)
        else:  # stored plans of models with fixed shapes count on these kernels
            too_low = self.apply("less", x, least)
            too_high = self.apply("not", self.apply("less_or_equal", x, most))
            failed = self.emit(Reduce("max", tuple(range(len(x.shape)))), self.apply("or", too_low, too_high))
        if not remedy or not has_open_sizes((least, most)):
            remedy = f"Keep it within {least} to {most}"
        self.check(failed, f"a {role} is out of range. {remedy}")

    def warn(self, text: str) -> None:
        """Note something that the user should know about the model. The front end shows `warnings` when it is done."""
        self._shared.warnings[text] = None

    @property
    def warnings(self) -> list[str]:
        """Each text given to `warn`, once."""
        return list(self._shared.warnings)
