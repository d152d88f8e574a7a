"""Nothing outside `codegen` asks which back end is in use. It calls the target's `BackEnd` instead."""

import ast
from pathlib import Path

import pytest

import strop

SOURCE = Path(strop.__file__).parent
# The back ends, the GPU's own templates, and the definitions of GPU targets.
MAY_ASK = ("codegen/", "templates/gpu/", "targets/gpu.py", "targets/host_gpus.py", "targets/target.py")
# Something has to turn a name into the right kind of target.
MAY_USE = {"targets/host.py": {"names_gpu"}}

ATTRIBUTES = {"gpu", "for_gpu"}
NAMES = {"is_gpu", "names_gpu", "LANGUAGES", "Gpu", "GpuTarget", "CpuBackEnd", "GpuBackEnd"}
MODULES = ("strop.codegen.gpu", "strop.codegen.cpu.back_end", "strop.templates.gpu")
WORDS = {"gpu", "cpu", "opencl", "vulkan", "metal", "wgsl"}


def questions_in(node):
    """Return what one node of a syntax tree uses that would tell the back ends apart."""
    match node:
        case ast.Attribute(attr=name) if name in ATTRIBUTES | NAMES:
            return [name]
        case ast.Name(id=name) | ast.alias(name=name) | ast.arg(arg=name) if name in NAMES:
            return [name]
        case ast.ImportFrom(module=str(module)) | ast.alias(name=module) if module.startswith(MODULES):
            return [module]
        case ast.Call(func=ast.Name(id="getattr" | "hasattr"), args=[_, ast.Constant(name), *_]) if name in ATTRIBUTES:
            return [name]
        case ast.Compare() | ast.MatchValue():
            return [x.value for x in ast.walk(node) if isinstance(x, ast.Constant) and x.value in WORDS]
    return []


def questions(text):
    return [(node.lineno, what) for node in ast.walk(ast.parse(text)) for what in questions_in(node)]


def test_nothing_outside_codegen_asks():
    found = []
    for path in SOURCE.rglob("*.py"):
        name = path.relative_to(SOURCE).as_posix()
        if not name.startswith(MAY_ASK):
            asked = questions(path.read_text(encoding="utf-8"))
            found += [f"{name}:{line}: {what}" for line, what in asked if what not in MAY_USE.get(name, ())]
    assert not found, "Give BackEnd or Target a method or a property that says what differs."


@pytest.mark.parametrize(
    "text",
    [
        "workers = 1 if target.gpu else 4",
        "getattr(manifest, 'gpu', None)",
        "isinstance(back_end, GpuBackEnd)",
        "back_end.device_kind == 'cpu'",
        "target.name in ('opencl', 'vulkan')",
        "from strop.codegen.gpu.drivers import driver",
        "def advice(is_gpu): ...",
    ],
)
def test_each_way_of_asking_is_noticed(text):
    assert questions(text)
