"""Pieces of the Markdown that these scripts print."""

import platform
from collections.abc import Iterator

import psutil

from strop.targets import host_device, resolve_target


def heading(first: str, *numeric: str) -> Iterator[str]:
    yield row(first, *numeric)
    yield "|---|" + "--:|" * len(numeric)


def row(*cells: str) -> str:
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


def hardware() -> str:
    device = host_device(resolve_target(), 1)
    cores = f"{psutil.cpu_count(logical=False)} cores, {psutil.cpu_count()} hardware threads"
    return f"{device.processor}, {device.target}, {cores}, {platform.system()}"
