"""OpenCL C 1.2. Each argument is a buffer and a distance into it, in bytes."""

import math
from collections.abc import Sequence

import numpy as np

from strop.codegen.gpu.writer import Root, Writer
from strop.errors import UnsupportedError
from strop.ir.dtypes import BOOL, FLOAT16, FLOAT32, FLOAT64, INDEX, INT32, DType
from strop.ir.expr import Expr
from strop.ir.loops import Local, Table

_TYPES = {INDEX: "int", BOOL: "uchar", FLOAT16: "ushort", FLOAT32: "float", FLOAT64: "double"}
_TYPES |= {
    DType.integer(bits, signed=not u): u + name
    for u in ("", "u")
    for bits, name in zip((8, 16, 32, 64), ("char", "short", "int", "long"))
}
_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "quotient": "/", "and": "&", "or": "|", "xor": "^"}
_INFIX |= {"shl": "<<", "shr": ">>", "lt": "<", "le": "<=", "eq": "==", "ne": "!="}
_FUNCTIONS = {"abs": "fabs", "round": "rint"}


class OpenClWriter(Writer):
    vector_lanes = (2, 4, 8, 16)
    _uses_float64 = False

    def _type(self, dtype: DType, lanes: int = 1) -> str:
        if dtype == FLOAT64 and not self.gpu.has_float64:
            raise UnsupportedError(f"it needs float64, which {self.gpu.name or 'some GPUs'} lacks. Use a CPU target")
        self._uses_float64 |= dtype == FLOAT64
        return _TYPES[dtype] + str(lanes) * (lanes > 1)

    def source(self, name: str) -> str:
        self.block(self.stage.body)
        stage, tables, head = self.stage, [], []
        written = {self.argument_of(buffer) for buffer in self.buffers if buffer in self.written}
        if stage.thread is None:
            head += ["const int item = get_global_id(0);", f"if (item >= {stage.items}) return;"]
        else:
            head.append("const int item = get_group_id(0), thread = get_local_id(0);")
        for root, (memory, dtype) in self.roots.items():
            kind = self._type(dtype)
            if isinstance(root, Table):
                values = ", ".join(self.literal(value, dtype) for value in root.values)
                tables.append(f"__constant {kind} {name}_{memory}[] = {{{values}}};")
                head.append(f"__constant {kind} *{memory} = {name}_{memory};")
            elif isinstance(root, Local):
                head.insert(0, f"__local {kind} {memory}[{root.size}] __attribute__((aligned(64)));")
            else:
                pointer, at = f"__global {'const ' * (root not in self.written)}{kind} *", self.argument_of(root)
                head.append(f"{pointer}{memory} = ({pointer})(buffer{at} + start{at} + {self.start_of(root)});")
        parameters = (
            f"__global {'char *' if at in written else 'const char *restrict '}buffer{at}, ulong start{at}"
            for at in self.arguments
        )
        return "\n".join(
            [
                *["#pragma OPENCL EXTENSION cl_khr_fp64 : enable"] * self._uses_float64,
                *tables,
                f"__kernel __attribute__((reqd_work_group_size({stage.group_size}, 1, 1)))",
                f"void {name}({', '.join(parameters)}) {{",
                *(f"  {line}" for line in head),
                *self.lines,
                "}",
            ]
        )

    def literal(self, value: float, dtype: DType) -> str:
        kind = self._type(dtype)
        if dtype == FLOAT16:
            return f"((ushort){np.float16(value).view(np.uint16)})"
        if not dtype.is_float:
            is_plain = dtype in (INDEX, BOOL, INT32) and abs(value) < 1 << 31
            return f"({int(value)})" if is_plain else f"(({kind}){int(value) % (1 << 64)}UL)"
        with np.errstate(over="ignore"):
            number = float(dtype.numpy.type(value))
        if not math.isfinite(number):
            return f"(({kind}){'NAN' if math.isnan(number) else '-' * (number < 0) + 'INFINITY'})"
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
        """A vector as a place in memory, where it is known to lie on its own boundary."""
        if not self.is_aligned(root, offset, lanes):
            return None
        space = "__local" if isinstance(root, Local) else "__global" + " const" * (root not in self.written)
        return f"*({space} float{lanes} *)({self.roots[root][0]} + {index})"

    def read(self, root: Root, offset: Expr, index: str, lanes: int) -> str:
        memory, dtype = self.roots[root]
        if lanes > 1:
            return self._aligned(root, offset, index, lanes) or f"vload{lanes}(0, {memory} + {index})"
        return f"{memory}[{index}]" + " != 0" * (dtype == BOOL)

    def write(self, root: Root, offset: Expr, index: str, lanes: int, value: str) -> None:
        memory = self.roots[root][0]
        place = f"{memory}[{index}]" if lanes == 1 else self._aligned(root, offset, index, lanes)
        self.line(f"{place} = {value};" if place else f"vstore{lanes}({value}, 0, {memory} + {index});")

    def barrier(self, is_for_all_memory: bool) -> str:
        return f"barrier(CLK_LOCAL_MEM_FENCE{' | CLK_GLOBAL_MEM_FENCE' * is_for_all_memory});"
