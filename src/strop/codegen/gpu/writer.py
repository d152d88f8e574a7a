"""What OpenCL C and WGSL have in common: statements, indices, and vectors taken lane by lane where they must be."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from itertools import count
from typing import ClassVar, TypeAlias

from strop.codegen.gpu.indices import TOO_LARGE, is_large, on_wide_operands
from strop.codegen.gpu.lowering import lowered
from strop.errors import UnsupportedError
from strop.ir.dtypes import FLOAT32, INDEX, POINTER, DType
from strop.ir.expr import UNBOUNDED, Call, Const, Expr, Linear, Var, bounds, require_static, static
from strop.ir.loops import (
    Address,
    Assign,
    Barrier,
    Buffer,
    If,
    Let,
    Load,
    Local,
    Loop,
    LoopKernel,
    Stage,
    Statement,
    Store,
    Table,
    round_up,
)
from strop.targets.gpu import Gpu

Root: TypeAlias = Buffer | Table  # a pointer is one of these and an index, since WGSL has no arithmetic on addresses

_ON_VECTORS = frozenset({"add", "sub", "mul", "fma", "dot", "min", "max"})


def element_bytes(dtype: DType) -> int:
    """Return its size on a GPU, where indices have 32 bits."""
    return 4 if dtype == INDEX else dtype.bytes


class Writer(ABC):
    """Writes one stage."""

    vector_lanes: ClassVar[tuple[int, ...]]  # of the language's own float32 vectors
    expansions: ClassVar[Mapping[str, Callable[..., Expr]]] = {}  # of functions that the language lacks

    def __init__(self, kernel: LoopKernel, stage: Stage, gpu: Gpu) -> None:
        self.kernel = kernel
        self.stage = stage
        self.gpu = gpu
        self.lines: list[str] = []
        self.roots: dict[Root, tuple[str, DType]] = {}  # the name of each, and its element's type
        self.written: set[Root] = set()
        # Some drivers stop a thread after a number of loop iterations, so they are counted.
        # A loop whose length depends on data counts as one.
        self.turns = 0  # of all loops together, at most
        self.repeats = 1  # how often the statement being written runs, at most
        self._lanes: dict[Expr, list[str]] = {stage.item: ["item"]}  # variables that have a name for each lane
        self._vectors: dict[Expr, str] = {}  # variables that are one of the language's own vectors
        self._pointers: dict[Expr, tuple[Root, Expr]] = {}
        # What the current statement has computed, by the expression's id. Holding the expression keeps its id in use.
        self._known_lanes: dict[tuple[int, int], tuple[Expr, str]] = {}  # and by lane
        self._known_vectors: dict[tuple[int, int], tuple[Expr, str]] = {}  # and by number of lanes
        self._literals: set[str] = set()
        self._numbers = count()
        self._depth = 1
        if stage.thread is not None:
            self._lanes[stage.thread] = ["thread"]

    # What a language defines

    @abstractmethod
    def source(self, name: str) -> str:
        """Return the whole stage as a function with that name."""

    @abstractmethod
    def literal(self, value: float, dtype: DType) -> str: ...

    @abstractmethod
    def declaration(self, name: str, dtype: DType, lanes: int, value: str, is_mutable: bool) -> str: ...

    @abstractmethod
    def operation(self, name: str, dtype: DType, args: Sequence[str]) -> str:
        """Spell a primitive such as `add` or `select`. `dtype` is that of its last operand."""

    @abstractmethod
    def unsigned_quotient(self, dividend: str, divisor: int) -> str:
        """Divide an index that is not negative."""

    @abstractmethod
    def conversion(self, name: str, source: DType, dtype: DType, value: str) -> str:
        """Spell `cast`, `bitcast` or `truncate`."""

    @abstractmethod
    def built_vector(self, parts: Sequence[str], lanes: int) -> str:
        """Make a vector from a value for each lane, or from one for all."""

    @abstractmethod
    def component(self, vector: str, at: int) -> str: ...

    @abstractmethod
    def read(self, root: Root, offset: Expr, index: str, lanes: int) -> str:
        """Load at `index`, which is `offset` as text. The expression is there to show whether it is aligned."""

    @abstractmethod
    def write(self, root: Root, offset: Expr, index: str, lanes: int, value: str) -> None: ...

    @abstractmethod
    def barrier(self, is_for_all_memory: bool) -> str: ...

    # Memory

    def argument_of(self, buffer: Buffer) -> int:
        """Return the position of the argument that holds a buffer. Private scratch lies in the last one."""
        return len(self.kernel.reaches) if buffer.argument is None else buffer.argument

    def start_of(self, buffer: Buffer) -> str:
        """Return a buffer's distance in bytes from the start of its argument."""
        if buffer.argument is None:
            return f"{self.kernel.shared_bytes + buffer.byte_offset} + item * {self.kernel.private_bytes}"
        return str(buffer.byte_offset)

    @property
    def buffers(self) -> list[Buffer]:
        return [root for root in self.roots if isinstance(root, Buffer) and not isinstance(root, Local)]

    @property
    def arguments(self) -> list[int]:
        return sorted(set(map(self.argument_of, self.buffers)))

    @property
    def local_bytes(self) -> int:
        sizes = [(root.size, dtype) for root, (_, dtype) in self.roots.items() if isinstance(root, Local)]
        return sum(round_up(size * max(element_bytes(dtype), 4), 16) for size, dtype in sizes)

    def is_aligned(self, root: Root, offset: Expr, lanes: int) -> bool:
        """Local memory, scratch and packed weights start on a cache line; a tensor may be a view that does not."""
        if isinstance(root, Table) or static(offset % lanes) != 0:
            return False
        return isinstance(root, Local) or self.argument_of(root) in (*self.kernel.packings, len(self.kernel.reaches))

    def _resolved(self, base: Expr, offset: Expr, dtype: DType) -> tuple[Root, Expr]:
        """Return the memory that a pointer leads into, and the offset from its start."""
        if isinstance(base, Address):
            return self._resolved(base.base, base.offset + offset, dtype)
        if isinstance(base, Buffer | Table):
            self.roots.setdefault(base, (f"memory{len(self.roots)}", dtype))
            return base, offset
        root, start = self._pointers[base]
        return root, start + offset

    # Statements

    def line(self, text: str) -> None:
        self.lines.append("  " * self._depth + text)

    def named(self, value: str, dtype: DType, lanes: int = 1, is_mutable: bool = False) -> str:
        """Declare a new variable with that value, and return its name."""
        name = f"t{next(self._numbers)}"
        self.line(self.declaration(name, dtype, lanes, value, is_mutable))
        return name

    def block(self, statements: Sequence[Statement]) -> None:
        for statement in statements:
            self._known_lanes.clear()
            self._known_vectors.clear()
            match statement:
                case Let(var, Address() as address) if var.dtype == POINTER:
                    root, offset = self._resolved(address.base, address.offset, address.element)
                    self._pointers[var] = root, self._held(offset)
                case Let(var, value):
                    self._bind(var, value, is_mutable=False)
                case Assign(register, value) if register in self._vectors:
                    self.line(f"{self._vectors[register]} = {self._vector(value, register.lanes)};")
                case Assign(register, value) if register in self._lanes:
                    parts = [self.scalar(value, at) for at in range(register.lanes)]
                    self.line(" ".join(f"{name} = {part};" for name, part in zip(self._lanes[register], parts)))
                case Assign(register, value):
                    self._bind(register, value, is_mutable=True)
                case Store():
                    self._store(statement)
                case Barrier(memory):
                    self.line(self.barrier(memory == "all"))
                case Loop():
                    self._loop(statement)
                case If(condition, body):
                    self._nested(f"if ({self.scalar(condition)})", body)

    def _loop(self, loop: Loop) -> None:
        first = self.scalar(loop.start)
        end = self.named(self.scalar(loop.stop), INDEX)
        name = f"n{next(self._numbers)}"
        self._lanes[loop.var] = [name]
        outside = self.repeats
        _, length = bounds(loop.stop - loop.start)
        self.repeats *= length if length < UNBOUNDED // 4 else 1
        self.turns += self.repeats + outside  # leaving it takes one more
        self._nested(f"for ({self.declaration(name, INDEX, 1, first, True)} {name} < {end}; {name}++)", loop.body)
        self.repeats = outside

    def _held(self, offset: Expr) -> Expr:
        """Compute an offset now, and return it as a variable times a power of two, which `is_aligned` can see."""
        unit = next(unit for unit in (16, 8, 4, 1) if unit == 1 or static(offset % unit) == 0)
        var = Var(INDEX, 1, "offset")
        self._bind(var, offset // unit, is_mutable=False)
        return var * unit

    def _nested(self, head: str, body: Sequence[Statement]) -> None:
        self.line(head + " {")
        self._depth += 1
        self.block(body)
        self._depth -= 1
        self.line("}")

    def _is_native(self, value: Expr) -> bool:
        """Return whether the language has a vector type for it. Other vectors are taken lane by lane."""
        return value.dtype == FLOAT32 and value.lanes in self.vector_lanes

    def _bind(self, var: Expr, value: Expr, is_mutable: bool) -> None:
        if self._is_native(var):
            self._vectors[var] = self.named(self._vector(value, var.lanes), FLOAT32, var.lanes, is_mutable)
        else:
            parts = [self.scalar(value, at) for at in range(var.lanes)]
            self._lanes[var] = [self.named(part, var.dtype, 1, is_mutable) for part in parts]

    def _store(self, store: Store) -> None:
        pointer = store.pointer
        value = store.value
        root, offset = self._resolved(pointer.base, pointer.offset, pointer.dtype)
        self.written.add(root)
        if self._is_native(value) and store.stride == 1:
            self.write(root, offset, self.scalar(offset), value.lanes, self._vector(value, value.lanes))
            return
        for at, part in enumerate([self.scalar(value, at) for at in range(value.lanes)]):
            place = offset + at * store.stride
            self.write(root, place, self.scalar(place), 1, part)

    # Expressions

    def _vector(self, expr: Expr, lanes: int) -> str:
        if expr in self._vectors:
            return self._vectors[expr]
        if (id(expr), lanes) not in self._known_vectors:
            self._known_vectors[id(expr), lanes] = expr, self._computed_vector(expr, lanes)
        return self._known_vectors[id(expr), lanes][1]

    def _computed_vector(self, expr: Expr, lanes: int) -> str:
        if expr.lanes == 1 or (isinstance(expr, Call) and expr.name == "resize" and expr.args[0].lanes == 1):
            text = self.built_vector([self.scalar(expr)], lanes)
        elif isinstance(expr, Load) and expr.offset.lanes == 1 and static(expr.stride) == 1:
            root, offset = self._resolved(expr.base, expr.offset, FLOAT32)
            text = self.read(root, offset, self.scalar(offset), lanes)
        elif isinstance(expr, Call) and expr.name in _ON_VECTORS:
            args = [self._vector(arg, lanes) for arg in expr.args]
            if expr.name in ("min", "max"):
                first, second = args
                beats = "<" if expr.name == "min" else ">"
                text = f"select({first}, {second}, {second} {beats} {first})"
            else:
                text = self.operation("fma" if expr.name == "dot" else expr.name, FLOAT32, args)
        elif isinstance(expr, Call) and expr.name == "select" and expr.args[0].lanes == 1:
            sides = [self._vector(side, lanes) for side in expr.args[1:]]
            text = self.operation("select", FLOAT32, [self.scalar(expr.args[0]), *sides])
        else:
            text = self.built_vector([self.scalar(expr, at) for at in range(lanes)], lanes)
        return self.named(text, FLOAT32, lanes)

    def scalar(self, expr: Expr, at: int = 0) -> str:
        """Return the value of lane `at`, as a name, a literal or an index in brackets."""
        at = at if expr.lanes > 1 else 0
        if is_large(expr):
            raise UnsupportedError(TOO_LARGE)
        if isinstance(expr, Const):
            text = self.literal(expr.value, expr.dtype)
            self._literals.add(text)
            return text
        if not isinstance(expr, Call | Linear | Load):
            return self.component(self._vectors[expr], at) if expr in self._vectors else self._lanes[expr][at]
        if (id(expr), at) not in self._known_lanes:
            self._known_lanes[id(expr), at] = expr, self._computed(expr, at)
        return self._known_lanes[id(expr), at][1]

    def _computed(self, expr: Call | Linear | Load, at: int) -> str:
        if isinstance(expr, Linear):
            return self._sum(expr, at)
        if isinstance(expr, Load):
            offset = expr.offset if expr.offset.lanes > 1 else expr.offset + expr.stride * at
            root, offset = self._resolved(expr.base, offset, expr.dtype)
            return self.named(self.read(root, offset, self.scalar(offset, at), 1), expr.dtype)
        if any(map(is_large, expr.args)):
            return self.scalar(on_wide_operands(expr), at)
        match expr.name, expr.args:
            case "iota", _:
                return self.literal(at, INDEX)
            case "resize", [source]:
                is_in_source = source.lanes == 1 or at < source.lanes
                return self.scalar(source, at) if is_in_source else self.literal(0, expr.dtype)
            case "lane", [source, position]:
                return self.scalar(source, require_static(position))
            case "shuffle", [first, second, *picks]:
                which, picked = divmod(require_static(picks[at]), first.lanes)
                return self.scalar(second if which else first, picked)
            case "floordiv" | "mod", [dividend, divisor]:
                return self._divided(dividend, require_static(divisor), at, is_remainder=expr.name == "mod")
        return self._primitive(expr, [self.scalar(arg, at) for arg in expr.args])

    def _sum(self, index: Linear, at: int) -> str:
        terms = []
        for atom, factor in index.terms:
            value = self.scalar(atom, at)
            terms.append(value if factor == 1 else f"{value} * ({factor})")
        if index.offset:
            terms.append(f"({index.offset})")
        return f"({' + '.join(terms)})"

    def _divided(self, dividend: Expr, divisor: int, at: int, is_remainder: bool) -> str:
        whole = self.named(self.scalar(dividend, at), INDEX)
        if bounds(dividend)[0] >= 0:
            quotient = self.unsigned_quotient(whole, divisor)
        else:  # the languages round toward zero
            bias = self.operation("select", INDEX, [f"({whole} < 0)", str(divisor - 1), "0"])
            quotient = f"({whole} - {bias}) / {divisor}"
        return self.named(f"{whole} - {quotient} * {divisor}" if is_remainder else quotient, INDEX)

    def _primitive(self, call: Call, args: list[str]) -> str:
        if self._literals.issuperset(args):  # WGSL would evaluate it, and refuse an overflow
            args[-1] = self.named(args[-1], call.args[-1].dtype)
        operands = [Var(arg.dtype, 1, "operand") for arg in call.args]
        expansion = self.expansions.get(call.name)
        simpler = expansion(*operands) if expansion else lowered(call.name, call.dtype, operands)
        if simpler is not None:
            self._lanes.update((operand, [name]) for operand, name in zip(operands, args))
            return self.scalar(simpler)
        dtype = call.args[-1].dtype
        if call.name in ("cast", "bitcast", "truncate"):
            return self.named(self.conversion(call.name, dtype, call.dtype, args[0]), call.dtype)
        return self.named(self.operation(call.name, dtype, args), call.dtype)
