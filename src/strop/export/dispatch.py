"""The functions that a C library exports. Each passes its call on to the best target that the processor runs.

Every target has a whole set of entry points of its own, so nothing else needs to agree between two programs. The
choice holds for the process, and therefore handles, states and the texts of statuses always belong together.
"""

from collections.abc import Sequence
from functools import partial

from strop.codegen.cpu.functions import render_functions
from strop.codegen.cpu.machine import baseline_object_code
from strop.codegen.cpu.objects import ObjectFile, SectionKind, defining
from strop.codegen.cpu.systems import SystemBuilder, system_builder
from strop.export.calls import entry_symbol
from strop.ir.dtypes import INDEX, POINTER
from strop.ir.expr import Expr, constant, equal
from strop.ir.functions import Routine, build_functions, is_null, symbol, words
from strop.ir.loops import Pointer
from strop.targets import Target

_CHOICE_SYMBOL = "strop_choice"  # 0, or else 1 + the number of the chosen target


def symbol_of_target(number: int, name: str) -> str:
    """Return the name that one target's entry point has beside those of the other targets."""
    return f"target{number}.{name}"


def dispatch_object(entry_points: Sequence[Routine], count: int, target: Target) -> bytes:
    """Return an object that defines the entry points for `count` targets, of which the best comes first.

    It needs `choice_variable`, and each `symbol_of_target`.
    """
    choose = Routine("choose_target", (), INDEX, partial(_choose, count))

    def pass_on(entry_point: Routine, f: SystemBuilder, *arguments: Expr) -> None:
        def return_answer_of(number: int) -> None:
            answer = f.call_external(symbol_of_target(number, entry_point.name), entry_point.result, *arguments)
            f.return_(answer if entry_point.result else None)

        if count > 1:
            chosen = f.call(choose)
            for number in range(count - 1):
                with f.when(equal(chosen, number)):
                    return_answer_of(number)
        return_answer_of(count - 1)

    routines = [Routine(x.name, x.parameters, x.result, partial(pass_on, x)) for x in entry_points]
    functions = build_functions(routines, partial(system_builder, target))
    return baseline_object_code(render_functions(functions, target), target)


def choice_variable() -> ObjectFile:
    return defining(_CHOICE_SYMBOL, SectionKind.VARIABLES, INDEX.bytes, bytes(INDEX.bytes))


def _choose(count: int, f: SystemBuilder) -> None:
    """Return the number of the first target that runs here, or else of the last, which will then say that it cannot.

    The answer is kept, since a virtual machine is slow to tell its features. Threads that race store the same one.
    """
    choice = Pointer(f.let(Pointer(words([symbol(_CHOICE_SYMBOL)]), POINTER).load()), INDEX)
    kept = f.atomic_load(choice, "acquire")
    f.return_if(kept > 0, kept - 1)
    for number in range(count - 1):
        name = f.call_external(symbol_of_target(number, entry_symbol("target")), POINTER)
        with f.when(~is_null(name)):
            f.atomic_store(choice, number + 1, "release")
            f.return_(constant(number))
    f.atomic_store(choice, count, "release")
    f.return_(constant(count - 1))
