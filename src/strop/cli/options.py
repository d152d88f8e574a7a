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
    str, Argument(metavar="MODEL", help="An ONNX or .pt2 file, hf://ORG/REPO/FILE, or a built-in such as zoo:resnet18.")
]
RunnableArgument = Annotated[
    str, Argument(metavar="MODEL", help="An ONNX or .pt2 file, hf://ORG/REPO/FILE, zoo:NAME or a .strop file.")
]
SourceArguments = Annotated[
    list[str],
    Argument(
        metavar="SOURCE...",
        callback=with_wildcards_expanded,
        help="Models, zoo:NAME, folders, task files or AutoTVM logs.",
    ),
]
Ops = Annotated[list[str] | None, Option("--ops", metavar="KINDS", help="Only these, such as conv,conv_transpose.")]
Db = Annotated[
    Path | None,
    Option("--db", "--tuning-records", metavar="FILE", help="The tuning database [default: $STROP_DB, else your own]."),
]
Inputs = Annotated[
    Path | None,
    Option("--inputs", metavar="PATH", help="An .npz file of input arrays, or a folder of them as sample requests."),
]
Devices = Annotated[
    list[str] | None, Option("--device", metavar="ADDRESS", help="ssh://USER@HOST[:PORT], or exec:COMMAND. Repeatable.")
]
RecordsOf = Annotated[
    str | None,
    Option("--records-of", metavar="TEXT", help="Build for the device in the records whose description has this text."),
]
Space = Annotated[str, Option("--space", help="default, or wide: more knob values, and automatic schedules.")]
Seed = Annotated[int, Option("--seed", min=0, help="For the search, generated inputs and random operators.")]
AsJson = Annotated[bool, Option("--json", help="Print the result as JSON.")]
Verbose = Annotated[bool, Option("-v", "--verbose", help="Say more, and print errors in full.", callback=_note_verbose)]

_TARGET_HELP = (
    "native (default), avx2, neon, a CPU, triple or TVM string; opencl, vulkan or metal. "
    "compile takes several: avx2,avx512."
)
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
        Option("--shapes", "--input-shapes", metavar="NAME:1x3x224x224", help="An input's shape. Repeatable."),
    ] = None,
    dims: Annotated[
        list[str] | None,
        Option("--dim", metavar="NAME=N[:M]", help="Bind an open dimension, or give its usual range. Repeatable."),
    ] = None,
    outputs: Annotated[
        list[str] | None, Option("--outputs", metavar="NAME", help="Cut the model at this tensor. Repeatable.")
    ] = None,
    opt_level: Annotated[
        int, Option("--opt-level", metavar="0..3", help="1 folds constants, 2 fuses, 3 searches the whole graph.")
    ] = 3,
    passes: Annotated[
        list[str] | None, Option("--pass", metavar="NAME", help="Run this pass whatever the level. Repeatable.")
    ] = None,
    disabled: Annotated[
        list[str] | None, Option("--disable-pass", metavar="NAME", help="Leave this pass out. Repeatable.")
    ] = None,
    layouts: Annotated[
        list[str] | None,
        Option("--layout", metavar="[NAME=]LAYOUT", help="Force channels_last, planar or blocked. Repeatable."),
    ] = None,
    precisions: Annotated[
        list[str] | None,
        Option("--precision", metavar="[NAME=]PRECISION", help="Force int16, int8, float32 or another. Repeatable."),
    ] = None,
    dump: Annotated[Path | None, Option("--dump", metavar="DIR", help="Write the graph after each pass.")] = None,
    plugins: Annotated[
        list[Path] | None,
        Option("--plugin", metavar="FILE", help="Python with operators, templates, passes or strategies. Repeatable."),
    ] = None,
    target: Annotated[list[str] | None, Option("--target", metavar="NAME", help=_TARGET_HELP)] = None,
    threads: Annotated[int | None, Option("--threads", help="Threads to use [default: the physical cores].")] = None,
    exact: Annotated[bool, Option("--exact", help="Leave out algorithms that trade rounding error for speed.")] = False,
    tolerance: Annotated[
        str | None,
        Option("--tolerance", metavar="ERROR", help="Trade this much error for speed, as a share of the output: 2e-3."),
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
