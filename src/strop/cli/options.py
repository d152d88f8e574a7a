"""The options that commands share, and how their text is read."""

import inspect
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypedDict

from typer import Argument, Context, Option

from strop.errors import InputError
from strop.system.shell import expand_wildcards

if TYPE_CHECKING:
    from strop.api.extensions.plugins import Parts
    from strop.graph.pipeline import Pipeline


@dataclass
class Reporting:
    """What `main` must know of a command's options to print its errors."""

    verbose: bool = False


def _note_verbose(context: Context, verbose: bool) -> bool:
    context.ensure_object(Reporting).verbose = verbose
    return verbose


def with_wildcards_expanded(paths: list[Any]) -> list[str]:
    return [match for path in paths for match in expand_wildcards(str(path))]


ModelArgument = Annotated[
    str,
    Argument(
        metavar="MODEL",
        help="An ONNX or `.pt2` file, `hf://ORG/REPO/FILE`, or a built-in model such as `zoo:resnet18`.",
    ),
]
RunnableArgument = Annotated[
    str,
    Argument(
        metavar="MODEL", help="An ONNX or `.pt2` file, `hf://ORG/REPO/FILE`, `zoo:NAME`, or a compiled `.strop` file."
    ),
]
SourceArguments = Annotated[
    list[str],
    Argument(
        metavar="SOURCE",
        callback=with_wildcards_expanded,
        help="Models, task files, AutoTVM logs or folders. A folder stands for every `.onnx` file below it.",
    ),
]
Ops = Annotated[
    list[str] | None,
    Option("--ops", metavar="KINDS", help="Take only the tasks of these operators, such as `conv,conv_transpose`."),
]
Db = Annotated[
    Path | None,
    Option(
        "--db",
        "--tuning-records",
        metavar="FILE",
        help="The tuning database. By default it is the file that `STROP_DB` names, or else `tuning.db` in "
        "your data folder. `strop db list` prints its path.",
    ),
]
Inputs = Annotated[
    Path | None,
    Option(
        "--inputs",
        metavar="PATH",
        help="An `.npz` file with an array for each input. Its shapes fix the model's open dimensions. Or a "
        "folder of such files, one for each sample request. The dimensions then stay open, and Strop "
        "expects sizes like those of the samples. Without this option, inputs are random noise.",
    ),
]
Devices = Annotated[
    list[str] | None,
    Option(
        "--device",
        metavar="ADDRESS",
        help="Use another machine: `ssh://USER@HOST[:PORT]` or `exec:COMMAND`. `tune` shares its work among "
        "several identical ones if you repeat it. See docs/reference/devices.md.",
    ),
]
RecordsOf = Annotated[
    str | None,
    Option(
        "--records-of",
        metavar="TEXT",
        help="Use the records of another device without connecting to it. Give any part of its description in "
        "`strop db list`.",
    ),
]
Space = Annotated[
    str,
    Option(
        "--space",
        metavar="NAME",
        help="Which schedules to search: `default` or `wide`. The wide space has more values for each knob, "
        "and automatic schedules beside the templates.",
    ),
]
Seed = Annotated[
    int, Option("--seed", min=0, metavar="N", help="The seed of the search, of random inputs and of random operators.")
]
AsJson = Annotated[
    bool,
    Option(
        "--json",
        help="Print the result as JSON. If sizes are open, `open_dims` gives the `name`, `low`, `high` and "
        "`source` of each. The source is `given`, `samples`, `picked` or `compiled`.",
    ),
]
Verbose = Annotated[
    bool,
    Option(
        "-v",
        "--verbose",
        help="Print more detail. Without it, an error that would not fit on a screen is shortened.",
        callback=_note_verbose,
    ),
]

_UNITS = {"": 1, "ms": 1e-3, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_LISTED = r"\[(?P<listed>[\d\s,]*)\]"  # [1,3,224,224]
_JOINED = r"(?P<joined>\d+(?:\s*[xX,]\s*\d+)*)"  # 1x3x224x224
_BARE_SHAPE = re.compile(rf"\s*(?P<name>)(?:{_LISTED}|{_JOINED})\s*$")
_SHAPE = re.compile(rf"\s*(?P<name>[^\[\s].*?)\s*(?:[:=]\s*|(?=\[))(?:{_LISTED}|{_JOINED})(?:[\s,;]+|$)(?![:=])")
# A size such as -1, ? or 1..8
_OPEN_SIZE = re.compile(r"(?:^|[\[,:=]|[\d?][xX])\s*(?:-\d+|\?|\d*\.\.\.?\d*)\s*(?:[\],xX\s]|$)")

_DIM_SIZES = r"(?P<low>[0-9]{1,19})(?:\s*(?::|\.\.)\s*(?P<high>[0-9]{1,19}))?"  # 4, 8:512, or OpenVINO's 8..512
_DIM = re.compile(rf"\s*(?P<name>\S.*?)\s*=\s*{_DIM_SIZES}\s*|\s*(?P<bound>[^=]+?)\s*:\s*(?P<size>[0-9]{{1,19}})\s*")


class ModelOptions(TypedDict):
    """How a model is read and compiled, under the names that the Python functions take."""

    shapes: Mapping[str, Sequence[int]]
    dims: dict[str, int | tuple[int, int]]
    outputs: list[str]
    pipeline: "Pipeline"
    plugins: "Parts"
    target: str | None
    threads: int | None
    exact: bool
    tolerance: str | None


def _model_options(
    shapes: Annotated[
        list[str] | None,
        Option(
            "--shapes",
            "--input-shapes",
            metavar="NAME:1x3x224x224",
            help="Fix the shape of an input that has open dimensions. Repeatable. `x:[1,3,224,224]` and "
            "`x[1,3,224,224]` work too. If only one input is open, you may leave out its name. For a range of "
            "sizes, use --dim.",
        ),
    ] = None,
    dims: Annotated[
        list[str] | None,
        Option(
            "--dim",
            metavar="NAME=N[:M]",
            help="`batch=1` fixes a dimension by its name, and `x.2=48` fixes axis 2 of the input `x`. `seq=8:512` "
            "or `seq=8..512` leaves the dimension open, and says which sizes to expect. Repeatable. Among "
            "several models, each takes the dimensions that it has. A dimension that nothing fixes stays "
            "open, and times are then means over the expected requests. See docs/explanation/sizes.md.",
        ),
    ] = None,
    outputs: Annotated[
        list[str] | None,
        Option(
            "--outputs",
            metavar="NAME",
            help="Compute this tensor instead of the model's own outputs, and drop the nodes that it does not "
            "need. Repeatable.",
        ),
    ] = None,
    opt_level: Annotated[
        int,
        Option(
            "--opt-level",
            metavar="0..3",
            help="Level 0 folds only what the shapes need. Level 1 also folds constants and batch norm. Level 2 "
            "adds fusion and the channels-last layout. Level 3 adds the choices that are searched over the "
            "whole graph.",
        ),
    ] = 3,
    passes: Annotated[
        list[str] | None,
        Option(
            "--pass", metavar="NAME", help="Run this graph pass at any level. Repeatable. See docs/extending/passes.md."
        ),
    ] = None,
    disabled: Annotated[
        list[str] | None, Option("--disable-pass", metavar="NAME", help="Leave this graph pass out. Repeatable.")
    ] = None,
    layouts: Annotated[
        list[str] | None,
        Option(
            "--layout",
            metavar="[NAME=]LAYOUT",
            help="Force `channels_last`, `planar` or `blocked` on all convolutions and pools. With a NAME, force "
            "it only on that node, kernel or glob. Repeatable. See docs/explanation/layouts.md.",
        ),
    ] = None,
    precisions: Annotated[
        list[str] | None,
        Option(
            "--precision",
            metavar="[NAME=]PRECISION",
            help="Force a precision, such as `int16` or `float32`. With a NAME, force it only on that node, kernel "
            "or glob. Strop does not check the error that this causes. Repeatable.",
        ),
    ] = None,
    dump: Annotated[
        Path | None,
        Option(
            "--dump", metavar="DIR", help="Write the graph after each pass, and the kernels, into this folder as text."
        ),
    ] = None,
    plugins: Annotated[
        list[Path] | None,
        Option(
            "--plugin",
            metavar="FILE",
            help="Load operators, templates, passes and strategies from this Python file. Repeatable. See "
            "docs/extending/README.md.",
        ),
    ] = None,
    target: Annotated[
        list[str] | None,
        Option(
            "--target",
            metavar="NAME",
            help="What to generate code for. The default, `native`, is the best that this processor runs. Give an "
            "instruction set (`avx512`, `avx512-vnni`, `avx2`, `sse4`, `sse2`, `neon`), a processor, a triple "
            "or a TVM string. For a GPU, give `opencl`, `vulkan` or `metal`, and add `:N` or `:NAME` to "
            "choose one. `compile` and `explain` take any target, and `compile` takes several: `avx2,avx512`. "
            "Other commands need one that the machine runs. See docs/reference/targets.md.",
        ),
    ] = None,
    threads: Annotated[
        int | None,
        Option(
            "--threads",
            metavar="N",
            help="The number of threads. By default it is the number of physical cores that the process may use. "
            "Each thread count has its own tuning records.",
        ),
    ] = None,
    exact: Annotated[
        bool,
        Option(
            "--exact",
            help="Turn off the templates winograd, small_winograd, strassen and paired, and keep the inputs of "
            "products with few-bit weights in float32. The model is then slower, but closer to plain float32.",
        ),
    ] = False,
    tolerance: Annotated[
        str | None,
        Option(
            "--tolerance",
            metavar="ERROR",
            help="Allow this much error in return for speed. `2e-3` or `0.2%` is a share of an output's largest "
            "magnitude. `cosine=1e-4` and `top_class=0.01` use other metrics. It cannot be given with "
            "--exact. See docs/explanation/precision.md.",
        ),
    ] = None,
) -> ModelOptions:
    from strop.api.extensions.plugins import Parts, installed_plugins
    from strop.graph.pipeline import Pipeline

    return ModelOptions(
        shapes=parse_shapes(shapes),
        dims=parse_dims(dims),
        outputs=outputs or [],
        pipeline=Pipeline(opt_level, _split(passes), _split(disabled), dump, _by_site(layouts), _by_site(precisions)),
        plugins=Parts.of([*installed_plugins(), *(plugins or ())]),
        target=last_of("--target", target, "To compile for several, separate them by commas, as in avx2,avx512."),
        threads=threads,
        exact=exact,
        tolerance=tolerance,
    )


def last_of(flag: str, values: Sequence[str] | None, advice: str) -> str | None:
    """Return the value that counts. Scripts repeat a flag to override it, but a user may have meant a list."""
    if not values:
        return None
    if len(set(values)) > 1:
        warnings.warn(f"only the last {flag} counts, which is {values[-1]!r}. {advice}", stacklevel=2)
    return values[-1]


def _by_site(texts: Sequence[str] | None) -> list[tuple[str, str]]:
    """Read each `NAME=CHOICE`. A choice with no name is for all sites."""
    parts = (text.rpartition("=") for text in texts or ())
    return [(name or "*", choice) for name, _, choice in parts]


def input_files(sources: Iterable[object], options: ModelOptions, db: Path | None) -> Iterator[Path]:
    """Yield every file that a command reads, which its output must not replace."""
    from strop.frontends.kinds import files_of
    from strop.records import database_path

    yield database_path(db)
    yield from options["plugins"].files
    yield from files_of(sources)


def _split(texts: list[str] | None) -> list[str]:
    return [name.strip() for text in texts or () for name in text.split(",")]


def with_model_options(command: Callable[..., None]) -> Callable[..., None]:
    """Show Typer the flags of `_model_options` in the place of a command's parameter `options`."""
    flags = inspect.signature(_model_options).parameters
    parameters: list[inspect.Parameter] = []
    for name, parameter in inspect.signature(command, eval_str=True).parameters.items():
        parameters += flags.values() if name == "options" else [parameter]
    parameters = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in parameters]

    @wraps(command)
    def parsed(**given: Any) -> None:
        options = _model_options(**{name: given.pop(name) for name in flags})
        command(**given, options=options)

    parsed.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    parsed.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return parsed


def parse_duration(text: str) -> float:
    """Return the seconds in `90`, `90s`, `1.5m` or `1h30m`."""
    part = r"(\d+\.?\d*|\.\d+)\s*([a-z]*)\s*"
    spelt = text.strip().lower()
    parts = re.findall(part, spelt)
    is_all_parts = not re.sub(part, "", spelt)
    has_units = all(unit in _UNITS and (unit or len(parts) == 1) for _, unit in parts)  # only a lone number needs none
    seconds = sum(float(amount) * _UNITS[unit] for amount, unit in parts) if is_all_parts and has_units else 0
    if seconds <= 0:
        raise InputError(f"{text!r} is not a length of time. Write it like 90, 90s, 5m or 1h30m.")
    return seconds


def parse_share(text: str) -> float:
    """Read `2%` or `0.02`."""
    try:
        share = float(text.strip().removesuffix("%")) / (100 if "%" in text else 1)
    except ValueError:
        share = -1
    if not 0 <= share <= 1 or (share == 1 and "%" not in text):
        raise InputError(f"{text!r} is not a share. Write it like 2% or 0.02.")
    return share


def parse_shapes(texts: list[str] | None) -> dict[str, tuple[int, ...]]:
    """Read `x:1x3x224x224`, tvmc's `x:[1,3,224,224] y:[1,8]` or OpenVINO's `x[1,3,224,224],y[1,8]`.

    A name may itself hold colons. A shape that has none is listed under the empty name.
    """
    shapes = {}
    for text in texts or ():
        if _OPEN_SIZE.search(text):
            raise InputError(
                f"{text!r} is not a shape to compile for: it has a range or an open size. Give each size as a number. "
                "To keep a size open, leave out --shapes; --dim NAME=8:512 gives its range."
            )
        position = 0
        while position < len(text) or not text:
            match = _BARE_SHAPE.match(text) or _SHAPE.match(text, position)
            if not match:
                raise InputError(f"{text!r} is not a shape. Write an input's name and its sizes: x:1x3x224x224.")
            if not match["name"] and "" in shapes:
                raise InputError("only one shape can go without a name. Write each like x:1x3x224x224.")
            shapes[match["name"]] = tuple(map(int, re.findall(r"\d+", match["listed"] or match["joined"] or "")))
            position = match.end()
    return shapes


def parse_dims(texts: list[str] | None) -> dict[str, int | tuple[int, int]]:
    """Read `batch=1`, the range `sequence=8:512`, or several such with commas between them."""
    dims: dict[str, int | tuple[int, int]] = {}
    for text in texts or ():
        for part in re.split(r"(?<=\d)\s*,(?=[^,]*?[^\d\s,.:].*[=:])", text):
            match = _DIM.fullmatch(part)
            if not match:
                raise InputError(
                    f"{text!r} is not a dimension's size. "
                    "Write its name and one whole number, or a range: batch=1 or sequence=8:512."
                )
            size = int(match["low"] or match["size"])
            dims[match["name"] or match["bound"]] = (size, int(match["high"])) if match["high"] else size
    return dims
