"""The task and variant for an operator that someone asks for by its shapes, with no model around it."""

from collections.abc import Mapping, Sequence
from dataclasses import MISSING, fields

import msgspec

from strop.errors import InputError
from strop.graph.layout.strides import channels_last, reads_any_layout
from strop.graph.task import Operand, Task, Variant
from strop.ir.dtypes import BYTE_TABLE, FLOAT32, TENSOR_DTYPES
from strop.ir.sizes import surely
from strop.ir.tensor import TensorType
from strop.ops import Conv, ConvTranspose, Elementwise, MatMul, Op
from strop.ops.base import KINDS
from strop.ops.elementwise import FUNCTIONS
from strop.ops.epilogue import Argument, EpilogueStep, StepResult
from strop.ops.precision import FULL_PRECISION, PRECISIONS
from strop.ops.window import Windowed
from strop.suggestions import did_you_mean

_SYNONYMS = {"stride": "strides", "dilation": "dilations", "padding": "pads", "pad": "pads", "group": "groups"}
_SYNONYMS |= {"kernel_shape": "kernel"}
_LARGEST_TENSOR = 1 << 34  # elements


def op_kind(name: str) -> type[Op]:
    """Return the operator of that name. `ConvTranspose`, `conv_transpose` and `CONV-TRANSPOSE` are one name."""
    wanted = "".join(filter(str.isalnum, name.lower()))
    for kind, op in KINDS.items():
        if kind.replace("_", "") == wanted:
            return op
    raise InputError(f"there is no operator {name!r}.{did_you_mean(name, KINDS)} Known: {', '.join(sorted(KINDS))}.")


def _checked_precision(given: object) -> str | None:
    name = str(given).strip().lower().replace("-", "_")
    known = [FULL_PRECISION, *(x.name for x in PRECISIONS.values() if not x.needs_calibration)]
    if name not in known:
        raise InputError(f"a task cannot have the precision {given!r}. Choose from {', '.join(known)}.")
    return None if name == FULL_PRECISION else name


def make_task(kind: str, inputs: Sequence[TensorType], attributes: Mapping[str, object]) -> Task:
    """Return a task from a user's words, such as `make_task("conv", [image, filters], {"stride": 2})`.

    A window's strides and dilations default to 1 and its pads to 0, and one number serves for every axis.
    """
    op_type = op_kind(kind)
    known = {field.name: field for field in fields(op_type)}
    given = {_SYNONYMS.get(name.lower(), name.lower()): value for name, value in attributes.items()}
    for name in given.keys() - known.keys():
        offer = did_you_mean(name, known) or f" It has: {', '.join(known) or 'none'}."
        raise InputError(f"{op_type.kind} has no attribute {name!r}.{offer}")
    if len(given) < len(attributes):
        raise InputError(f"an attribute is given twice among {', '.join(attributes)}. Keep one.")
    if given.get("precision") is not None:
        given["precision"] = _checked_precision(given["precision"])
    for tensor in inputs:
        check_size(tensor)
    if issubclass(op_type, Windowed) and inputs:
        given = _for_every_axis(given, len(inputs[0].shape) - 2)
    for name, field in known.items():
        if name not in given and field.default is MISSING:
            raise InputError(f"{op_type.kind} needs the attribute {name!r}. Add it.")
    try:
        task = Task(msgspec.convert(given, op_type, strict=False), tuple(inputs))
        if task.precision and task.inputs[0].dtype != FLOAT32:
            raise InputError(f"only products of float32 can have a precision, and this one is of {inputs[0].dtype}.")
        if isinstance(task.op, Elementwise) and task.op.function not in FUNCTIONS:
            raise InputError(f"there is no function {task.op.function!r}.{did_you_mean(task.op.function, FUNCTIONS)}")
        if surely(task.output.size > _LARGEST_TENSOR):
            raise InputError(f"an output of {task.output} is too large to tune. Check the sizes and pads.")
    except msgspec.ValidationError as error:
        raise InputError(f"an attribute of {op_type.kind} is wrong: {error}.") from None
    except (ValueError, TypeError, LookupError):
        raise InputError(f"{op_type.kind} cannot take {len(inputs)} input(s) of these shapes. Check them.") from None
    return task


def has_usable_type(tensor: TensorType) -> bool:
    """Whether a kernel can read it: it has a type that models have, or it is one table."""
    return tensor.dtype in TENSOR_DTYPES or tensor == TensorType((), BYTE_TABLE)


def check_size(tensor: TensorType) -> None:
    is_negative = any(surely(dim < 0) for dim in tensor.shape)
    if not has_usable_type(tensor) or is_negative or surely(tensor.size > _LARGEST_TENSOR):
        raise InputError(f"{tensor} is not a tensor that Strop can tune. Check its sizes and its type.")


def _for_every_axis(given: Mapping[str, object], rank: int) -> dict[str, object]:
    attributes = {"strides": 1, "dilations": 1, "pads": 0, **given}
    for name in ("strides", "dilations", "pads", "kernel"):
        if isinstance(attributes.get(name), int | float | str):
            attributes[name] = [attributes[name]] * rank
    pads = attributes["pads"]
    if isinstance(pads, list | tuple) and len(pads) == rank:
        attributes["pads"] = [*pads, *pads]
    return attributes


def standard_variant(task: Task) -> Variant:
    """Return the variant that most models have: channels-last, with constant weights and a bias."""
    op = task.op
    rank = len(task.output.shape)
    order = channels_last(rank) if op.prefers_channels_last else None
    if not isinstance(op, Conv | ConvTranspose | MatMul):
        return Variant(task, tuple(Operand.dense(x, order) for x in task.inputs), Operand.dense(task.output, order))
    x, weights = task.inputs
    is_constant = not isinstance(op, MatMul) or len(weights.shape) == 2
    inputs = [Operand.dense(x, None if reads_any_layout(op, x.shape) else order)]
    inputs.append(Operand.dense(weights, constant=is_constant))
    if not is_constant:
        return Variant(task, tuple(inputs), Operand.dense(task.output))
    shape = task.output.shape[-1:] if isinstance(op, MatMul) else (1, task.output.shape[1], *[1] * (rank - 2))
    inputs.append(Operand.dense(TensorType(shape, task.output.dtype), constant=True))
    return Variant(
        task, tuple(inputs), Operand.dense(task.output, order), (EpilogueStep("add", (StepResult(0), Argument(2))),)
    )
