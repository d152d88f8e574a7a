"""`strop db`."""

import sys
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from strop.cli import options as o

app = typer.Typer(no_args_is_help=True, rich_markup_mode=None, help="Look at and manage tuning records.")


@app.command()
def export(
    output: Annotated[
        Path | None, Option("-o", "--output", metavar="FILE", help="Write here, not to stdout.")
    ] = None,
    db: o.Db = None,
    as_json: o.AsJson = False,
    verbose: o.Verbose = False,
) -> None:
    """Print every trial as a line of JSON. It works while a tuner is running."""
    import msgspec

    from strop.files import replacing
    from strop.records import Store, database_path
    from strop.records.exchange import export_lines

    with (
        Store(database_path(db)) as store,
        replacing(output) if output else nullcontext(sys.stdout.buffer) as file,
    ):
        for line in export_lines(store):
            file.write(msgspec.json.encode(line) + b"\n")
