"""`strop compile`."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NamedTuple

from typer import Option

from strop.cli import options as o
from strop.errors import InputError, Listing

if TYPE_CHECKING:
    from strop.compiler.choice import Choice
    from strop.compiler.expected import OpenDim
    from strop.compiler.options import Options
    from strop.export.library import Library
    from strop.ir.dtypes import DType
    from strop.runtime import Program
    from strop.targets import Device, Target


class _Compiled(NamedTuple):
    """The model for one target, and what is said of it."""

    target: "Target"
    device: "Device"
    program: "Program"
    choices: list["Choice"]
    open_dims: tuple["OpenDim", ...]
    model_name: str
    declared: "DType | None"


def compile(
    model: o.RunnableArgument,
    output: Annotated[
        Path,
        Option(
            "-o",
            "--output",
            metavar="FILE",
            help="The file to write. Its name ends in `.strop`, or for a C library in `.so`, `.dylib`, `.dll`, "
            "`.a`, `.lib`, `.o` or `.obj`.",
        ),
    ],
    strict: Annotated[
        bool, Option("--strict", help="Fail if a task that can be tuned has no verified trial for this device.")
    ] = False,
    name: Annotated[
        str | None,
        Option(
            "--name",
            metavar="NAME",
            help="The prefix of a library's C names. By default it comes from the name of the file.",
        ),
    ] = None,
    cc: Annotated[
        str | None, Option("--cc", metavar="COMMAND", help="The C compiler that links a shared library.")
    ] = None,
    pair: Annotated[
        list[str] | None,
        Option(
            "--pair",
            metavar="INPUT=OUTPUT",
            help="Make the library's states keep this output, and feed it to this input on the next run. Repeatable.",
        ),
    ] = None,
    inputs: o.Inputs = None,
    *,
    options: o.ModelOptions,
    device: o.Devices = None,
    records_of: Annotated[
        list[str] | None,
        Option(
            "--records-of",
            metavar="TEXT",
            help="Build for another device without connecting to it. Give any part of its description in `strop db "
            "list`. With several targets, give it once for each.",
        ),
    ] = None,
    db: o.Db = None,
    seed: o.Seed = 0,
    as_json: o.AsJson = False,
    verbose: o.Verbose = False,
) -> None:
    """Compile a model to a `.strop` file or a C library.

    Each kernel gets the best schedule in the tuning database, or a default if it has none. The command says which
    kernels are not tuned, and why. With several targets or devices, the file holds code for each, and a machine runs
    the best that it can.

    A C library comes with its header. It can also be made from a `.strop` file. See docs/reference/c-library.md.

    \b
    Example:
        strop compile zoo:resnet18 -o resnet18.strop

    With --json, the main keys are `tuned`, `tunable` and `kernels`. Each kernel has `name`, `task`, `schedule` and
    `basis`. A tolerance adds `accuracy`. Outputs whose shapes only a run can tell are listed in `late_outputs`. With
    several targets, these keys describe the best one, and `targets` has them for each. A library adds `header` and
    `name`, and a DLL adds `import_library`.
    """
    from strop.api.extensions.plugins import options_of
    from strop.api.fleet import building_for_each, first_target
    from strop.api.runnable import is_compiled
    from strop.cli.output import print_json, say, suggest_tolerance
    from strop.codegen.back_ends import target_of
    from strop.export.library import Library
    from strop.runtime import write_programs
    from strop.runtime.file import LIBRARY_SUFFIXES
    from strop.system.files import refuse_to_replace
    from strop.targets import resolve_target
    from strop.targets.lists import split_targets

    is_library = output.suffix.lower() in LIBRARY_SUFFIXES
    if not is_library and output.suffix.lower() != ".strop":
        raise InputError(
            f"cannot tell what kind of file {output} should be. "
            "Give a name that ends in .strop or, for a C library, in .so, .dylib, .dll, .a, .lib, .o or .obj."
        )
    if not is_library and (name is not None or cc is not None):
        raise InputError("--name and --cc are for C libraries. Leave them out, or write a file such as libmodel.so.")
    if pair and not is_library:
        raise InputError("--pair is for C libraries. In Python, give the pairs to `new_state`.")
    pairs = dict(map(_pair_of, pair)) if pair else None
    refuse_to_replace(output, o.input_files([model], options, db))
    resolved = options_of(**(options | {"target": first_target(options["target"])}), inputs=inputs)
    if records_of and len(split_targets(options["target"])) < 2:
        o.last_of("--records-of", records_of, "To use them all, list their targets, as in --target avx2,avx512.")
        records_of = records_of[-1:]

    def planned_library(targets: list["Target"]) -> Library:
        return Library.plan(output, targets, name, cc, o.input_files([model], options, db))

    def options_of_each_target() -> list["Options"]:
        return building_for_each(resolved, device, records_of, options["target"], options["threads"], db)

    if is_library and is_compiled(model):
        wanted = [resolve_target(target) for target in split_targets(options["target"])]
        if device or records_of:
            wanted = [own.target for own in options_of_each_target()]
        programs = _stored_programs(model, options, resolved, strict, wanted)
        targets = [target_of(program.manifest) for program in programs]
        converted = planned_library(targets)
        converted.write(programs, pairs)
        if as_json:
            print_json(_summary(output, converted, programs, [], with_targets=len(targets) > 1))
        else:
            names = ", ".join(target.full_name for target in targets)
            say(f"Wrote {_files_of(converted)} for {names} on {targets[0].triple}.")
        return

    each = options_of_each_target()
    targets = [own.target for own in each]
    library = planned_library(targets) if is_library else None
    kept = _distinct(list(_compiled_for_each(model, each, db, strict)))
    programs = [one.program for one in kept]
    if library:
        library.write(programs, pairs)
    else:
        write_programs(programs, output)

    if as_json:
        print_json(_summary(output, library, programs, kept, with_targets=len(targets) > 1))
        return
    if verbose:
        for one in kept:
            _list_kernels(one.program, one.choices)
    _say_written(_files_of(library) if library else str(output), targets, kept)
    if not resolved.tolerance and not resolved.exact:
        suggest_tolerance(kept[0].model_name, kept[0].declared)


def _files_of(library: "Library") -> str:
    *others, last = map(str, library.files)
    return f"{', '.join(others)} and {last}"


def _distinct(compiled: list[_Compiled]) -> list[_Compiled]:
    """Leave out each target whose code is that of a lesser one. The best comes first."""
    from strop.compiler.several_targets import distinct_programs

    by_target = {one.target: one for one in compiled}
    distinct = distinct_programs(list(by_target), [one.program for one in compiled])
    return [by_target[target]._replace(program=program) for target, program in distinct.items()]


def _summary(
    output: Path, library: "Library | None", programs: list["Program"], kept: list[_Compiled], with_targets: bool
) -> dict[str, object]:
    """Return what `--json` prints. `kept` is empty if the programs come from a `.strop` file."""
    from strop.runtime.choosing import names_of

    written: dict[str, object] = {"output": str(output)}
    if library:
        written |= {"header": str(library.header), "name": library.name}
    if library and library.imports:
        written["import_library"] = str(library.imports)
    by_target = list(map(_tuning_of, kept)) or list(map(_accuracy_of, programs))
    written |= by_target[0]
    if with_targets:
        names = names_of([program.manifest for program in programs])
        written["targets"] = [{"target": name, **facts} for name, facts in zip(names, by_target)]
    if kept and kept[0].open_dims:
        written["open_dims"] = kept[0].open_dims
    if late_outputs := _late_outputs(programs[0]):
        written["late_outputs"] = late_outputs
    return written


def _say_written(files: str, targets: list["Target"], kept: list[_Compiled]) -> None:
    """`targets` are those that were asked for."""
    from strop.cli.output import say
    from strop.codegen.back_ends import target_of
    from strop.compiler.expected import open_dims_in_words
    from strop.runtime.choosing import names_of
    from strop.targets.lists import name_here

    best = kept[0]
    is_alone = len(targets) == 1
    names = names_of([one.program.manifest for one in kept])
    say(f"Wrote {files} for {best.device if is_alone else ', '.join(names)}.")
    for target in targets:
        if all(target != one.target for one in kept):
            say(f"The code for {name_here(target)} is that of a lesser target, and is held once.")
    if is_alone and best.program.manifest.extensions:
        needed = target_of(best.program.manifest).full_name
        both = f"{name_here(best.target)},{name_here(replace(best.target, extensions=frozenset()))}"
        say(f"It runs only on processors with {needed}. To run on others too, give --target {both}.")
    if best.open_dims:
        say(f"Its sizes may vary from run to run. Expected: {open_dims_in_words(best.open_dims)}.")
    if late_outputs := _late_outputs(best.program):
        say(f"Only a run tells the shapes of these outputs: {Listing(map(repr, late_outputs))}.")
    for one in kept:
        if not is_alone:
            say(f"For {one.device}:")
        _say_tuning(one)


def _late_outputs(program: "Program") -> list[str]:
    return [program.manifest.outputs[number][0] for number in program.manifest.late_outputs]


def _compiled_for_each(model: str, each: list["Options"], db: Path | None, strict: bool) -> Iterator[_Compiled]:
    from strop.compiler.driver import compile_prepared, model_on_record
    from strop.compiler.prepare import prepare
    from strop.frontends.sources import load_model

    source = load_model(model) if len(each) > 1 else model  # alone, it is freed as soon as it has been read
    for options in each:
        prepared = model_on_record(prepare(source, options), options, db)
        program, choices = compile_prepared(prepared, options, db, strict)
        device = options.device_for(*prepared.tasks)
        open_dims = prepared.expected.open_dims
        yield _Compiled(options.target, device, program, choices, open_dims, prepared.name, prepared.declared)


def _pair_of(text: str) -> tuple[str, str | None]:
    name, equals, output = (part.strip() for part in text.partition("="))
    if not (name and equals):
        raise InputError(f"--pair {text!r} names no input and output. Write INPUT=OUTPUT, or INPUT= not to keep it.")
    return name, output or None


def _stored_programs(
    path: str, given: o.ModelOptions, resolved: "Options", strict: bool, targets: list["Target"]
) -> list["Program"]:
    """Read a `.strop` file to make a library of. Its code is final, so only its default thread count can change."""
    import msgspec

    from strop.api.runnable import fits_tolerance
    from strop.runtime import read_programs
    from strop.runtime.choosing import programs_for

    programs = programs_for(read_programs(path), targets, path)
    is_reshaped = given["shapes"] or given["dims"] or given["outputs"] or resolved.has_inputs
    has_other_error = resolved.exact or not fits_tolerance(programs[0].manifest.signature.accuracy, resolved)
    if strict or is_reshaped or has_other_error or not resolved.pipeline.is_usual:
        raise InputError(
            f"{path} is already compiled. "
            "Give no options but --name, --cc, --pair, --target and --threads, or give the ONNX model."
        )
    if not given["threads"]:
        return programs
    return [replace(x, manifest=msgspec.structs.replace(x.manifest, threads=resolved.threads)) for x in programs]


def _counts(choices: list["Choice"]) -> tuple[int, int]:
    """Return the number of kernels that are tuned, and of those that could be."""
    return sum(choice.is_tuned for choice in choices), sum(choice.is_tunable for choice in choices)


def _accuracy_of(program: "Program") -> dict[str, object]:
    accuracy = program.manifest.signature.accuracy
    return {"accuracy": accuracy} if accuracy else {}


def _tuning_of(compiled: _Compiled) -> dict[str, object]:
    tuned, tunable = _counts(compiled.choices)
    kernels = zip(compiled.program.manifest.calls, compiled.choices)
    listed = [{"name": c.name, "task": c.task, "schedule": c.schedule, "basis": choice.basis} for c, choice in kernels]
    return {"tunable": tunable, "tuned": tuned, "kernels": listed, **_accuracy_of(compiled.program)}


def _list_kernels(program: "Program", choices: list["Choice"]) -> None:
    from strop.cli.output import print_table

    rows = ((c.name, c.task, choice.basis, c.schedule) for c, choice in zip(program.manifest.calls, choices))
    print_table(("Kernel", "Task", "Basis", "Schedule"), rows)


def _say_tuning(compiled: _Compiled) -> None:
    from strop.cli.output import counted, say, say_accuracy

    program = compiled.program
    choices = compiled.choices
    say_accuracy(program.manifest.signature.accuracy)
    tuned, tunable = _counts(choices)
    say(f"Tuned: {tuned} of {counted(tunable, 'tunable kernel')} ({len(choices)} kernels in all).")
    by_reason: dict[str, list[str]] = {}
    for call, choice in zip(program.manifest.calls, choices):
        if choice.miss:
            by_reason.setdefault(choice.why_missed, []).append(call.name)
    for reason, names in sorted(by_reason.items(), key=lambda item: -len(item[1])):
        listing = Listing(names, shown=3)
        hint = "" if str(listing) == listing.details else " (-v lists all)"
        say(f"  {len(names)} not tuned, because {reason}: {listing}{hint}")
