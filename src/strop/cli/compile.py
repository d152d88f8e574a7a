"""`strop compile`."""

from collections import Counter
from pathlib import Path
from typing import Annotated

from typer import Option

from strop.cli import options as o
from strop.errors import InputError


def compile(
    model: o.ModelArgument,
    output: Annotated[Path, Option("-o", "--output", metavar="FILE", help="The .strop file to write.")],
    strict: Annotated[bool, Option("--strict", help="Fail if a tunable task has no verified trial here.")] = False,
    *,
    options: o.ModelOptions,
    db: o.Db = None,
    seed: o.Seed = 0,
    as_json: o.AsJson = False,
    verbose: o.Verbose = False,
) -> None:
    """Compile a model to native code, with the best schedules on record."""
    from strop.cli.output import counted, print_json, print_table, say
    from strop.compiler.driver import compile_model
    from strop.compiler.plan import MISSES
    from strop.compiler.prepare import Options
    from strop.runtime import write_program

    if output.suffix.lower() != ".strop":
        raise InputError(f"cannot tell what kind of file {output} should be. Give a name that ends in .strop.")
    settled = Options.of(**options)
    program, choices = compile_model(model, settled, db, strict)
    write_program(program, output)

    kernels = list(zip(program.manifest.calls, choices))
    tunable = sum(choice.basis != "not_tunable" for choice in choices)
    misses = Counter(choice.basis for choice in choices if choice.is_miss)
    if as_json:
        listed = [
            {"name": c.name, "task": c.task, "schedule": c.schedule, "basis": choice.basis} for c, choice in kernels
        ]
        print_json({"output": str(output), "tunable": tunable, "tuned": tunable - misses.total(), "kernels": listed})
        return
    if verbose:
        print_table(
            ("Kernel", "Task", "Basis", "Schedule"), ((c.name, c.task, ch.basis, c.schedule) for c, ch in kernels)
        )
    say(f"Wrote {output} for {settled.device}.")
    say(f"Tuned: {tunable - misses.total()} of {counted(tunable, 'tunable kernel')} ({len(choices)} kernels in all).")
    for basis, count in misses.most_common():
        names = [call.name for call, choice in kernels if choice.basis == basis]
        say(f"  {count} missed because {MISSES[basis]}: {', '.join(names[:3])}{', ... (-v lists all)' * (count > 3)}")
