"""`strop tasks`."""

from __future__ import annotations

from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any

from typer import Option

import strop
from strop.cli import options as o

_MODELS_SHOWN = 3
_NOT_SHOWN = ("function", "name", "definition")  # attributes that the task's name stands for


def tasks(
    sources: o.SourceArguments,
    output: Annotated[Path | None, Option("-o", "--output", metavar="FILE", help="Write a task file.")] = None,
    ops: o.Ops = None,
    *,
    options: o.ModelOptions,
    db: o.Db = None,
    seed: o.Seed = 0,
    as_json: o.AsJson = False,
    verbose: o.Verbose = False,
) -> None:
    """List the distinct tasks of any number of sources. They are the same for every target."""
    from strop.cli.output import exit_if_any_failed, print_json, say
    from strop.frontends.kinds import kind_of
    from strop.system.files import refuse_to_replace

    found = strop.tasks(
        sources,
        shapes=options["shapes"],
        dims=options["dims"],
        outputs=options["outputs"],
        pipeline=options["pipeline"],
        plugins=options["plugins"],
        ops=ops or (),
    )
    if output:
        # A task file may be rewritten with more in it, once it has been read whole.
        unread = [failure.source for failure in found.summary.failures]
        kept = [s for s in sources if s in unread or ops or kind_of(Path(s)) != "task_file"]
        refuse_to_replace(output, o.input_files(kept, options, db))
        found.save(output)
    if as_json:
        listed = [{f.name: getattr(task, f.name) for f in fields(task) if f.repr} for task in found]
        print_json({"tasks": listed, "summary": found.summary})
    else:
        _print_tasks(found, verbose)
        _print_summary(found)
        if output:
            say(f"Wrote {output}.")
    exit_if_any_failed(found.summary.failures)


def _steps(steps: list[dict[str, Any]]) -> str:
    """Each one's function with its numbers: `mul(0.125),add`."""
    names = []
    for step in steps:
        numbers = ",".join(f"{arg['value']:g}" for arg in step["args"] if "value" in arg)
        names.append(f"{step['function']}({numbers})" if numbers else step["function"])
    return ",".join(names)


def _print_tasks(found: strop.TaskList, verbose: bool) -> None:
    from strop.cli.output import print_table, say
    from strop.templates.template import spelt

    rows: list[tuple[object, ...]] = []
    for task in found:
        usual = {"strides": 1, "dilations": 1, "pads": 0}
        attributes = [
            f"{name}={_steps(value) if name == 'steps' else spelt(value, ',')}"
            for name, value in task.attributes.items()
            if name not in _NOT_SHOWN
            and (name != "steps" or value)
            and (name not in usual or set(value) != {usual[name]})
        ]
        operator = " ".join([str(task).partition(" /")[0], *attributes, *["(nothing to tune)"] * (not task.tunable)])
        rows.append((task.id, operator, task.uses, ""))
        for variant in task.variants:
            uses = [f"{use.model}: {', '.join(use.nodes or [use.kernel])}" for use in variant.kernels]
            if not verbose and uses:
                more = f" and {len(uses) - 1} more" * (len(uses) > 1)
                models = list(dict.fromkeys(use.model for use in variant.kernels))
                others = ", ".join(models[1:_MODELS_SHOWN]) + ", ..." * (len(models) > _MODELS_SHOWN)
                uses = [f"{models[0]}: {variant.kernels[0].kernel}{more}" + f", also in {others}" * bool(others)]
            rows.append(("", f"  {variant.description}", "", uses[0] if uses else ""))
            rows += [("", "", "", use) for use in uses[1:]]
    print_table(("Task", "Operator and variants", ">Uses", "Used by" + " (-v lists all nodes)" * (not verbose)), rows)
    say()


def _print_summary(found: strop.TaskList) -> None:
    from strop.cli.output import counted, say

    s = found.summary
    if s.models:
        say(
            f"{counted(s.models, 'model')}, {counted(s.nodes, 'node')}: {s.fused_nodes:,} are part of kernels, "
            f"and {s.folded_nodes:,} were folded away (constants, shapes, identities)."
        )
    kernels = f"{counted(s.kernels, 'kernel')} in " * bool(s.kernels)
    say(f"{kernels}{counted(s.variants, 'variant')} of {counted(s.tasks, 'task')}; {s.tunable_tasks:,} can be tuned.")
    for reason, count in s.unusable.items():
        say(f"{counted(count, 'workload')} cannot be used: {reason}.")
