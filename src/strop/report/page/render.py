"""The page as text: one file that holds its data, style and scripts, and may load nothing else."""

import base64
import hashlib
from importlib.resources import files
from typing import Any

import msgspec
from jinja2 import Environment, StrictUndefined

from strop.report.page.data import Page
from strop.text import printable

_SCRIPTS = ("elements.js", "charts.js", "tables.js", "sections.js")


def render(page: Page) -> str:
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    style = _asset("page.css")
    script = "\n".join(map(_asset, _SCRIPTS))
    return environment.from_string(_asset("page.html")).render(
        page=_for_display(msgspec.to_builtins(page)),
        trials=page.trials,
        style=style,
        script=script,
        style_hash=_hash(style),
        script_hash=_hash(script),
    )


def _asset(name: str) -> str:
    return files("strop.report.page").joinpath(name).read_text("utf-8")


def _hash(text: str) -> str:
    return f"sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}"


def _for_display(value: Any) -> Any:
    """Text is made printable, and numbers are kept short."""
    if isinstance(value, str):
        return printable(value)
    if isinstance(value, float):
        return float(f"{value:.4g}")
    if isinstance(value, dict):
        return {_for_display(key): _for_display(item) for key, item in value.items()}
    return list(map(_for_display, value)) if isinstance(value, list | tuple) else value
