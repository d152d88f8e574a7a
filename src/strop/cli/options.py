"""The options that commands share, and how their text is read."""

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from pathlib import Path
from typing import Annotated, Any, TypedDict

from typer import Argument, Option

from strop.errors import InputError

ModelArgument = Annotated[
    str, Argument(metavar="MODEL", help="An ONNX file, hf://ORG/REPO/FILE, or a built-in model such as zoo:resnet18.")
]
RunnableArgument = Annotated[
    str, Argument(metavar="MODEL", help="An ONNX file, hf://ORG/REPO/FILE, zoo:NAME or a .strop file.")
]
SourceArguments = Annotated[
    list[str], Argument(metavar="SOURCE...", help="Models, folders of models, task files or AutoTVM logs.")
]
Ops = Annotated[list[str] | None, Option("--ops", metavar="KINDS", help="Only these, such as conv,conv_transpose.")]
Db = Annotated[
    Path | None,
    Option("--db", "--tuning-records", metavar="FILE", help="The tuning database [default: $STROP_DB, else your own]."),
]
Inputs = Annotated[Path | None, Option("--inputs", metavar="FILE", help="Input arrays by name, as an .npz file.")]
Seed = Annotated[int, Option("--seed", min=0, help="For the search and for generated inputs, if any.")]
AsJson = Annotated[bool, Option("--json", help="Print the result as JSON.")]
Verbose = Annotated[bool, Option("-v", "--verbose", help="Say more.")]

_UNITS = {"": 1, "ms": 1e-3, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_LISTED, _JOINED = r"\[(?P<listed>[\d\s,]*)\]", r"(?P<joined>\d+(?:\s*[xX,]\s*\d+)*)"
_BARE_SHAPE = re.compile(rf"\s*(?P<name>)(?:{_LISTED}|{_JOINED})\s*$")
_SHAPE = re.compile(rf"\s*(?P<name>[^\[\s].*?)\s*(?:[:=]\s*|(?=\[))(?:{_LISTED}|{_JOINED})(?:[\s,;]+|$)(?![:=])")
_OPEN_SIZE = re.compile(r"(?:^|[\[,:=]|[\d?][xX])\s*(?:-\d+|\?|\d*\.\.\.?\d*)\s*(?:[\],xX\s]|$)")


class ModelOptions(TypedDict):
    """How a model is read and compiled, under the names that the Python functions take."""

    shapes: Mapping[str, Sequence[int]]
    dims: dict[str, int]
    outputs: list[str]
    opt_level: int
    target: str | None
    threads: int | None
    exact: bool


def _model_options(
    shapes: Annotated[
        list[str] | None,
        Option("--shapes", "--input-shapes", metavar="NAME:1x3x224x224", help="An input's shape. Repeatable."),
    ] = None,
    dims: Annotated[
        list[str] | None, Option("--dim", metavar="NAME=SIZE", help="An open dimension's size. Repeatable.")
    ] = None,
    outputs: Annotated[
        list[str] | None, Option("--outputs", metavar="NAME", help="Cut the model at this tensor. Repeatable.")
    ] = None,
    opt_level: Annotated[
        int, Option("--opt-level", metavar="0..3", help="1 folds constants, 2 fuses, 3 searches the whole graph.")
    ] = 3,
    target: Annotated[
        str | None, Option("--target", help="native (the default), avx512, avx2, sse4, neon or a TVM string.")
    ] = None,
    threads: Annotated[int | None, Option("--threads", help="[default: the physical cores that may be used]")] = None,
    exact: Annotated[bool, Option("--exact", help="Leave out algorithms that trade rounding error for speed.")] = False,
) -> ModelOptions:
    return ModelOptions(
        shapes=parse_shapes(shapes),
        dims=parse_dims(dims),
        outputs=outputs or [],
        opt_level=opt_level,
        target=target,
        threads=threads,
        exact=exact,
    )


def with_model_options(command: Callable[..., None]) -> Callable[..., None]:
    """Show Typer the flags of `_model_options` in the place of a command's parameter `options`."""
    flags, own = inspect.signature(_model_options).parameters, inspect.signature(command, eval_str=True).parameters
    spliced = (flags.values() if name == "options" else [parameter] for name, parameter in own.items())
    parameters = [parameter.replace(kind=parameter.KEYWORD_ONLY) for group in spliced for parameter in group]

    @wraps(command)
    def parsed(**given: Any) -> None:
        options = _model_options(**{name: given.pop(name) for name in flags})
        command(**given, options=options)

    parsed.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    parsed.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return parsed


def parse_duration(text: str) -> float:
    """Seconds, from `90`, `90s`, `1.5m` or `1h30m`."""
    part = r"(\d+\.?\d*|\.\d+)\s*([a-z]*)\s*"
    spelt = text.strip().lower()
    parts = re.findall(part, spelt)
    if re.sub(part, "", spelt) or not all(unit in _UNITS and (unit or len(parts) == 1) for _, unit in parts):
        parts = []
    if (seconds := sum(float(amount) * _UNITS[unit] for amount, unit in parts)) <= 0:
        raise InputError(f"{text!r} is not a length of time. Write it like 90, 90s, 5m or 1h30m.")
    return seconds


def parse_share(text: str) -> float:
    """From `2%` or `0.02`."""
    try:
        share = float(text.strip().removesuffix("%")) / (100 if "%" in text else 1)
    except ValueError:
        share = -1
    if not 0 <= share <= 1 or (share == 1 and "%" not in text):
        raise InputError(f"{text!r} is not a share. Write it like 2% or 0.02.")
    return share


def parse_shapes(texts: list[str] | None) -> dict[str, tuple[int, ...]]:
    """From `x:1x3x224x224`, tvmc's `x:[1,3,224,224] y:[1,8]` or OpenVINO's `x[1,3,224,224],y[1,8]`.

    A name may itself hold colons. A shape that has none is listed under the empty name.
    """
    shapes = {}
    for text in texts or ():
        if _OPEN_SIZE.search(text):
            raise InputError(
                f"{text!r} is not a shape to compile for: it has a range or an open size. Give each size as a number. "
                "In Python, strop.compile can leave sizes open."
            )
        position = 0
        while position < len(text) or not text:
            if not (match := _BARE_SHAPE.match(text) or _SHAPE.match(text, position)):
                raise InputError(f"{text!r} is not a shape. Write an input's name and its sizes: x:1x3x224x224.")
            if not match["name"] and "" in shapes:
                raise InputError("only one shape can go without a name. Write each like x:1x3x224x224.")
            shapes[match["name"]] = tuple(map(int, re.findall(r"\d+", match["listed"] or match["joined"] or "")))
            position = match.end()
    return shapes


def parse_dims(texts: list[str] | None) -> dict[str, int]:
    """From `batch=1`, or `batch=1,sequence=128`."""
    dims = {}
    for text in texts or ():
        for part in re.split(r"(?<=\d),(?=.*[=:])", text):
            if not (match := re.fullmatch(r"\s*(.+?)\s*[=:]\s*(\d+)\s*", part)):
                raise InputError(f"{text!r} is not a dimension's size. Write its name and one whole number: batch=1.")
            dims[match[1]] = int(match[2])
    return dims
