"""Compile a model's kernels on several cores.

llvmlite lets only one thread use LLVM, so other processes take kernels while this one writes the next. The code is the
same wherever it is made, and whatever a child does not deliver is compiled here.
"""

from collections import deque
from collections.abc import Iterable
from contextlib import ExitStack, closing, suppress

from strop.codegen.cpu import compiler_child
from strop.codegen.cpu.cache import find_code, keep_code
from strop.codegen.cpu.machine import object_code
from strop.codegen.kernel import Module
from strop.system.host import usable_cores
from strop.system.processes import Child, can_start_children
from strop.targets import Target

_KERNELS_A_CHILD = 16  # fewer do not pay for starting it
_MOST_CHILDREN = 3  # one process writes kernels no faster than these compile them
_KERNELS_AHEAD = 2  # that a child holds, so that it need not wait for this process to look


def object_codes(modules: Iterable[Module], count: int, target: Target) -> dict[str, bytes]:
    """Return each module's code by its digest, through the cache. `modules` may make its `count` items lazily."""
    codes: dict[str, bytes] = {}
    waiting: deque[Module] = deque()
    children: list[_Compiler] = []

    def finish(module: Module, code: bytes) -> None:
        codes[module.digest] = code
        keep_code(module.digest, target, code)

    def exchange(child: _Compiler, waits: bool = False) -> None:
        try:
            while child.modules and (waits or child.connection.poll()):
                code = child.connection.recv_bytes()
                finish(child.modules.popleft(), code)
            while waiting and len(child.modules) < _KERNELS_AHEAD:
                child.modules.append(waiting.popleft())
                child.connection.send((child.modules[-1].text, target.triple, target.cpu))
        except (EOFError, OSError):
            children.remove(child)
            waiting.extend(child.modules)

    with ExitStack() as cleanup:
        misses = 0
        for number, module in enumerate(modules):
            if module.digest not in codes:
                codes[module.digest] = find_code(module.digest, target)
                if not codes[module.digest]:
                    waiting.append(module)
                    misses += 1
                    if misses == 1:
                        children += _started(count - number, cleanup)
            for child in list(children):
                exchange(child)
        while waiting or any(child.modules for child in children):
            if waiting:
                module = waiting.popleft()
                finish(module, object_code(module.text, target))
            for child in list(children):
                exchange(child, waits=not waiting)
    return codes


class _Compiler(Child):
    def __init__(self) -> None:
        super().__init__(compiler_child.__name__, {})
        self.modules: deque[Module] = deque()  # sent, and not yet answered


def _started(kernels: int, cleanup: ExitStack) -> list[_Compiler]:
    count = min(kernels // _KERNELS_A_CHILD, usable_cores() - 1, _MOST_CHILDREN) if can_start_children() else 0
    children = []
    with suppress(OSError):
        for _ in range(count):
            children.append(cleanup.enter_context(closing(_Compiler())))
    return children
