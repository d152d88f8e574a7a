"""The options that commands share, and how their text is read."""

import re
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from strop.errors import InputError

ModelArgument = Annotated[
    str, Argument(metavar="MODEL", help="An ONNX file, or a built-in model such as zoo:resnet18.")
]
RunnableArgument = Annotated[str, Argument(metavar="MODEL", help="An ONNX file, zoo:NAME or a .strop file.")]
SourceArguments = Annotated[
    list[str],
    Argument(metavar="SOURCE...", help="ONNX files, zoo:NAME, folders of models, task files or AutoTVM logs."),
]
Ops = Annotated[list[str] | None, Option("--ops", metavar="KINDS", help="Only these, such as conv,conv_transpose.")]
Db = Annotated[
    Path | None,
    Option("--db", "--tuning-records", metavar="FILE", help="The tuning database [default: $STROP_DB, else your own]."),
]
ShapeTexts = Annotated[
    list[str] | None,
    Option("--shapes", "--input-shapes", metavar="NAME:1x3x224x224", help="An input's shape. Repeatable."),
]
TargetName = Annotated[
    str | None, Option("--target", help="native (the default), avx512, avx2, sse4, neon or a TVM string.")
]
Threads = Annotated[int | None, Option("--threads", help="[default: the physical cores that may be used]")]
Exact = Annotated[bool, Option("--exact", help="Leave out Winograd, which trades rounding error for speed.")]
Inputs = Annotated[Path | None, Option("--inputs", metavar="FILE", help="Input arrays by name, as an .npz file.")]
Seed = Annotated[int, Option("--seed", min=0, help="For the search and for generated inputs, if any.")]
AsJson = Annotated[bool, Option("--json", help="Print the result as JSON.")]
Verbose = Annotated[bool, Option("-v", "--verbose", help="Say more.")]

_UNITS = {"": 1, "ms": 1e-3, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_SHAPE = re.compile(
    r"\s*(?P<name>.+?)\s*[:=]\s*(?:\[(?P<listed>[\d\s,]*)\]|(?P<joined>\d+(?:\s*[xX,]\s*\d+)*))(?:[\s,;]+|$)(?![:=])"
)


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
    """From `x:1x3x224x224`, or tvmc's `x:[1,3,224,224] y:[1,8]`. A name may itself hold colons."""
    shapes = {}
    for text in texts or ():
        position = 0
        while position < len(text) or not text:
            if not (match := _SHAPE.match(text, position)):
                raise InputError(f"{text!r} is not a shape. Write an input's name and its sizes: x:1x3x224x224.")
            shapes[match["name"]] = tuple(map(int, re.findall(r"\d+", match["listed"] or match["joined"] or "")))
            position = match.end()
    return shapes
