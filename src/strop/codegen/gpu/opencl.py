"""OpenCL C 1.2. Each argument is a buffer and a distance into it, in bytes."""

import math
from collections.abc import Sequence

import numpy as np

from strop.codegen.gpu.writer import Root, Writer
from strop.errors import UnsupportedError
from strop.ir.dtypes import BFLOAT16, BOOL, FLOAT16, FLOAT32, FLOAT64, HALF_DTYPES, INDEX, INT32, DType
from strop.ir.expr import Expr
from strop.ir.loops import Local, Table

_TYPES = {INDEX: "int", BOOL: "uchar", BFLOAT16: "ushort", FLOAT16: "ushort", FLOAT32: "float", FLOAT64: "double"}
_INTEGERS = {8: "char", 16: "short", 32: "int", 64: "long"}
_TYPES |= {DType.integer(bits): name for bits, name in _INTEGERS.items()}
_TYPES |= {DType.integer(bits, signed=False): f"u{name}" for bits, name in _INTEGERS.items()}
_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "quotient": "/", "and": "&", "or": "|", "xor": "^"}
_INFIX |= {"shl": "<<", "shr": ">>", "lt": "<", "le": "<=", "eq": "==", "ne": "!="}
_FUNCTIONS = {"abs": "fabs", "round": "rint"}


class OpenClWriter(Writer):
    vector_lanes = (2, 4, 8, 16)
    _uses_float64 = False

    def _type(self, dtype: DType, lanes: int = 1) -> str:
        if dtype == FLOAT64 and not self.gpu.has_float64:
            raise UnsupportedError(f"it needs float64, which {self.gpu.name or 'some GPUs'} lacks. Use a CPU target")
        if dtype == FLOAT64:
            self._uses_float64 = True
        return _TYPES[dtype] if lanes == 1 else f"{_TYPES[dtype]}{lanes}"

    def source(self, name: str) -> str:
        stage = self.stage
        self.block(stage.body)
        if stage.thread is None:
            head = ["const int item = get_global_id(0);", f"if (item >= {stage.items}) return;"]
        else:
            head = ["const int item = get_group_id(0), thread = get_local_id(0);"]
        tables = []
        for root, (memory, dtype) in self.roots.items():
            kind = self._type(dtype)
            if isinstance(root, Table):
                values = ", ".join(self.literal(value, dtype) for value in root.values)
                tables.append(f"__constant {kind} {name}_{memory}[] = {{{values}}};")
                head.append(f"__constant {kind} *{memory} = {name}_{memory};")
            elif isinstance(root, Local):
                head.insert(0, f"__local {kind} {memory}[{root.size}] __attribute__((aligned(64)));")
            else:
                pointer = f"{self._address_space(root)} {kind} *"
                position = self.argument_of(root)
                start = f"buffer{position} + start{position} + {self.start_of(root)}"
                head.append(f"{pointer}{memory} = ({pointer})({start});")
        pragmas = ["#pragma OPENCL EXTENSION cl_khr_fp64 : enable"] if self._uses_float64 else []
        return "\n".join(
            [
                *pragmas,
                *tables,
                f"__kernel __attribute__((reqd_work_group_size({stage.group_size}, 1, 1)))",
                f"void {name}({self._parameters()}) {{",
                *(f"  {line}" for line in head),
                *self.lines,
                "}",
            ]
        )

    def _parameters(self) -> str:
        written = {self.argument_of(buffer) for buffer in self.buffers if buffer in self.written}
        parameters = []
        for position in self.arguments:
            pointer = "char *" if position in written else "const char *restrict "
            parameters.append(f"__global {pointer}buffer{position}, ulong start{position}")
        return ", ".join(parameters)

    def _address_space(self, root: Root) -> str:
        if isinstance(root, Local):
            return "__local"
        return "__global" if root in self.written else "__global const"

    def literal(self, value: float, dtype: DType) -> str:
        kind = self._type(dtype)
        if dtype in HALF_DTYPES:
            return f"((ushort){dtype.numpy.type(value).view(np.uint16)})"
        if not dtype.is_float:
            is_plain = dtype in (INDEX, BOOL, INT32) and abs(value) < 1 << 31
            return f"({int(value)})" if is_plain else f"(({kind}){int(value) % (1 << 64)}UL)"
        with np.errstate(over="ignore"):
            number = float(dtype.numpy.type(value))
        if math.isnan(number):
            return f"(({kind})NAN)"
        if math.isinf(number):
            return f"(({kind})INFINITY)" if number > 0 else f"(({kind})-INFINITY)"
        return f"({np.float32(number)!s}f)" if dtype == FLOAT32 else f"({number!r})"

    def declaration(self, name: str, dtype: DType, lanes: int, value: str, is_mutable: bool) -> str:
        return f"{self._type(dtype, lanes)} {name} = {value};"

    def operation(self, name: str, dtype: DType, args: Sequence[str]) -> str:
        match name, args:
            case "select", [condition, yes, no]:
                return f"({condition} ? {yes} : {no})"
            case "fma", [a, b, c]:
                return f"{a} * {b} + {c}"  # the compiler fuses it where that is fast; fma() may be emulated
            case "neg", [a]:
                return f"-{a}"
            case "not", [a]:
                return f"{'!' if dtype == BOOL else '~'}{a}"
            case "add" | "sub" | "mul" | "shl", [a, b] if dtype.is_integer and dtype != INDEX:
                # Only unsigned numbers are sure to wrap.
                wide = "ulong" if dtype.bits == 64 else "uint"
                return f"({self._type(dtype)})(({wide}){a} {_INFIX[name]} ({wide}){b})"
            case _, [a, b] if name in _INFIX:
                return f"{a} {_INFIX[name]} {b}"
        return f"{_FUNCTIONS.get(name, name)}({', '.join(args)})"

    def unsigned_quotient(self, dividend: str, divisor: int) -> str:
        return f"(int)((uint){dividend} / {divisor}u)"

    def conversion(self, name: str, source: DType, dtype: DType, value: str) -> str:
        if name == "bitcast":
            return f"as_{self._type(dtype)}(({self._type(source)}){value})"
        return f"({self._type(dtype)}){value}"

    def built_vector(self, parts: Sequence[str], lanes: int) -> str:
        return f"(float{lanes})({', '.join(parts)})"

    def component(self, vector: str, at: int) -> str:
        return f"{vector}.s{at:x}"

    def _aligned(self, root: Root, offset: Expr, index: str, lanes: int) -> str | None:
        """Return a vector in memory as an lvalue, or None unless it is known to be aligned."""
        if not self.is_aligned(root, offset, lanes):
            return None
        memory, _ = self.roots[root]
        return f"*({self._address_space(root)} float{lanes} *)({memory} + {index})"

    def read(self, root: Root, offset: Expr, index: str, lanes: int) -> str:
        memory, dtype = self.roots[root]
        if lanes > 1:
            return self._aligned(root, offset, index, lanes) or f"vload{lanes}(0, {memory} + {index})"
        return f"{memory}[{index}] != 0" if dtype == BOOL else f"{memory}[{index}]"

    def write(self, root: Root, offset: Expr, index: str, lanes: int, value: str) -> None:
        memory, _ = self.roots[root]
        place = f"{memory}[{index}]" if lanes == 1 else self._aligned(root, offset, index, lanes)
        self.line(f"{place} = {value};" if place else f"vstore{lanes}({value}, 0, {memory} + {index});")

    def barrier(self, is_for_all_memory: bool) -> str:
        fences = "CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE" if is_for_all_memory else "CLK_LOCAL_MEM_FENCE"
        return f"barrier({fences});"
