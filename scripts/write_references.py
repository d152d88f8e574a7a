"""Write the pages of docs/reference that come from the code: cli.md, python.md and operators.md."""

import sys
from pathlib import Path

from references import command_line, operators, python_interface

FOLDER = Path(__file__).parents[1] / "docs/reference"


def main() -> None:
    (FOLDER / "cli.md").write_text(command_line.page(), "utf-8", newline="\n")
    (FOLDER / "python.md").write_text(python_interface.page(), "utf-8", newline="\n")
    if not operators.has_pinned_onnx():
        sys.exit("operators.md was not written. It needs the release of onnx that constraints.txt names.")
    (FOLDER / "operators.md").write_text(operators.page(), "utf-8", newline="\n")


if __name__ == "__main__":
    main()
