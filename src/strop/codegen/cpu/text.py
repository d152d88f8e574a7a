"""The spelling of LLVM IR: types, constants, and a function body that numbers equal values once."""

import struct
from collections import ChainMap
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache

import numpy as np

from strop.ir.dtypes import BOOL, FLOAT16, FLOAT32, FLOAT64, INDEX, INT16, POINTER, DType

_SCALARS = {INDEX: "i64", POINTER: "ptr", BOOL: "i1", FLOAT32: "float", FLOAT64: "double"}


@cache
def type_of(dtype: DType, lanes: int = 1) -> str:
    scalar = _SCALARS.get(dtype) or f"i{dtype.bits}"
    return scalar if lanes == 1 else f"<{lanes} x {scalar}>"


def suffix_of(dtype: DType, lanes: int) -> str:
    """The part of an intrinsic's name that gives its type."""
    return f"{f'v{lanes}' * (lanes > 1)}{'f' if is_float(dtype) else 'i'}{dtype.bits}"


def is_float(dtype: DType) -> bool:
    """To LLVM, which sees only the bits of a float16."""
    return dtype in (FLOAT32, FLOAT64)


def literal(value: float, dtype: DType, lanes: int = 1) -> str:
    if lanes > 1:
        return f"splat ({type_of(dtype)} {literal(value, dtype)})"
    with np.errstate(over="ignore"):
        if dtype == FLOAT16:
            return str(np.float16(value).view(INT16))
        if is_float(dtype):
            return "0x" + struct.pack(">d", dtype.numpy.type(value)).hex().upper()
    return str(int(value))


def elements(values: Iterable[float], dtype: DType) -> str:
    return ", ".join(f"{type_of(dtype)} {literal(value, dtype)}" for value in values)


class Body:
    """The text of one function, written from top to bottom."""

    def __init__(self, declarations: dict[str, None]) -> None:
        self.declarations = declarations
        self.entry: list[str] = []
        self.lines: list[str] = []
        self.block = "body"
        self._count = 0
        self._numbered: ChainMap[str, str] = ChainMap()

    def fresh(self, prefix: str) -> str:
        self._count += 1
        return f"{prefix}{self._count}"

    def do(self, instruction: str) -> None:
        self.lines.append(f"  {instruction}")

    def effect(self, instruction: str) -> str:
        """An instruction whose result depends on when it runs."""
        name = self.fresh("%v")
        self.lines.append(f"  {name} = {instruction}")
        return name

    def pure(self, instruction: str) -> str:
        for scope in self._numbered.maps:
            if instruction in scope:
                return scope[instruction]
        name = self._numbered[instruction] = self.effect(instruction)
        return name

    def intrinsic(self, name: str, result: str, *args: tuple[str, str]) -> str:
        """The text of a call; each argument is a type and a value."""
        self.declarations[f"declare {result} @llvm.{name}({', '.join(kind for kind, _ in args)})"] = None
        return f"call {result} @llvm.{name}({', '.join(f'{kind} {value}' for kind, value in args)})"

    def label(self, name: str) -> None:
        self.block = name
        self.lines.append(f"{name}:")

    @contextmanager
    def scope(self) -> Iterator[None]:
        """Code that may not run, so that what follows cannot use its values."""
        self._numbered = self._numbered.new_child()
        yield
        self._numbered = self._numbered.parents
