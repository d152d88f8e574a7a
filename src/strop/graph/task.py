"""Tasks and their variants: what is tuned, with no names and no weights.

Both are stored in the tuning database as canonical JSON, whose hash is their id.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, TypeAlias

import msgspec
from msgspec import Struct
from msgspec.structs import force_setattr, replace

from strop.ir.dtypes import FLOAT32, INT8, INT64, UINT8, DType
from strop.ir.expr import Expr
from strop.ir.loops import ALIGNMENT, ceil_div, dense_strides, unfolded
from strop.ir.sizes import Dim, is_open, maybe
from strop.ir.substitution import at_sizes, has_open_sizes
from strop.ir.tensor import Shape, Tensor, TensorType, compute, placeholder
from strop.ops import Elementwise, Op
from strop.ops.attention import Attention
from strop.ops.base import KINDS
from strop.ops.chain import Chain
from strop.ops.epilogue import EpilogueStep, apply_epilogue
from strop.ops.integer_products import IntegerProduct
from strop.ops.packed import PackedGather, PackedMatMul
from strop.ops.precision import Precision, precision_of
from strop.ops.recurrent import IntegerLstm

Json: TypeAlias = dict[str, Any]


def header_type(tensor: TensorType) -> TensorType:
    """Return what a tensor's header holds: the `QuantizationParameters` of floats, or each channel's sum of bytes."""
    return TensorType((2,), FLOAT32) if tensor.dtype.is_float else TensorType((*tensor.shape[:2], 1, 1), INT64)


def header_elements(tensor: TensorType) -> Dim:
    """Return the distance from a tensor's header to its first element, which so stays aligned."""
    return ceil_div(header_type(tensor).nbytes, ALIGNMENT) * (ALIGNMENT // tensor.dtype.bytes)


def canonical_json(value: object) -> str:
    """Return JSON with sorted keys and no spaces, so that equal values give equal text."""
    return json.dumps(msgspec.to_builtins(value), sort_keys=True, separators=(",", ":"))


def digest(value: object) -> str:
    return hashlib.sha256(canonical_json(value).encode()).hexdigest()[:16]


@dataclass(frozen=True)
class Task:
    """A kernel's main operator and the types of its inputs, such as "conv 1x64x56x56 * 64x64x3x3".

    It says nothing of layouts or of what is fused after it. Those belong to a `Variant`.
    """

    op: Op
    inputs: tuple[TensorType, ...]

    @cached_property
    def output(self) -> TensorType:
        return self.op.output_type(*self.inputs)

    @cached_property
    def flops(self) -> int:
        return self.op.flops(*self.inputs)

    @cached_property
    def id(self) -> str:
        return digest(self.to_json())

    @cached_property
    def is_open(self) -> bool:
        return has_open_sizes(self)

    def to_json(self) -> Json:
        attributes = {}
        for field in fields(self.op):
            value = getattr(self.op, field.name)
            if value != field.default:  # so that a field that is added later changes no stored id
                attributes[field.name] = value
        return {"op": self.op.kind, **msgspec.to_builtins({"attributes": attributes, "inputs": self.inputs})}

    @classmethod
    def from_json(cls, data: Json) -> Task:
        op = msgspec.convert(data["attributes"], KINDS[data["op"]])
        return cls(op, msgspec.convert(data["inputs"], tuple[TensorType, ...]))

    def __str__(self) -> str:
        return self.described(str)

    @property
    def precision(self) -> Precision | None:
        """The narrower numbers to which its kernel may round its float32 operands. A chain has its layers' coarsest."""
        if isinstance(self.op, Chain):
            precisions = filter(None, (precision_of(layer.op) for layer in self.op.layers))
            return max(precisions, key=lambda precision: precision.least_error, default=None)
        return precision_of(self.op)

    @property
    def precision_error(self) -> float:
        """The usual error of that rounding, as a share of the largest result. The shapes must be fixed."""
        if self.precision is None:
            return 0.0
        if isinstance(self.op, Chain):
            layers = zip(self.op.layers, self.op.layer_inputs(*self.inputs))
            return sum(Task(layer.op, inputs).precision_error for layer, inputs in layers)
        if isinstance(self.op, Attention):  # two products, whose errors add
            depth, keys = self.inputs[1].shape[-2:]
            return self.precision.error(depth) + self.precision.error(keys)
        return self.precision.error(self.flops / max(2 * self.output.size, 1))

    @property
    def multiplies_integers(self) -> bool:
        """Whether the operator is defined on integers. One with a `precision` is defined on floats."""
        ops = [layer.op for layer in self.op.layers] if isinstance(self.op, Chain) else [self.op]
        is_rounded = isinstance(self.op, PackedMatMul) and self.op.rounds
        return is_rounded or any(isinstance(op, IntegerProduct | IntegerLstm) for op in ops)

    def described(self, dim_text: Callable[[Dim], str]) -> str:
        name = self.op.function if isinstance(self.op, Elementwise) else getattr(self.op, "name", self.op.kind)
        precision = f" as {self.precision.name}" if self.precision else ""
        if isinstance(self.op, Chain):
            sizes = ("x".join(map(dim_text, x.shape)) for x in (self.inputs[0], self.output))
            return f"{', '.join(layer.kind for layer in self.op.layers)} {' to '.join(sizes)}"
        if isinstance(self.op, PackedMatMul | PackedGather):
            encoding = self.op.encoding
            first = "x".join(map(dim_text, self.inputs[0].shape)) or "scalar"
            return f"{name} {first} * {encoding.depth}x{encoding.columns} in {encoding.bits} bits{precision}"
        operands = self.inputs[:2] if isinstance(self.op, IntegerProduct) else self.inputs  # without the zero point
        shapes = " * ".join("x".join(map(dim_text, tensor.shape)) or "scalar" for tensor in operands)
        strides = getattr(self.op, "strides", ())
        stride = f" /{max(strides)}" if max(strides, default=1) > 1 else ""
        return f"{name} {shapes}{precision}{stride}"


class Operand(Struct, frozen=True, omit_defaults=True):
    """A kernel's input or output, with its layout. Strides count elements, and are 0 on axes of size 1.

    A channels-last (1, 64, 56, 56) has the strides (0, 1, 3584, 64).
    """

    shape: Shape
    dtype: DType
    strides: Shape
    constant: bool = False
    block: int = 0  # if set, runs of this many channels are contiguous, and `strides[1]` lies between the runs
    narrow: DType | None = None  # of a constant: a smaller type that holds all its values, in which it may be packed
    header: bool = False  # of an output: the kernel also stores its `header_type`, just before it

    def __post_init__(self) -> None:
        force_setattr(self, "dtype", DType.of(self.dtype))  # a plugin may give a name or a NumPy type

    @classmethod
    def dense(cls, tensor: TensorType, order: Sequence[int] | None = None, constant: bool = False) -> Operand:
        """Return an operand with no gaps. `order` lists its axes from outermost to innermost, by default row-major."""
        return cls(tensor.shape, tensor.dtype, dense_strides(tensor.shape, order), constant)

    @property
    def type(self) -> TensorType:
        return TensorType(self.shape, self.dtype)

    @property
    def has_totals(self) -> bool:
        return self.header and self.dtype.is_integer

    @property
    def can_have_header(self) -> bool:
        if any(maybe(stride < 0) for stride in self.strides):
            return False
        is_image = len(self.shape) == 4 and not is_open(self.shape[1]) and not self.block
        return self.dtype == FLOAT32 or (is_image and self.dtype in (INT8, UINT8))

    @property
    def reach(self) -> tuple[int, int]:
        """The memory that it spans: the bytes before its first element, and all bytes.

        The first number is 0 unless a stride is negative or it has a header.
        """
        itemsize = self.dtype.bytes
        header = header_elements(self.type) * itemsize if self.header else 0
        if not self.type.size:
            return header, header
        sizes, strides = unfolded(self.shape, self.strides, self.block)
        spans = [(size - 1) * stride * itemsize for size, stride in zip(sizes, strides)]
        before_first = -sum(min(span, 0) for span in spans)
        return header + before_first, header + sum(map(abs, spans)) + itemsize


@dataclass(frozen=True)
class Variant:
    """A task as one kernel runs it: with the layouts of its operands, and with an epilogue.

    The epilogue is the elementwise `steps` that are applied to the task's result before it is stored, such as a bias
    and a ReLU.

    Its sizes may be open. They are then formulas in symbols of its own (see `graph.symbols`).
    """

    task: Task
    inputs: tuple[Operand, ...]  # the task's inputs, then those that only the epilogue reads
    output: Operand
    steps: tuple[EpilogueStep, ...] = ()

    @cached_property
    def id(self) -> str:
        return digest({"task": self.task.id, **self.to_json()})

    def to_json(self) -> Json:
        return dict(msgspec.to_builtins({"inputs": self.inputs, "output": self.output, "steps": self.steps}))

    @classmethod
    def from_json(cls, task: Task, data: Json) -> Variant:
        inputs = msgspec.convert(data["inputs"], tuple[Operand, ...])
        steps = msgspec.convert(data["steps"], tuple[EpilogueStep, ...])
        return cls(task, inputs, msgspec.convert(data["output"], Operand), steps)

    @cached_property
    def is_open(self) -> bool:
        return has_open_sizes(self)

    def at(self, values: Sequence[int]) -> Variant:
        """Return this variant with fixed shapes, given the value of each open size."""
        if not self.is_open:
            return self
        fixed = at_sizes(self, values)
        *inputs, output = (
            replace(x, strides=tuple(stride if size > 1 else 0 for size, stride in zip(x.shape, x.strides)))
            for x in (*fixed.inputs, fixed.output)
        )
        return Variant(fixed.task, tuple(inputs), output, self.steps)

    @property
    def has_blocks(self) -> bool:
        """Whether any operand is channel-blocked."""
        return any(x.block for x in (*self.inputs, self.output))

    def epilogue(self, value: Expr, read: Callable[[int], Expr]) -> Expr:
        """Apply the epilogue to an element of the task's result. `read(n)` gives the matching element of input n."""
        return apply_epilogue(self.steps, value, read)

    def define(self) -> tuple[list[Tensor], Tensor, Tensor]:
        """Return placeholders for the inputs, the main operator's output, and the kernel's output."""
        inputs = [placeholder(x.shape, x.dtype, f"input{number}") for number, x in enumerate(self.inputs)]
        main = self.task.op.define(*inputs[: len(self.task.inputs)])
        if not self.steps:
            return inputs, main, main
        output = compute(main.shape, lambda i: self.epilogue(main[i], lambda n: inputs[n].broadcast(i)))
        return inputs, main, output
