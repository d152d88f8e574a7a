"""Tasks and variants in words. An open size is shown by its usual value, as in `matmul ~245x384 * 384x384`."""

from collections.abc import Callable

from strop.graph.kernel_sizes import Shares
from strop.graph.layout.strides import channels_last
from strop.graph.open_sizes import SymbolValues
from strop.graph.task import Operand, Task, Variant
from strop.ir.loops import dense_strides
from strop.ir.sizes import Dim, is_open, value_of
from strop.ops.epilogue import Argument, EpilogueStep
from strop.ops.packed import PackedMatMul

OPEN_MARK_NOTE = "~ marks a size that is open, at its usual value."

# The usual words for the steps that follow a product of integers, the longest runs first.
_INTEGER_STEPS = {
    "to_float32 mul round_to": "requantize",
    "dequantize dequantize add": "residual",
    "to_float32 mul": "scale",
    "round_to": "quantize",
    "look_up": "table",
}


def usual_values(task: Task, expected: Shares) -> SymbolValues:
    """Return those of the expected sizes at which the task handles most of its data."""
    elements = sum(tensor.size for tensor in (*task.inputs, task.output))
    return max(expected, key=lambda entry: value_of(elements, entry[0]) * entry[1])[0] if expected else ()


def _dim_text(task: Task, expected: Shares) -> Callable[[Dim], str]:
    values = usual_values(task, expected)
    return lambda dim: f"~{value_of(dim, values)}" if is_open(dim) and values else str(dim)


def describe_task(task: Task, expected: Shares) -> str:
    return task.described(_dim_text(task, expected))


def layout_name(operand: Operand, dim_text: Callable[[Dim], str] = str) -> str:
    if operand.block:
        return "channel-blocked"
    if operand.strides == dense_strides(operand.shape):
        return "row-major"
    rank = len(operand.shape)
    if rank > 2 and operand.strides == dense_strides(operand.shape, channels_last(rank)):
        return "channels-last"
    return f"strides {','.join(map(dim_text, operand.strides))}"


def _epilogue_names(variant: Variant) -> list[str]:
    def name(step: EpilogueStep) -> str:
        added = [variant.inputs[arg.number] for arg in step.args if isinstance(arg, Argument)]
        if step.function == "add" and added:
            return "bias" if added[0].constant else "residual"
        return step.function

    names = list(map(name, variant.steps))
    if not variant.task.multiplies_integers:
        return names
    text = " ".join(names)
    for steps, word in _INTEGER_STEPS.items():
        text = text.replace(steps, word)
    return text.split()


def _taken_in(task: Task) -> list[str]:
    """Name what a product with packed weights does besides multiplying."""
    if not isinstance(task.op, PackedMatMul):
        return []
    parts = {"norm": task.op.epsilon is not None, "int8 inputs": task.op.rounds, "gate": bool(task.op.gate)}
    return [name for name, is_there in parts.items() if is_there]


def describe(variant: Variant, expected: Shares = ()) -> str:
    """Return a variant's layouts and epilogue, such as "row-major to channels-last + bias + relu"."""
    dim_text = _dim_text(variant.task, expected)
    layouts = dict.fromkeys(layout_name(operand, dim_text) for operand in (*variant.inputs[:1], variant.output))
    narrow = "".join(f", weights that fit {operand.narrow}" for operand in variant.inputs if operand.narrow)
    header = ["range" if variant.output.dtype.is_float else "totals"] if variant.output.header else []
    fused = [*_taken_in(variant.task), *_epilogue_names(variant), *header]
    return " + ".join([" to ".join(layouts), *fused]) + narrow
