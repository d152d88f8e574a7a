"""Print the lowest version that pyproject.toml allows of each dependency, extras included, as requirements for pip."""

import re
import sys
import tomllib
from pathlib import Path

PYPROJECT = Path(__file__).parents[1] / "pyproject.toml"
# The main job needs no PyTorch, whose build on PyPI brings gigabytes of CUDA libraries on Linux.
LEFT_OUT = ("all", "dev", "docs", "torch")


def lowest(requirement: str) -> str:
    """For "wgpu>=0.33,<0.34", return "wgpu==0.33". An environment marker is kept.

    Extras are dropped, since pip refuses them in constraints. Installing Strop still asks for them.
    """
    match = re.fullmatch(r"([\w.-]+)(?:\[.*\])?>=([\d.]+)[^;]*(;.*)?", requirement)
    if not match:
        sys.exit(f"{requirement!r} declares no lowest version. Write it as NAME>=VERSION in pyproject.toml.")
    name, version, marker = match.groups("")
    return f"{name}=={version}{marker}"


def main() -> None:
    project = tomllib.loads(PYPROJECT.read_text())["project"]
    requirements = list(project["dependencies"])
    for extra, needed in project["optional-dependencies"].items():
        if extra not in LEFT_OUT:
            requirements += needed
    print("\n".join(map(lowest, requirements)))


if __name__ == "__main__":
    main()
