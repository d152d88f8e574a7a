"""Find the runs of kernels that could work on one strip of rows after another, keeping what lies between in the cache.

Such a run is pointwise layers with at most one sliding window among them, which is not the first:
expand, depthwise and project; a squeeze-and-excite scale and its projection; a 1x1 convolution and a pool.
Its layers are all of floats, or all quantised, with bytes between them. A quantised run may also begin with any
convolution, if the sliding window comes next: a 7x7 or a 3x3 convolution and its pool.
A gate and its projection are joined at any size, since `templates/gates.py` makes one product of them.
An open size counts as a large one here. Tuning finds out whether the run gains at the sizes that are expected.
"""

from collections import Counter
from collections.abc import Iterator, Sequence

from strop.graph.kernels import Joint, Kernel, KernelGraph, Placement
from strop.graph.symbols import with_own_symbols
from strop.graph.task import Operand, Task, Variant, canonical_json
from strop.ir.dtypes import FLOAT32, INT8
from strop.ir.sizes import is_open, nominal, surely
from strop.ir.substitution import has_open_sizes
from strop.ops import AveragePool, Conv, Elementwise, MaxPool, Op
from strop.ops.chain import PREVIOUS, Chain, Layer
from strop.ops.conv import AnyConv, is_pointwise_conv
from strop.ops.integer_products import IntegerConv

_LEAST_BYTES = 384 << 10  # a smaller tensor stays in the second-level cache anyway
_MOST_WEIGHT_BYTES = 192 << 10  # they are read again for every row
_LEAST_WIDTH = 12  # a row must fill register tiles
_MOST_LAYERS = 4
# These turn a rounding error into a large one, so that a chain with one of them could not be verified.
_JUMPS = {"floor", "ceil", "round", "sign", "less", "less_or_equal", "equal", "shrink", "thresholded_relu"}
# A quantised layer rounds, which is such a jump. So it may use only these, which give the same bits in every kernel.
_EXACT = {"identity", "add", "sub", "mul", "div", "neg", "min", "max", "relu", "leaky_relu", "clip", "to_float32"}
_EXACT |= {"quantize", "dequantize", "round_to", "round_bounded_to", "centre", "flip_sign", "look_up"}


def find_joints(graph: KernelGraph) -> Iterator[Joint]:
    kernels = graph.kernels
    touches = Counter(place.storage for kernel in kernels for place in {*kernel.inputs, kernel.output})
    touches.update(place.storage for place in graph.held)

    def is_link(place: Placement) -> bool:
        return place.storage.role == "activation" and touches[place.storage] == 2

    first = 0
    while first < len(kernels):
        run = [kernels[first]]
        if _can_begin(run[0]):
            for kernel in kernels[first + 1 : first + _MOST_LAYERS]:
                if not is_link(run[-1].output) or not _extends(run, kernel):
                    break
                run.append(kernel)
        if len(run) == 1 and is_link(run[0].output) and _is_gated_conv(kernels[first : first + 2]):
            run.append(kernels[first + 1])
        if len(run) > 1 and (_is_float(run[0].variant) or any(x.variant.task.multiplies_integers for x in run)):
            yield Joint(first, len(run), _joined(run))
        first += len(run)


def gate_of(op: Op, inputs: Sequence[Operand]) -> int | None:
    """If an operator multiplies each channel of an image by a factor, return which input has the factors."""
    if op != Elementwise("mul") or any(len(x.shape) != 4 or x.dtype != FLOAT32 for x in inputs):
        return None
    for number, (gate, image) in enumerate(zip(inputs, reversed(inputs))):
        images, channels, *pixels = gate.shape
        if images in (1, image.shape[0]) and channels == image.shape[1] and pixels == [1, 1]:
            return number
    return None


def _is_gated_conv(kernels: Sequence[Kernel]) -> bool:
    """Whether they are a gate, and a 1x1 convolution of floats that reads its result."""
    if len(kernels) != 2 or not all(_can_be_layer(kernel) and _is_float(kernel.variant) for kernel in kernels):
        return False
    gate, conv = kernels
    task = conv.variant.task
    if gate.variant.steps or gate_of(gate.variant.task.op, gate.variant.inputs) is None:
        return False
    if not isinstance(task.op, Conv) or task.op.groups > 1 or task.precision or not is_pointwise(task):
        return False
    if task.output.shape[2:] == (1, 1):  # then the gate costs next to nothing
        return False
    reads_it_once = conv.inputs[0] == gate.output and gate.output not in conv.inputs[1:]
    return gate.segment == conv.segment and reads_it_once and _follows(conv, gate.output)


def _can_begin(kernel: Kernel) -> bool:
    task = kernel.variant.task
    is_integer_conv = isinstance(task.op, IntegerConv) and not has_open_sizes(task.op) and min(task.op.pads) >= 0
    return (is_integer_conv or is_pointwise(task)) and _is_suitable(kernel)


def _extends(run: Sequence[Kernel], kernel: Kernel) -> bool:
    link = run[-1].output
    task = kernel.variant.task
    has_window = not all(is_pointwise(member.variant.task) for member in run[1:])
    needs_window = not has_window and not is_pointwise(run[0].variant.task)
    if kernel.segment != run[0].segment or not _is_suitable(kernel):
        return False
    has_fitting_kind = not needs_window if is_pointwise(task) else _can_slide(task.op)
    if not has_fitting_kind or not _follows(kernel, link):
        return False
    is_linked_well = _is_float(kernel.variant) if _is_float(run[0].variant) else link.operand.dtype.bits == INT8.bits
    if not is_linked_well:
        return False
    weights = [x for member in (*run, kernel) for x in member.variant.inputs if x.constant]
    if sum(nominal(x.type.nbytes) for x in weights) > _MOST_WEIGHT_BYTES:
        return False
    link_bytes = nominal(link.operand.type.nbytes)
    if not has_window:
        return link_bytes >= _LEAST_BYTES
    if task.is_open and isinstance(task.op, Elementwise):
        return False  # the chain's own symbols would not show that its operands are as large as the window's result
    widens = nominal(kernel.output.operand.type.nbytes) > link_bytes  # then it is better as the start of the next run
    return is_pointwise(task) and not widens


def is_pointwise(task: Task) -> bool:
    op = task.op
    if isinstance(op, AnyConv):
        return is_pointwise_conv(op, task.inputs[1].shape)
    return isinstance(op, Elementwise)


def _can_slide(op: Op) -> bool:
    """Whether rows beyond the image can stand in the strip as one value, which an average would have to leave out."""
    if isinstance(op, AveragePool):
        return not any(op.pads) and not op.ceil_mode
    # An ungrouped convolution gains more from Winograd, which needs many rows at once.
    return (isinstance(op, MaxPool) or (isinstance(op, AnyConv) and op.groups > 1)) and min(op.pads) >= 0


def _is_suitable(kernel: Kernel) -> bool:
    return _can_be_layer(kernel) and not surely(kernel.variant.output.shape[-1] < _LEAST_WIDTH)


def _can_be_layer(kernel: Kernel) -> bool:
    variant = kernel.variant
    shape = kernel.variant.output.shape
    if len(shape) != 4 or variant.output.strides[1] != 1 or variant.has_blocks:
        return False
    if is_open(shape[1]) or has_open_sizes(variant.task.op):  # a layer stores its attributes as text
        return False
    if not all(x.type.size for x in (*variant.inputs, variant.output)) or not _can_be_verified(variant):
        return False
    if variant.task.precision and variant.task.precision.narrows_only_weights:
        return False
    op = variant.task.op
    return not isinstance(op, AnyConv) or variant.inputs[1].constant


def _is_float(variant: Variant) -> bool:
    return all(x.dtype == FLOAT32 for x in (*variant.inputs, variant.output))


def _can_be_verified(variant: Variant) -> bool:
    """Whether a chain with this layer is within a tolerance of its definition or, if it is quantised, equal to it."""
    op = variant.task.op
    functions = {step.function for step in variant.steps}
    if isinstance(op, Elementwise):
        functions.add(op.function)
    if _is_float(variant):
        return not functions & _JUMPS
    return isinstance(op, IntegerConv | MaxPool | Elementwise) and functions <= _EXACT


def _follows(kernel: Kernel, link: Placement) -> bool:
    """Whether a kernel reads the whole of a tensor as it was written, and row by row."""
    reads = [number for number, place in enumerate(kernel.inputs) if place.storage is link.storage]
    if not reads or any(kernel.inputs[number] != link for number in reads):
        return False
    if is_pointwise(kernel.variant.task):
        return link.operand.shape[::2] == kernel.output.operand.shape[::2]
    return reads == [0]


def _joined(run: Sequence[Kernel]) -> Kernel:
    inputs: list[Placement] = []
    layers = []
    for before, kernel in zip((None, *run), run):
        operands = []
        for place in kernel.inputs:
            is_link = before is not None and place == before.output
            operands.append(PREVIOUS if is_link else len(inputs))
            inputs += [] if is_link else [place]
        task = kernel.variant.task
        attributes = canonical_json(task.to_json()["attributes"])
        layers.append(Layer(task.op.kind, attributes, tuple(operands), len(task.inputs), kernel.variant.steps))
    task = Task(Chain(tuple(layers)), tuple(place.operand.type for place in inputs))
    output = run[-1].output
    variant = Variant(task, tuple(place.operand for place in inputs), output.operand)
    variant, symbols = with_own_symbols(variant, (place.storage.type for place in (*inputs, output)))
    nodes = tuple(dict.fromkeys(name for kernel in run for name in kernel.nodes))
    return Kernel(f"{run[0].name}:strips", nodes, variant, tuple(inputs), output, symbols, run[0].segment)
