"""`strop compile`."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from strop.cli import options as o
from strop.errors import InputError, Listing

if TYPE_CHECKING:
    from strop.compiler.choice import Choice
    from strop.compiler.expected import OpenDim
    from strop.compiler.prepare import Options
    from strop.runtime import Program


def compile(
    model: o.RunnableArgument,
    output: Annotated[
        Path, Option("-o", "--output", metavar="FILE", help="A .strop file, or a C library such as .so, .dll or .a.")
    ],
    strict: Annotated[bool, Option("--strict", help="Fail if a tunable task has no verified trial here.")] = False,
    name: Annotated[
        str | None, Option("--name", metavar="NAME", help="The prefix of a library's C names [default: from FILE].")
    ] = None,
    cc: Annotated[
        str | None, Option("--cc", metavar="COMMAND", help="The C compiler that links a shared library.")
    ] = None,
    pair: Annotated[
        list[str] | None,
        Option("--pair", metavar="INPUT=OUTPUT", help="Have a library's states feed this output to this input."),
    ] = None,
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
    """Compile a model to a .strop file or a C library.

    Each kernel gets its best schedule on record, or else its default.
    """
    from strop.api.compiling import is_compiled
    from strop.api.devices import building_for
    from strop.api.extensions.plugins import options_of
    from strop.cli.output import print_json, say, say_accuracy, suggest_tolerance
    from strop.codegen.back_ends import target_of
    from strop.compiler.driver import compile_prepared, model_on_record
    from strop.compiler.expected import open_dims_in_words
    from strop.compiler.prepare import prepare
    from strop.export.library import Library
    from strop.runtime import write_program
    from strop.runtime.file import LIBRARY_SUFFIXES
    from strop.system.files import refuse_to_replace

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
    resolved = options_of(**options, inputs=inputs)
    if device or records_of is not None or not is_compiled(model):
        resolved = building_for(resolved, device, records_of, options["target"], options["threads"], db)
    stored = _stored_program(model, options, resolved, strict) if is_library and is_compiled(model) else None
    target = target_of(stored.manifest) if stored else resolved.target
    library = Library.plan(output, [target], name, cc, o.input_files([model], options, db)) if is_library else None
    choices: list[Choice] = []
    open_dims: tuple[OpenDim, ...] = ()
    if stored:
        program = stored
    else:
        prepared = model_on_record(prepare(model, resolved), resolved, db)
        program, choices = compile_prepared(prepared, resolved, db, strict)
        open_dims = prepared.expected.open_dims
    if library:
        library.write([program], pairs)
    else:
        write_program(program, output)

    late_outputs = [program.manifest.outputs[number][0] for number in program.manifest.late_outputs]
    if as_json:
        written: dict[str, object] = {"output": str(output)}
        if library:
            written |= {"header": str(library.header), "name": library.name}
        if library and library.imports:
            written["import_library"] = str(library.imports)
        if not stored:
            written |= _tuning_of(program, choices)
        if program.manifest.signature.accuracy:
            written["accuracy"] = program.manifest.signature.accuracy
        if open_dims:
            written["open_dims"] = open_dims
        if late_outputs:
            written["late_outputs"] = late_outputs
        print_json(written)
        return
    files = f"{', '.join(map(str, library.files[:-1]))} and {library.files[-1]}" if library else output
    if stored:
        say(f"Wrote {files} for {target.full_name} on {target.triple}.")
        return
    if verbose:
        _list_kernels(program, choices)
    say(f"Wrote {files} for {resolved.device_for(*prepared.tasks)}.")
    if program.manifest.extensions:
        needed = target_of(program.manifest).full_name
        say(f"Its kernels need {needed}. For processors without that, give --target {target.name}.")
    if open_dims:
        say(f"It takes any sizes. Expected: {open_dims_in_words(open_dims)}.")
    if late_outputs:
        say(f"Only a run tells the shapes of these outputs: {Listing(map(repr, late_outputs))}.")
    say_accuracy(program.manifest.signature.accuracy)
    _say_misses(program, choices)
    if not resolved.tolerance and not resolved.exact:
        suggest_tolerance(prepared.name, prepared.declared)


def _pair_of(text: str) -> tuple[str, str | None]:
    name, equals, output = (part.strip() for part in text.partition("="))
    if not (name and equals):
        raise InputError(f"--pair {text!r} names no input and output. Write INPUT=OUTPUT, or INPUT= not to keep it.")
    return name, output or None


def _stored_program(path: str, given: o.ModelOptions, resolved: "Options", strict: bool) -> "Program":
    """Read a `.strop` file to make a library of. Its code is final, so only its default thread count can change."""
    import msgspec

    from strop.api.compiling import fits_tolerance
    from strop.codegen.back_ends import target_of
    from strop.runtime import read_program

    program = read_program(path)
    built = target_of(program.manifest)
    is_placed = given["target"] or resolved.other_device
    is_elsewhere = is_placed and not (resolved.target.covers(built) and resolved.target.system == built.system)
    is_reshaped = given["shapes"] or given["dims"] or given["outputs"] or resolved.has_inputs
    has_other_error = resolved.exact or not fits_tolerance(program.manifest.signature.accuracy, resolved)
    if strict or is_elsewhere or is_reshaped or has_other_error or not resolved.pipeline.is_usual:
        raise InputError(
            f"{path} is already compiled, for {built.full_name} on {built.system}. "
            "Give no options but --name, --cc, --pair and --threads, or give the ONNX model."
        )
    threads = resolved.threads if given["threads"] else program.manifest.threads
    return replace(program, manifest=msgspec.structs.replace(program.manifest, threads=threads))


def _counts(choices: list["Choice"]) -> tuple[int, int]:
    """Return the number of kernels that are tuned, and of those that could be."""
    return sum(choice.is_tuned for choice in choices), sum(choice.is_tunable for choice in choices)


def _tuning_of(program: "Program", choices: list["Choice"]) -> dict[str, object]:
    tuned, tunable = _counts(choices)
    kernels = zip(program.manifest.calls, choices)
    listed = [{"name": c.name, "task": c.task, "schedule": c.schedule, "basis": choice.basis} for c, choice in kernels]
    return {"tunable": tunable, "tuned": tuned, "kernels": listed}


def _list_kernels(program: "Program", choices: list["Choice"]) -> None:
    from strop.cli.output import print_table

    rows = ((c.name, c.task, choice.basis, c.schedule) for c, choice in zip(program.manifest.calls, choices))
    print_table(("Kernel", "Task", "Basis", "Schedule"), rows)


def _say_misses(program: "Program", choices: list["Choice"]) -> None:
    from strop.cli.output import counted, say

    tuned, tunable = _counts(choices)
    say(f"Tuned: {tuned} of {counted(tunable, 'tunable kernel')} ({len(choices)} kernels in all).")
    by_reason: dict[str, list[str]] = {}
    for call, choice in zip(program.manifest.calls, choices):
        if choice.miss:
            by_reason.setdefault(choice.why_missed, []).append(call.name)
    for reason, names in sorted(by_reason.items(), key=lambda item: -len(item[1])):
        listing = Listing(names, shown=3)
        hint = "" if str(listing) == listing.details else " (-v lists all)"
        say(f"  {len(names)} missed because {reason}: {listing}{hint}")
