"""`strop tasks`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

import strop
from strop.cli import options as o

if TYPE_CHECKING:
    from strop.graph.catalog import Use

_OTHER_MODELS_SHOWN = 2
_USUAL_VALUES = {"strides": 1, "dilations": 1, "pads": 0}
_NOT_SHOWN = ("function", "name", "definition", "precision")  # attributes that the task's name stands for


def tasks(
    sources: o.SourceArguments,
    output: Annotated[
        Path | None,
        Option(
            "-o",
            "--output",
            metavar="FILE",
            help="Write a task file, which `tune` takes in the place of the models. See docs/reference/formats.md.",
        ),
    ] = None,
    ops: o.Ops = None,
    inputs: o.Inputs = None,
    *,
    options: o.ModelOptions,
    db: o.Db = None,
    seed: o.Seed = 0,
    as_json: o.AsJson = False,
    verbose: o.Verbose = False,
) -> None:
    """List the distinct operators that can be tuned.

    A task is one operator with its shapes and attributes. Layers that are equal share one task, even across models.
    Tasks are the same for every target.

    \b
    Example:
        strop tasks zoo:resnet18 --ops conv -o tasks.json

    With --json, each of `tasks` has `id`, `op`, `attributes`, `inputs`, `uses`, `models` and `variants`. The totals are
    in `summary`.
    """
    from strop.cli.output import exit_if_any_failed, print_json, say
    from strop.frontends.kinds import kind_of
    from strop.system.files import refuse_to_replace

    found = strop.tasks(
        sources,
        inputs=inputs,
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
        refuse_to_replace(output, o.input_files([*kept, inputs], options, db))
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
    """Return each step's function with its numbers, as in `mul(0.125),add`."""
    names = []
    for step in steps:
        numbers = ",".join(f"{arg['value']:g}" for arg in step["args"] if "value" in arg)
        names.append(f"{step['function']}({numbers})" if numbers else step["function"])
    return ",".join(names)


def _attributes(task: strop.TaskInfo) -> list[str]:
    """Return `name=value` for each attribute that is worth showing."""
    from strop.templates.template import knob_text

    shown = []
    for name, value in task._at_usual_sizes().to_json()["attributes"].items():
        if name in _NOT_SHOWN or (name in _USUAL_VALUES and set(value) == {_USUAL_VALUES[name]}):
            continue
        if name == "encoding":  # the task's name has its bits and its shape
            shown.append(f"block={value['block']}")
        elif name not in ("steps", "gate"):
            shown.append(f"{name}={knob_text(value, ',')}")
        elif value:
            shown.append(f"{name}={_steps(value)}")
    return shown


def _users_in_brief(kernels: Sequence[Use]) -> str:
    """Return a line such as `resnet18: conv1 and 3 more, also in resnet34`."""
    first_model, *other_models = dict.fromkeys(use.model for use in kernels)
    line = f"{first_model}: {kernels[0].kernel}"
    if len(kernels) > 1:
        line += f" and {len(kernels) - 1} more"
    if other_models:
        line += f", also in {', '.join(other_models[:_OTHER_MODELS_SHOWN])}"
    if len(other_models) > _OTHER_MODELS_SHOWN:
        line += ", ..."
    return line


def _print_tasks(found: strop.TaskList, verbose: bool) -> None:
    from strop.cli.output import print_table, say

    rows: list[tuple[object, ...]] = []
    for task in found:
        words = [str(task).partition(" /")[0], *_attributes(task)]
        if not task.tunable:
            words.append("(nothing to tune)")
        rows.append((task.id, " ".join(words), task.uses, ""))
        for variant in task.variants:
            if not variant.kernels:
                users = [""]
            elif verbose:
                users = [f"{use.model}: {', '.join(use.nodes or [use.kernel])}" for use in variant.kernels]
            else:
                users = [_users_in_brief(variant.kernels)]
            rows.append(("", f"  {variant.description}", "", users[0]))
            rows += [("", "", "", user) for user in users[1:]]
    used_by = "Used by" if verbose else "Used by (-v lists all nodes)"
    print_table(("Task", "Operator and variants", ">Uses", used_by), rows)
    say()


def _print_summary(found: strop.TaskList) -> None:
    from strop.cli.output import counted, say, say_open_dims
    from strop.graph.describe import OPEN_MARK_NOTE

    summary = found.summary
    if summary.models:
        say(
            f"{counted(summary.models, 'model')}, {counted(summary.nodes, 'node')}: "
            f"{summary.fused_nodes:,} are part of kernels, "
            f"and {summary.folded_nodes:,} were folded away (constants, shapes, identities)."
        )
    kernels = f"{counted(summary.kernels, 'kernel')} in " if summary.kernels else ""
    say(
        f"{kernels}{counted(summary.variants, 'variant')} of {counted(summary.tasks, 'task')}; "
        f"{summary.tunable_tasks:,} can be tuned."
    )
    say_open_dims(summary.open_dims)
    if any(task.usual_sizes for task in found):
        say(OPEN_MARK_NOTE, "dim")
    for reason, count in summary.unusable.items():
        say(f"{counted(count, 'workload')} cannot be used: {reason}.")
