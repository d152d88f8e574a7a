"""The spelling of LLVM IR: types, constants, and a function body that numbers equal values once."""

import struct
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache

import numpy as np

from strop.ir.dtypes import BOOL, FLOAT32, FLOAT64, INDEX, POINTER, DType
from strop.targets.dots import Dot

_SCALARS = {INDEX: "i64", POINTER: "ptr", BOOL: "i1", FLOAT32: "float", FLOAT64: "double"}


@cache
def type_of(dtype: DType, lanes: int = 1) -> str:
    scalar = _SCALARS.get(dtype) or f"i{dtype.bits}"
    return scalar if lanes == 1 else f"<{lanes} x {scalar}>"


@cache
def suffix_of(dtype: DType, lanes: int) -> str:
    """Return the part of an intrinsic's name that gives its type, such as `v8f32`."""
    scalar = f"f{dtype.bits}" if is_llvm_float(dtype) else f"i{dtype.bits}"
    return scalar if lanes == 1 else f"v{lanes}{scalar}"


def is_llvm_float(dtype: DType) -> bool:
    """Narrower floats are only stored, and LLVM sees their bits as an integer."""
    return dtype.is_float and dtype.bits >= FLOAT32.bits


def literal(value: float, dtype: DType, lanes: int = 1) -> str:
    if lanes > 1:
        return f"splat ({type_of(dtype)} {literal(value, dtype)})"
    if not dtype.is_float:
        return str(int(value))
    with np.errstate(over="ignore"):
        rounded = dtype.numpy.type(value)
    if is_llvm_float(dtype):
        return "0x" + struct.pack(">d", rounded).hex().upper()
    return str(rounded.view(DType.integer(dtype.bits)))


def elements(values: Iterable[float], dtype: DType) -> str:
    """Return the inside of a constant vector or array, such as `i32 0, i32 1`."""
    llvm_type = type_of(dtype)
    return ", ".join([f"{llvm_type} {literal(value, dtype)}" for value in values])


class Body:
    """The text of one function, written from top to bottom."""

    def __init__(self, declarations: dict[str, None], prefix: str = "%v") -> None:
        """The names of values begin with `prefix`."""
        self._prefix = prefix
        self.declarations = declarations
        self.features: set[str] = set()  # of the processor, that its instructions need
        self.dots: set[str] = set()  # the names of its dot instructions, except those for float32
        self.entry: list[str] = []
        self.lines: list[str] = []
        self.block = "body"
        self._count = 0
        self._numbered: dict[str, str] = {}  # the result of each pure instruction that is sure to have run

    def note(self, dot: Dot) -> None:
        """Record that the function uses a dot instruction."""
        self.features |= dot.needs
        if dot.left != FLOAT32:
            self.dots.add(dot.name)

    def entry_block(self) -> "Body":
        """Return a body whose instructions go to this one's entry block. Call it at most once."""
        block = Body(self.declarations, prefix="%e")
        block.lines = self.entry
        return block

    def fresh(self, prefix: str) -> str:
        self._count += 1
        return f"{prefix}{self._count}"

    def do(self, instruction: str) -> None:
        self.lines.append(f"  {instruction}")

    def effect(self, instruction: str) -> str:
        """Write an instruction whose result depends on when it runs, and return the result's name."""
        self._count += 1
        name = f"{self._prefix}{self._count}"
        self.lines.append(f"  {name} = {instruction}")
        return name

    def pure(self, instruction: str) -> str:
        """Like `effect`, for a result that depends only on the operands. Such an instruction is written only once."""
        name = self._numbered.get(instruction)
        if name is None:
            name = self._numbered[instruction] = self.effect(instruction)
        return name

    def intrinsic(self, name: str, result: str, *args: tuple[str, str]) -> str:
        """Declare an intrinsic, and return the text of a call to it. Each argument is a type and a value."""
        types = ", ".join([llvm_type for llvm_type, _ in args])
        self.declarations[f"declare {result} @llvm.{name}({types})"] = None
        operands = ", ".join([f"{llvm_type} {value}" for llvm_type, value in args])
        return f"call {result} @llvm.{name}({operands})"

    def label(self, name: str) -> None:
        self.block = name
        self.lines.append(f"{name}:")

    @contextmanager
    def scope(self) -> Iterator[None]:
        """Enclose code that may not run. What follows it will not use its values."""
        outside = self._numbered
        self._numbered = dict(outside)
        yield
        self._numbered = outside
