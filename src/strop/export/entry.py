"""The object that holds a library's exported functions, and the tables that describe its model."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from importlib.resources import files
from string import Template

from strop.codegen.cpu.machine import object_code
from strop.codegen.program import ARENA, FIRST_INPUT, WEIGHTS, Call, Manifest
from strop.export.interface import MOST_THREADS, Status, messages
from strop.export.processor import support_test
from strop.ir.loops import round_up
from strop.ir.tensor import TensorType
from strop.targets import Target

_OLDEST_CPUS = {"x86_64": "x86-64", "aarch64": "generic"}
_PRIVATE_ANONYMOUS = {"linux": 0x22, "darwin": 0x1002}  # mmap's flags
_PAGE, _HANDLE_WORDS = 4096, 3


def entry_object(manifest: Manifest, target: Target) -> bytes:
    """It defines `export.create` and so on, and needs the pool, the kernels and `strop_weights`."""
    texts = messages(manifest, target)
    tables = _Tables()
    tables.program(manifest.calls)
    tables.tensors("@inputs", manifest.inputs)
    tables.tensors("@outputs", manifest.outputs)
    tables.array("ptr", map(tables.text, [*texts, "unknown status"]), "@messages")

    first_check, checks = FIRST_INPUT + len(manifest.inputs) + len(manifest.outputs), len(manifest.checks)
    regions, arguments = first_check + checks, max((len(call.arguments) for call in manifest.calls), default=0)
    source = "\n".join(files(__package__).joinpath(f"{part}.ll").read_text() for part in ("entry", target.system))
    functions = Template(source).substitute(
        {status.name: status.value for status in Status},
        triple=target.triple,
        private_anonymous=_PRIVATE_ANONYMOUS[target.system],
        statuses=len(texts),
        threads=manifest.threads,
        most_threads=MOST_THREADS,
        inputs=len(manifest.inputs),
        outputs=len(manifest.outputs),
        checks=checks,
        regions=regions,
        arguments=arguments,
        weights_region=WEIGHTS,
        arena_region=ARENA,
        first_input=FIRST_INPUT,
        first_check=first_check,
        arena_bytes=round_up(manifest.arena_bytes, _PAGE),
        pool_offset=round_up(8 * (_HANDLE_WORDS + regions + arguments) + checks, _PAGE),
        scratch_stride=round_up(manifest.private_bytes, _PAGE),
    )
    oldest = replace(target, cpu=_OLDEST_CPUS[target.architecture], required=())
    return object_code("\n".join([functions, support_test(target), *tables.lines]), oldest)


class _Tables:
    def __init__(self) -> None:
        self.lines: list[str] = []

    def array(self, kind: str, items: Iterable[object], name: str | None = None) -> str:
        name, listed = name or f"@table{len(self.lines)}", [f"{kind} {item}" for item in items]
        self.lines.append(f"{name} = internal constant [{len(listed)} x {kind}] [{', '.join(listed)}], align 8")
        return name

    def text(self, text: str) -> str:
        return self.array("i8", text.encode(errors="replace") + b"\0")

    def tensors(self, name: str, tensors: Sequence[tuple[str, TensorType]]) -> None:
        entries = [
            f"{{ ptr {self.text(label)}, ptr {self.text(x.dtype)}, i64 {len(x.shape)}, "
            f"ptr {self.array('i64', x.shape)}, i64 {x.nbytes}, i64 {x.dtype.bytes} }}"
            for label, x in tensors
        ]
        self.array("%Tensor", entries, name)

    def program(self, calls: Sequence[Call]) -> None:
        """In the form that the pool's `strop_run` reads."""
        stages: list[str] = []
        arguments: list[str] = []
        functions: dict[str, str] = {}
        for call in calls:
            first = len(arguments)
            arguments += [f"{{ i64 {region}, i64 {offset} }}" for region, offset in call.arguments]
            for symbol, items in call.stages:
                function = functions[symbol] = '@"' + "".join(f"\\{byte:02X}" for byte in symbol.encode()) + '"'
                stages.append(f"{{ ptr {function}, i64 {items}, i64 {first}, i64 {len(arguments)} }}")
        self.lines += [f"declare hidden void {function}(ptr, ptr, i64, i64)" for function in functions.values()]
        stage_table, argument_table = (
            self.array("{ ptr, i64, i64, i64 }", stages),
            self.array("{ i64, i64 }", arguments),
        )
        self.array(
            "{ ptr, i64, ptr }", [f"{{ ptr {stage_table}, i64 {len(stages)}, ptr {argument_table} }}"], "@program"
        )
