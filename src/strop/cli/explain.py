"""`strop explain`."""

from __future__ import annotations

from textwrap import indent
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

import strop
from strop.cli import options as o
from strop.errors import InputError

if TYPE_CHECKING:
    from strop.report.precisions import KernelPrecision


def explain(
    model: Annotated[
        str,
        Argument(
            metavar="MODEL", help="An ONNX file, `hf://ORG/REPO/FILE`, `zoo:NAME`, a task file or an AutoTVM log."
        ),
    ],
    name: Annotated[
        str | None,
        Argument(
            metavar="[NAME]", help="The kernel to show: its name, the name of one of its nodes, or its task's id."
        ),
    ] = None,
    llvm: Annotated[bool, Option("--llvm", help="Print the kernel's LLVM IR.")] = False,
    asm: Annotated[bool, Option("--asm", help="Print the kernel's assembly.")] = False,
    shader: Annotated[bool, Option("--shader", help="Print only a GPU kernel's OpenCL C or WGSL.")] = False,
    inputs: o.Inputs = None,
    *,
    options: o.ModelOptions,
    device: o.Devices = None,
    records_of: o.RecordsOf = None,
    db: o.Db = None,
    seed: o.Seed = 0,
    as_json: o.AsJson = False,
    verbose: o.Verbose = False,
) -> None:
    """Show what tuning changed, or how one kernel works.

    Without a NAME, it describes the whole model. With a NAME, it shows that kernel's algorithm, knobs and loops, and
    the schedules that came closest. Nothing is timed, so it works for any target.

    \b
    Example:
        strop explain zoo:resnet18

    With --json, a kernel has `knobs`, `runners_up`, `sketch` and `loops`. A model has `changed`, `unchanged`,
    `accuracy` and `precisions`. Each of the precisions has `kernel`, `precision`, `gain`, `error_share` and
    `is_measured`.
    """
    from strop.cli.output import print_json

    result = strop.explain(model, name, inputs=inputs, device=device, records_of=records_of, db=db, **options)
    if isinstance(result, strop.ModelExplanation) and (llvm or asm or shader):
        raise InputError("--shader, --llvm and --asm show one kernel. Add its name, as `strop tasks` lists them.")
    if as_json:
        print_json(result)
    elif isinstance(result, strop.ModelExplanation):
        _print_model(result)
    elif llvm or asm or shader:
        _print_code(result, llvm, asm, shader)
    else:
        _print_kernel(result, verbose)


def _print_code(kernel: strop.KernelExplanation, llvm: bool, asm: bool, shader: bool) -> None:
    is_missing = (llvm or asm) if kernel.shader else shader
    if is_missing:
        raise InputError("--llvm and --asm are for a CPU's kernels, and --shader for a GPU's. Give the other.")
    if llvm:
        print(kernel.llvm, end="")
    if asm:
        print(kernel.asm, end="")
    if shader:
        print(kernel.shader, end="")


def _time(seconds: float | None) -> str:
    from strop.report.tables import milliseconds

    return "not timed" if seconds is None else f"{milliseconds(seconds)} ms"


def _print_kernel(kernel: strop.KernelExplanation, verbose: bool) -> None:
    from strop.cli.output import heading, print_table, say, say_open_dims
    from strop.report.tables import thread_range

    say(kernel.name, "bold")
    if kernel.nodes:
        say(f"Nodes:    {', '.join(kernel.nodes)}")
    say(f"Task:     {kernel.task}, {kernel.description}; {kernel.variant}")
    say(f"Device:   {kernel.device}")
    say(f"Schedule: {kernel.schedule} ({_time(kernel.seconds)}); {kernel.basis}")
    if kernel.threads and kernel.device.threads > 1:
        say(f"Threads:  {thread_range(kernel.threads)} of {kernel.device.threads}")
    if kernel.precision:
        gain, share = _gain_and_share(kernel.precision)
        figures = f": {gain} as fast as in float32, with {share} of the error" if kernel.precision.gain else ""
        basis = "" if kernel.precision.is_measured or not figures else ", by estimates"
        say(f"Precision: {kernel.precision.precision}{figures}{basis}")
    if kernel.symbols:
        heading("Sizes that it is told in each run")
        symbols = ((x.name, x.meaning, f"~{x.usual}", ", ".join(map(str, x.expected))) for x in kernel.symbols)
        print_table(("Symbol", "Meaning", ">Usual", "Timed and judged at"), symbols)
        say_open_dims({"the model": kernel.open_dims})
    heading("Algorithm")
    say(kernel.algorithm)
    if kernel.instructions and kernel.precision:
        say(f"It rounds its operands, and multiplies them with {' and '.join(kernel.instructions)}.")
    elif kernel.instructions:
        say(f"It multiplies integers with {' and '.join(kernel.instructions)}. Their sums are exact.")
    print("\n" + indent(kernel.outline, "  "))
    if kernel.knobs:
        heading(f"Knobs ({kernel.trials:,} of {kernel.space:,} schedules have been timed)")
        print_table(("Knob", "Value", "Meaning"), ((k.name, k.value, k.meaning) for k in kernel.knobs))
        heading("From the default")
        changes = ", ".join(kernel.default.differences)
        if changes:
            say(f"{changes}; {_time(kernel.default.seconds)} -> {_time(kernel.seconds)}")
        else:
            say("This is the default.")
    if kernel.runners_up:
        heading("Runners-up, timed alone")
        print_table(("Schedule", ">Time"), ((other.schedule, _time(other.seconds)) for other in kernel.runners_up))
    heading("Loops")
    for line in kernel.sketch.split("\n"):
        say(line)
    if not verbose:
        say("f stands for the operations in its line's comment. -v adds addresses and temporaries.", "dim")
        return
    heading("Loops, with addresses and temporaries")
    print(kernel.loops)
    if kernel.shader:
        heading("Shader")
        print(kernel.shader.rstrip())


def _print_model(model: strop.ModelExplanation) -> None:
    from strop.cli.output import counted, heading, print_table, say, say_open_dims

    nodes = f"{counted(model.nodes, 'node')} in " if model.nodes else ""  # a task file need not name any
    say(f"{model.model} on {model.device}: {nodes}{counted(model.kernels, 'kernel')}.")
    say_open_dims({model.model: model.open_dims})
    heading(f"Tuning changed the schedules of {counted(sum(len(c.kernels) for c in model.changed), 'kernel')}")
    if model.changed:
        rows = (
            (c.kernels[0], len(c.kernels), ", ".join(c.default.differences), _time(c.default.seconds), _time(c.seconds))
            for c in model.changed
        )
        print_table(("Kernel", ">Uses", "Change", ">Default", ">Now"), rows)
    say("Algorithms: " + ", ".join(f"{name} {old} -> {new}" for name, (old, new) in model.templates.items()) + ".")
    say(
        f"Weights are packed for each schedule: {model.weight_bytes / 1e6:,.1f} MB in the model, "
        f"{model.default_packed_bytes / 1e6:,.1f} MB by default, {model.packed_bytes / 1e6:,.1f} MB now."
    )
    layouts = ", ".join(f"{count} {name}" for name, count in model.layouts.items())
    say(f"Layouts of the kernels' outputs: {layouts}. The search changed {len(model.relaid)}.")
    say(f"Copies between layouts and into concatenations: {', '.join(model.copies) or 'none'}.")
    if model.accuracy:
        _print_precisions(model)
    heading("It did not change")
    for reason, count in model.unchanged.items():
        say(f"- {counted(count, 'kernel')}: {reason}")
    say("- which nodes are fused" + ("" if model.precisions else ", and the model's weights and types"))


def _gain_and_share(row: KernelPrecision) -> tuple[str, str]:
    return "-" if row.gain is None else f"{row.gain:.2f}x", "-" if row.error_share is None else f"{row.error_share:.1%}"


def _print_precisions(model: strop.ModelExplanation) -> None:
    from strop.cli.output import heading, print_table, say, say_accuracy

    heading("Precisions")
    say_accuracy(model.accuracy)
    if not model.precisions:
        return
    rows = ((row.kernel, row.precision, *_gain_and_share(row)) for row in model.precisions)
    print_table(("Kernel", "Precision", ">Gain", ">Share of error"), rows)
    basis = "Tuning measured both" if model.precisions[0].is_measured else "Both are estimates"
    say(f"Gain is over float32. The share is of the squared error of the outputs. {basis}.", "dim")
