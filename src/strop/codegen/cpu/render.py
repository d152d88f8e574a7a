"""Render a kernel's loop IR as an LLVM module, one function a stage."""

from dataclasses import replace

from strop.codegen.cpu.expressions import ExpressionWriter
from strop.codegen.cpu.long_items import STOP_PARAMETERS, StoppableWriter, long_loops
from strop.codegen.cpu.text import Body, elements, type_of
from strop.codegen.kernel import Module
from strop.ir.dtypes import FLOAT32
from strop.ir.expr import Var
from strop.ir.loops import LoopKernel, Stage, Table
from strop.ir.sizes import range_of
from strop.targets import Target

_PLACEHOLDER = "@stage."


def render_for_processor(kernel: LoopKernel, target: Target) -> Module:
    declarations: dict[str, None] = {}
    tables: dict[Table, str] = {}
    writers = [ExpressionWriter(Body(declarations), tables, target, kernel.first_symbol) for _ in kernel.stages]
    functions = [
        _stage(stage, f"{_PLACEHOLDER}{number}", writer)
        for number, (stage, writer) in enumerate(zip(kernel.stages, writers))
    ]
    extensions = frozenset(feature for writer in writers for feature in writer.body.features) - target.features
    dots = frozenset(name for writer in writers for name in writer.body.dots)
    features = target.llvm_features(extensions)
    if "vpdpwssd" in dots:  # LLVM would split most of them in two, to shorten a wait that a tile's other sums hide
        features = ",".join(filter(None, [features, "+fast-dpwssd"]))
    width = target.lanes * FLOAT32.bits
    attributes = f'{unwinding(target)} "no-builtins" "min-legal-vector-width"="{width}" "prefer-vector-width"="{width}"'
    if features:  # as part of the text, they count in the kernel's digest
        attributes += f' "target-features"="{features}"'
    parts = [f'target triple = "{target.triple}"', f"; cpu: {target.cpu}"]
    parts += [table_definition(table, name) for table, name in tables.items()]
    text = "\n".join([*parts, *functions, *declarations, f"attributes #0 = {{ {attributes} }}\n"])
    module = Module.named_by_digest(text, _PLACEHOLDER, len(functions), sigil="@")
    return replace(module, extensions=extensions, dots=dots)


def unwinding(target: Target) -> str:
    """Return a function's attributes about exceptions. It throws none, but Windows wants a table for every frame."""
    return "nounwind uwtable" if target.system == "windows" else "nounwind"


def table_definition(table: Table, name: str) -> str:
    contents = f"[{elements(table.values, table.element)}]" if any(table.values) else "zeroinitializer"
    return f"{name} = private constant [{len(table.values)} x {type_of(table.element)}] {contents}, align 64"


class _StageWriter(StoppableWriter):
    def __init__(self, expressions: ExpressionWriter, asking_loops: dict[Var, int], stage: Stage) -> None:
        super().__init__(expressions, asking_loops)
        self._stage = stage

    def begin_turn(self, var: Var, counter: str) -> None:
        super().begin_turn(var, counter)
        if var is self._stage.item and self._stage.is_first is not None:
            is_first_call = self.body.effect("icmp ne i64 %is_first_call, 0")
            is_first_turn = self.body.effect(f"icmp eq i64 {counter}, %first")
            self.expressions.bind(self._stage.is_first, self.body.effect(f"and i1 {is_first_call}, {is_first_turn}"))


def _stage(stage: Stage, name: str, expressions: ExpressionWriter) -> str:
    _, most_items = range_of(stage.items)
    asking_loops = long_loops(stage)
    writer = _StageWriter(expressions, asking_loops, stage)
    writer.loop(stage.item, "%first", "%end", stage.body, iterations=(1, most_items))
    body = expressions.body
    more_parameters = f", {STOP_PARAMETERS}" if asking_loops else ""
    if stage.is_first is not None:
        more_parameters = f", {STOP_PARAMETERS}, i64 %is_first_call"
    head = f"define void {name}(ptr %arguments, ptr %private, i64 %first, i64 %end{more_parameters}) #0 {{"
    lines = [f"; {stage.items} items", head, *body.entry, "  br label %body", "body:", *body.lines]
    return "\n".join([*lines, "  ret void", "}"])
