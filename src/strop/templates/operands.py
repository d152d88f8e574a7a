"""A kernel's tensors as a template sees them, and the epilogue that finishes its results."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Protocol, TypeAlias

from strop.graph.layout.blocks import groups_fit
from strop.graph.task import Variant, header_elements, header_type
from strop.ir.builder import KernelBuilder
from strop.ir.dtypes import FLOAT32, HALF_DTYPES, DType
from strop.ir.expr import Expr, Index, constant, with_lanes
from strop.ir.loops import Pointer, View
from strop.ops import Elementwise
from strop.ops.dequantizing import Dequantizing
from strop.ops.epilogue import EpilogueStep, StepResult, apply_epilogue
from strop.ops.integer_products import IntegerProduct
from strop.targets import Target
from strop.targets.dots import DOTS, Dot
from strop.templates.quantized_epilogue import Place, PlacedVector, QuantizedEpilogue
from strop.templates.rough import ROUGH_FUNCTIONS, ROUGH_INSTRUCTIONS
from strop.templates.vectors import SIDE_BY_SIDE, joined, parts

CHANNEL = 1  # the axis of channels, in every layout

# Roughly, the instructions that each elementwise function takes. The others take one.
_INSTRUCTIONS = {"clip": 2, "hard_swish": 4, "div": 8, "sigmoid": 12, "exp": 12, "gelu": 16, "gelu_tanh": 16}
_INSTRUCTIONS |= dict.fromkeys(("tanh", "erf", "log", "log1p", "expm1", "mish", "elu", "celu"), 30)
_INSTRUCTIONS |= dict.fromkeys(("softplus", "sin", "cos", "pow"), 60)
_INSTRUCTIONS |= {"round_to": 4, "round_bounded_to": 3, "quantize": 8, "dequantize": 4, "centre": 2, "look_up": 2}
_ROUNDINGS = frozenset({"quantize", "round_to", "round_bounded_to"})
_QUANTIZED = _ROUNDINGS | {"dequantize", "look_up"}
_BYTES_STORE = 0.25  # cycles for each vector, since four share a store
_SHORT_EPILOGUE = 5  # cycles
_PLAIN_TYPES = frozenset(
    dot.accumulator for dot in DOTS if dot.architecture is None and dot.left == dot.right == dot.accumulator
)

ResultVector: TypeAlias = tuple[Expr, Sequence[Index]]  # results of the main operator, and the index of the first


class Finisher(Protocol):
    def __call__(self, vector: Expr, distance: Index, active: Index | None = None) -> None: ...


class Operands:
    """The `inputs` and the `output` of a kernel.

    A template computes the results of the main operator, and hands them to `finish`. That applies the epilogue, which
    is the fused elementwise steps, and stores them.
    """

    def __init__(self, k: KernelBuilder, variant: Variant, target: Target, starts: Sequence[Pointer] = ()) -> None:
        """The tensors are the kernel's arguments, unless `starts` says where each input and the output is."""
        self._k = k
        self.variant = variant
        self.target = target
        if not starts:
            input_starts = [k.argument(number, x.dtype, f"input{number}") for number, x in enumerate(variant.inputs)]
            starts = [*input_starts, k.argument(len(variant.inputs), variant.output.dtype, "output")]
        operands = (*variant.inputs, variant.output)
        views = [View(start, x.shape, x.strides, x.block) for start, x in zip(starts, operands)]
        self.inputs = views[:-1]
        self.output = views[-1]

    @property
    def dot(self) -> Dot:
        """The instruction that multiplies the first two inputs."""
        return dot_of(self.variant, self.target)

    @property
    def zero_point(self) -> Expr | None:
        """The zero point of the first input, if the main operator multiplies integers."""
        return self.inputs[2].at().load() if has_zero_point(self.variant) else None

    @property
    def header(self) -> Pointer:
        """The start of the output's header, if it has one. A header holds a tensor's range or its channels' sums."""
        output = self.variant.output
        return Pointer((self.output.start + -header_elements(output.type)).address, header_type(output.type).dtype)

    @property
    def finishing(self) -> list[View]:
        """The tensors that the epilogue touches: its own inputs, and last the output."""
        return [*self.inputs[len(self.variant.task.inputs) :], self.output]

    def finish(self, results: Iterable[ResultVector], axis: int, active: Index | None = None) -> None:
        """Apply the epilogue to vectors of results, and store them.

        Each result is a vector, with the index in the output of its first lane. The lanes lie along `axis`. If `active`
        is given, only that many lanes of each vector exist.

        Pass many results in one call, in the order of the output. An output of bytes is made from four vectors at once,
        and neighbouring vectors then share one store.
        """
        if is_quantized(self.variant):
            self.finish_quantized(results, axis, active)
            return
        # In a long epilogue each operation waits for the one before. Several vectors go through it as one to hide that.
        most_together = SIDE_BY_SIDE if epilogue_cycles(self.variant) > _SHORT_EPILOGUE else 1
        pending = list(results)
        while pending:
            group = self._take_group(pending, most_together)
            places = [[self._locate(view, index, axis) for view in self.finishing] for _, index in group]
            self._finish_as_one([vector for vector, _ in group], places, active)

    def finish_quantized(self, results: Iterable[ResultVector], axis: int, active: Index | None = None) -> list[Expr]:
        """Like `finish`, for a quantised kernel only. Return the vectors that were stored."""
        placed = [(x, [self._locate(view, index, axis) for view in self.finishing]) for x, index in results]
        return self._finish_placed(placed, active)

    def finisher(self, index: Sequence[Index], axis: int) -> Finisher:
        """Return a function that finishes one vector, given its distance along `axis` from `index`.

        The addresses at `index` are computed now, so a loop that calls the function need not compute them again.
        """
        locators = [self._locator(view, index, axis) for view in self.finishing]

        def finish(vector: Expr, distance: Index, active: Index | None = None) -> None:
            places = [locate(distance) for locate in locators]
            if is_quantized(self.variant):
                self._finish_placed([(vector, places)], active)
            else:
                self._finish_as_one([vector], [places], active)

        return finish

    def _finish_placed(self, results: Sequence[PlacedVector], active: Index | None) -> list[Expr]:
        first_input = len(self.variant.task.inputs)
        scalars = {
            number: self._k.parameter(view.start)
            for number, view in enumerate(self.finishing[:-1], first_input)
            if all(size == 1 for size in view.shape)
        }
        epilogue = QuantizedEpilogue(self._k, self.variant.steps, first_input, scalars, active)
        return epilogue.finish(results, self.target.lanes)

    def _take_group(self, pending: list[ResultVector], most: int) -> list[ResultVector]:
        """Remove the first result and, if it is a whole vector, more like it. Their number is a power of two."""
        lanes = self.target.lanes
        first_vector, _ = pending[0]
        if most == 1 or first_vector.lanes != lanes:
            return [pending.pop(0)]
        positions = [position for position, (vector, _) in enumerate(pending) if vector.lanes == lanes][:most]
        count = 1 << (len(positions).bit_length() - 1)
        group = [pending[position] for position in positions[:count]]
        for position in reversed(positions[:count]):
            del pending[position]
        return group

    def _locate(self, view: View, index: Sequence[Index], axis: int) -> Place:
        """`index` and `axis` are the output's. A tensor that is broadcast to it may lack the first axes."""
        missing_axes = len(index) - len(view.shape)
        start = self._k.pin(view.at(*index[missing_axes:]))
        stride = view.stride(axis - missing_axes) if axis >= missing_axes else 0
        return Place(start, stride)

    def _locator(self, view: View, index: Sequence[Index], axis: int) -> Callable[[Index], Place]:
        """Return a function from a distance along `axis` to the place that far from `index`."""
        if view.block and axis == CHANNEL:  # no one stride leads from a block of channels into the next
            first_channel = self._locate(view, (index[0], 0, *index[2:]), axis)
            pixel = View(first_channel.start, view.shape[:2], view.strides[:2], view.block)
            return lambda distance: Place(pixel.at(0, constant(index[CHANNEL]) + distance), 1)
        start, stride = self._locate(view, index, axis)
        return lambda distance: Place(start + distance * stride, stride)

    def _finish_as_one(self, vectors: Sequence[Expr], places: Sequence[Sequence[Place]], active: Index | None) -> None:
        """`places` has a list for each vector, with its place in each tensor of `finishing`."""
        lanes = vectors[0].lanes
        *input_places, output_places = zip(*places)

        def read(number: int) -> Expr:
            own_number = number - len(self.variant.task.inputs)
            return joined([start.load(lanes, stride, active) for start, stride in input_places[own_number]])

        result = apply_epilogue(self.variant.steps, joined(vectors), read, _substitutes(self.variant))
        result = self._k.let(with_lanes(result, lanes * len(vectors)), "result")
        for part, (start, stride) in zip(parts(result, lanes), output_places):
            self._k.store(start, part, stride, active)


def operations(function: str) -> int:
    """Return roughly how many instructions an elementwise function takes."""
    return _INSTRUCTIONS.get(function, 1)


def epilogue_cycles(variant: Variant) -> float:
    """Return the time to finish and store one vector: a cycle for the store, and two instructions in each other."""
    instructions = sum(_step_instructions(step, variant) for step in variant.steps)
    is_bytes = variant.output.dtype.bits == 8 and is_quantized(variant)
    return (_BYTES_STORE if is_bytes else 1) + instructions / 2


def _substitutes(variant: Variant) -> Mapping[str, Callable[[Expr], Expr]]:
    """Return the functions that an epilogue computes roughly."""
    return ROUGH_FUNCTIONS if variant.task.precision else {}


def _step_instructions(step: EpilogueStep, variant: Variant) -> int:
    if step.function in _substitutes(variant):
        return ROUGH_INSTRUCTIONS
    return 1 if _stays_float(step, variant) else operations(step.function)


def _stays_float(step: EpilogueStep, variant: Variant) -> bool:
    """Whether a step dequantises what an earlier one has rounded, which takes only a multiplication."""
    source = step.args[0]
    if step.function != "dequantize" or not isinstance(source, StepResult) or not source.number:
        return False
    return variant.steps[source.number - 1].function in _ROUNDINGS


def is_quantized(variant: Variant) -> bool:
    """Whether it multiplies integers, or converts between them and the floats that they stand for."""
    op = variant.task.op
    functions = [step.function for step in variant.steps] + ([op.function] if isinstance(op, Elementwise) else [])
    return isinstance(op, IntegerProduct | Dequantizing) or not _QUANTIZED.isdisjoint(functions)


def stays_in_blocks(variant: Variant) -> bool:
    """Whether no vector of channels crosses the end of a block, in any group of a convolution or pooling."""
    main_inputs = len(variant.task.inputs)
    image = variant.inputs[0]
    weights = variant.inputs[1:main_inputs]
    epilogue_inputs = variant.inputs[main_inputs:]
    if any(x.block for x in weights):
        return False
    if any(x.block and len(x.shape) != len(variant.output.shape) for x in epilogue_inputs):
        return False
    blocked = [x for x in (image, *epilogue_inputs, variant.output) if x.block]
    return all(groups_fit(variant.task.op, x.shape[CHANNEL]) for x in blocked)


def is_float32(variant: Variant) -> bool:
    """Whether the main operator works on float32 tensors, none of them empty."""
    return all(tensor.dtype == FLOAT32 and tensor.size for tensor in variant.task.inputs)


def has_plain_dot(dtype: DType) -> bool:
    """Whether every target can multiply elements of this type one to a lane, and sum them in the same type."""
    return dtype in _PLAIN_TYPES


def has_plain_inputs(variant: Variant) -> bool:
    """Whether the main operator's inputs all have one type with a plain dot, and none of them is empty."""
    inputs = variant.task.inputs
    return all(x.dtype == inputs[0].dtype and has_plain_dot(x.dtype) and x.size for x in inputs)


def has_zero_point(variant: Variant) -> bool:
    return isinstance(variant.task.op, IntegerProduct)


def has_dot(variant: Variant) -> bool:
    """Whether every target can multiply the main operator's first two inputs, and no input is empty.

    Any further inputs, but for a zero point, must have the type of the sums.
    """
    inputs = variant.task.inputs
    if len(inputs) < 2 or not all(tensor.size for tensor in inputs):
        return False
    left, right, *others = (tensor.dtype for tensor in inputs)
    if left in HALF_DTYPES:  # such tensors are only moved; their dots are for precisions
        return False
    if has_zero_point(variant):
        others = []
    portable = (dot for dot in DOTS if dot.architecture is None and not dot.needs)
    return any((dot.left, dot.right) == (left, right) and set(others) <= {dot.accumulator} for dot in portable)


def dot_of(variant: Variant, target: Target) -> Dot:
    """Return the instruction that multiplies the first two inputs of a variant for which `has_dot` holds."""
    if variant.task.precision:
        return target.dot(*variant.task.precision.dot_types)
    left, right = variant.task.inputs[:2]
    return target.dot(left.dtype, right.dtype)
