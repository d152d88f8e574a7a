"""WGSL, which has only 32-bit numbers.

Narrower integers are held in 32 bits and stored with atomics, since they share words. 64-bit integers are pairs of
words, with the functions of `functions.wgsl`, so nothing is narrowed. Arguments are arrays of words, and the binding
after them holds each one's distance from the start of its array, in bytes.
"""

import math
import re
from collections.abc import Sequence
from functools import cache
from importlib.resources import files

import numpy as np

from strop.codegen.gpu.shader import ROW_OF_GROUPS
from strop.codegen.gpu.wgsl_expansions import WGSL_EXPANSIONS
from strop.codegen.gpu.writer import Root, Writer, element_bytes
from strop.errors import UnsupportedError
from strop.ir.dtypes import BOOL, FLOAT32, FLOAT64, HALF_DTYPES, INDEX, INT64, UINT64, DType
from strop.ir.expr import Expr
from strop.ir.loops import Buffer, Local, LoopKernel, Stage, Table, ceil_div
from strop.targets.gpu import Gpu

_WIDE = (INT64, UINT64)
_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "quotient": "/", "and": "&", "or": "|"}
_INFIX |= {"xor": "^", "lt": "<", "le": "<=", "eq": "==", "ne": "!="}
_DIVISION_TURNS = 65  # of the loops in `fmod` and `wide_quotient`, at most
# A constant may not be infinite or NaN, and Metal's compiler assumes that none is. This hides their bits from both.
_OPAQUE_ZERO = "let zero = u32(starts[0][0]) >> 31u;"


def _type(dtype: DType, lanes: int = 1) -> str:
    if dtype == FLOAT64:
        raise UnsupportedError("it needs float64, which WGSL lacks. Use --target opencl or a CPU target")
    if dtype == BOOL:
        return "bool"
    if dtype == FLOAT32:
        return "f32" if lanes == 1 else f"vec{lanes}<f32>"
    if dtype in _WIDE:
        return "vec2<u32>"
    return "i32" if dtype.is_signed else "u32"


def _wrapped(value: str, dtype: DType) -> str:
    """Cut a 32-bit value to the range of a narrower type, as that type's own arithmetic would."""
    spare = 32 - 8 * element_bytes(dtype)
    return f"((({value}) << {spare}u) >> {spare}u)" if spare > 0 and dtype != BOOL else value


def _part_of_word(number: str, dtype: DType) -> tuple[str, str]:
    """Return, for an element of a narrow type, the word that holds it and its first bit there."""
    each = 4 // element_bytes(dtype)
    return f"u32({number}) / {each}u", f"(u32({number}) % {each}u * {32 // each}u)"


@cache
def _functions() -> dict[str, str]:
    text = files(__package__).joinpath("functions.wgsl").read_text("utf-8")
    return {match[1]: match[0] for match in re.finditer(r"^fn (\w+).*?^}", text, re.MULTILINE | re.DOTALL)}


def _functions_for(text: str) -> list[str]:
    """Return the functions that a text needs. Each is defined after those it calls, so one pass finds them all."""
    used: list[str] = []
    for name, function in reversed(_functions().items()):
        if any(f"{name}(" in caller for caller in (text, *used)):
            used.append(function)
    return used


class WgslWriter(Writer):
    vector_lanes = (4,)
    expansions = WGSL_EXPANSIONS

    def __init__(self, kernel: LoopKernel, stage: Stage, gpu: Gpu) -> None:
        super().__init__(kernel, stage, gpu)
        self._scattered: set[Root] = set()  # with an access that rules out an array of vectors
        self._vector_arrays: set[Root] = set()  # declared as arrays of vec4<f32>, which are quicker to read
        self._atomic: set[int] = set()  # arguments to which elements of under 32 bits are written

    def _choose_array_types(self) -> None:
        """An array's type depends on all its accesses, so the stage is first written once just to see them."""
        draft = WgslWriter(self.kernel, self.stage, self.gpu)
        draft.block(self.stage.body)
        scattered_arguments = {draft.argument_of(buffer) for buffer in draft.buffers if buffer in draft._scattered}
        self._vector_arrays = {root for root in draft.roots if isinstance(root, Local) and root not in draft._scattered}
        for buffer in draft.buffers:
            _, dtype = draft.roots[buffer]
            if draft.argument_of(buffer) not in scattered_arguments:
                self._vector_arrays.add(buffer)
            if buffer in draft.written and element_bytes(dtype) < 4:
                self._atomic.add(draft.argument_of(buffer))

    def source(self, name: str) -> str:
        stage = self.stage
        self._choose_array_types()
        self.block(stage.body)
        body = "\n".join(self.lines)

        item = f"i32(group.y * {ROW_OF_GROUPS}u + group.x)"
        if stage.thread is None:  # each thread is a work item of its own
            item += f" * {stage.group_size} + thread"
        head = ["let thread = i32(member);", f"let item = {item};", f"if (item >= {stage.items}) {{ return; }}"]
        if "zero" in body:
            head.append(_OPAQUE_ZERO)
        for buffer in self.buffers:
            memory, dtype = self.roots[buffer]
            binding = self.arguments.index(self.argument_of(buffer))
            start = f"starts[{binding // 4}][{binding % 4}] + {self.start_of(buffer)}"
            head.append(f"let {memory} = ({start}) / {element_bytes(dtype)};")
        return "\n".join(
            [
                *self._declarations(),
                *_functions_for(body),
                f"@compute @workgroup_size({stage.group_size})",
                f"fn {name}(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) member: u32) {{",
                *(f"  {line}" for line in head),
                body,
                "}",
            ]
        )

    def _declarations(self) -> list[str]:
        lines = []
        elements = dict.fromkeys(self._atomic, "atomic<u32>")
        elements |= {self.argument_of(buffer): "vec4<f32>" for buffer in self.buffers if buffer in self._vector_arrays}
        for binding, position in enumerate(self.arguments):
            element = elements.get(position, "u32")
            lines.append(f"@group(0) @binding({binding}) var<storage, read_write> buffer{position}: array<{element}>;")
        count = len(self.arguments)
        lines.append(f"@group(0) @binding({count}) var<uniform> starts: array<vec4<i32>, {ceil_div(count, 4)}>;")
        for root, (memory, dtype) in self.roots.items():
            if isinstance(root, Local) and root in self._vector_arrays:
                lines.append(f"var<workgroup> {memory}: array<vec4<f32>, {ceil_div(root.size, 4)}>;")
            elif isinstance(root, Local):
                lines.append(f"var<workgroup> {memory}: array<{_type(dtype)}, {root.size}>;")
            elif isinstance(root, Table):
                values = ", ".join(self.literal(value, dtype) for value in root.values)
                lines.append(f"var<private> {memory} = array<{_type(dtype)}, {len(root.values)}>({values});")
        return lines

    def literal(self, value: float, dtype: DType) -> str:
        kind = _type(dtype)
        if dtype == BOOL:
            return "true" if value else "false"
        if dtype == FLOAT32:
            with np.errstate(over="ignore"):
                number = np.float32(value)
            return f"({number!s}f)" if math.isfinite(number) else f"bitcast<f32>({number.view(np.uint32)}u | zero)"
        if dtype in _WIDE:
            return f"vec2<u32>({int(value) % (1 << 32)}u, {int(value) % (1 << 64) >> 32}u)"
        if dtype in HALF_DTYPES:
            return f"{dtype.numpy.type(value).view(np.uint16)}u"
        return f"{kind}({np.int64(value).astype('int32' if dtype == INDEX else dtype)})"

    def declaration(self, name: str, dtype: DType, lanes: int, value: str, is_mutable: bool) -> str:
        return f"{'var' if is_mutable else 'let'} {name}: {_type(dtype, lanes)} = {value};"

    def operation(self, name: str, dtype: DType, args: Sequence[str]) -> str:
        if name == "fmod" or (name == "quotient" and dtype in _WIDE):
            self.turns += self.repeats * _DIVISION_TURNS
        match name, args:
            case "select", [condition, yes, no]:
                return f"select({no}, {yes}, {condition})"
            case "not", [a]:
                return f"!{a}" if dtype == BOOL else _wrapped(f"~{a}", dtype)
            case "xor", [a, b] if dtype == BOOL:
                return f"{a} != {b}"
            case "eq" | "ne", [a, b] if dtype == FLOAT32 and a == b:  # compilers may assume that there is no NaN
                return f"(bitcast<u32>({a}) & 0x7fffffffu) {'<=' if name == 'eq' else '>'} 0x7f800000u"
            case "ne", [a, b] if dtype == FLOAT32:  # on Vulkan, `!=` is false for NaN
                return f"!({a} == {b})"
            case "eq" | "ne", [a, b] if dtype in _WIDE:
                return f"all({a} == {b})" if name == "eq" else f"!all({a} == {b})"
            case _, [a, b] if dtype in _WIDE and name not in ("and", "or", "xor"):
                is_signed = dtype == INT64 and name in ("lt", "le", "shr", "quotient")
                return f"{'signed' if is_signed else 'wide'}_{name}({a}, {b})"
            case "shl" | "shr", [a, b]:
                return _wrapped(f"{a} {'<<' if name == 'shl' else '>>'} u32({b})", dtype)
            case "lt" | "le" | "eq" | "ne", [a, b]:
                return f"({a} {_INFIX[name]} {b})"
            case _, [a, b] if name in _INFIX:
                return _wrapped(f"{a} {_INFIX[name]} {b}", dtype)
            case "neg", [a]:
                return f"-{a}"
        return f"{name}({', '.join(args)})"

    def unsigned_quotient(self, dividend: str, divisor: int) -> str:
        return f"i32(u32({dividend}) / {divisor}u)"

    def conversion(self, name: str, source: DType, dtype: DType, value: str) -> str:
        old = _type(source)
        new = _type(dtype)
        if dtype in _WIDE:
            if source in _WIDE:
                return value
            if source == FLOAT32:
                return f"wide_of_float({value})"
            high_word = f"u32({value} >> 31u)" if old == "i32" else "0u"
            return f"vec2<u32>(u32({value}), {high_word})"
        if source in _WIDE:
            if dtype == FLOAT32:
                return f"signed_to_float({value})" if source == INT64 else f"wide_to_float({value})"
            value = f"{value}.x"  # the low word
            old = "u32"
        is_reinterpreted = name == "bitcast" or {old, new} == {"i32", "u32"}
        return _wrapped(f"bitcast<{new}>({value})" if is_reinterpreted and old != new else f"{new}({value})", dtype)

    def built_vector(self, parts: Sequence[str], lanes: int) -> str:
        return f"vec4<f32>({', '.join(parts)})"

    def component(self, vector: str, at: int) -> str:
        return f"{vector}.{'xyzw'[at]}"

    def _array(self, root: Root, index: str) -> tuple[str, str]:
        """Return the array that holds an element, and the element's number there."""
        memory, _ = self.roots[root]
        if isinstance(root, Local | Table):
            return memory, index
        return f"buffer{self.argument_of(root)}", f"({memory} + {index})"

    def _word(self, root: Buffer, number: str) -> str:
        word = f"buffer{self.argument_of(root)}[{number}]"
        return f"atomicLoad(&{word})" if self.argument_of(root) in self._atomic else word

    def read(self, root: Root, offset: Expr, index: str, lanes: int) -> str:
        array, number = self._array(root, index)
        _, dtype = self.roots[root]
        if dtype != FLOAT32 or not self.is_aligned(root, offset, lanes):
            self._scattered.add(root)
        if root in self._vector_arrays:
            vector = f"{array}[u32({number}) / 4u]"
            return f"{vector}[u32({number}) % 4u]" if lanes == 1 else vector
        if lanes > 1:
            return self.built_vector([self.read(root, offset, f"({index} + {at})", 1) for at in range(lanes)], lanes)
        if isinstance(root, Local | Table):
            return f"{array}[{number}]"
        if dtype in _WIDE:
            return f"vec2<u32>({self._word(root, f'2 * {number}')}, {self._word(root, f'2 * {number} + 1')})"
        if element_bytes(dtype) < 4:
            place, shift = _part_of_word(number, dtype)
            word = f"({self._word(root, place)} >> {shift})"
        else:
            word = self._word(root, number)
        if dtype == BOOL:
            return f"({word} & 255u) != 0u"
        return _wrapped(word if _type(dtype) == "u32" else f"bitcast<{_type(dtype)}>({word})", dtype)

    def write(self, root: Root, offset: Expr, index: str, lanes: int, value: str) -> None:
        array, number = self._array(root, index)
        _, dtype = self.roots[root]
        if lanes == 1 or not self.is_aligned(root, offset, lanes):  # storing one lane of a vector may store them all
            self._scattered.add(root)
        if root in self._vector_arrays:
            self.line(f"{array}[u32({number}) / 4u] = {value};")
        elif lanes > 1:
            for at in range(lanes):
                self.write(root, offset, f"({index} + {at})", 1, self.component(value, at))
        elif isinstance(root, Local | Table):
            self.line(f"{array}[{number}] = {value};")
        elif element_bytes(dtype) < 4:
            place, shift = _part_of_word(number, dtype)
            word = f"&{array}[{place}]"
            mask = f"{256 ** element_bytes(dtype) - 1}u"
            bits = f"bitcast<u32>({value})" if _type(dtype) == "i32" else f"u32({value})"
            self.line(f"atomicAnd({word}, ~({mask} << {shift})); atomicOr({word}, ({bits} & {mask}) << {shift});")
        else:
            words = [f"{value}.x", f"{value}.y"] if dtype in _WIDE else [f"bitcast<u32>({value})"]
            for at, bits in enumerate(words):
                word = f"{array}[{len(words)} * {number} + {at}]"
                is_atomic = self.argument_of(root) in self._atomic
                self.line(f"atomicStore(&{word}, {bits});" if is_atomic else f"{word} = {bits};")

    def barrier(self, is_for_all_memory: bool) -> str:
        return "storageBarrier(); workgroupBarrier();" if is_for_all_memory else "workgroupBarrier();"
