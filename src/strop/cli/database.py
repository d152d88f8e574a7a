"""`strop db`."""

import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import strop
from strop.cli import options as o
from strop.cli.options import with_wildcards_expanded

app = typer.Typer(no_args_is_help=True, rich_markup_mode=None, help="List, export, merge and shrink tuning records.")

Output = Annotated[Path | None, Option("-o", "--output", metavar="FILE", help="Write to this file instead of stdout.")]
Files = Annotated[
    list[Path], Argument(metavar="FILE", callback=with_wildcards_expanded, help="Exported records, or other databases.")
]


def _report(as_json: bool, verb: str, trials: int, destination: Path | None = None) -> None:
    """Print a line such as `Added 3 trials to tuning.db.`"""
    from strop.cli.output import counted, print_json, say

    if as_json:
        print_json({"trials": trials})
    elif destination:
        say(f"{verb} {counted(trials, 'trial')} to {destination}.")
    else:
        say(f"{verb} {counted(trials, 'trial')}.")


@app.command("list")
def list_tasks(db: o.Db = None, as_json: o.AsJson = False, verbose: o.Verbose = False) -> None:
    """List each tuned task, with its trials and its best time.

    The last line gives the path of the database. With --json, the keys are `path` and `tasks`.
    """
    from strop.cli.output import counted, print_json, print_table, say
    from strop.report.tables import milliseconds

    database = strop.Database(db)
    tasks = database.tasks()
    if as_json:
        print_json({"path": str(database.path), "tasks": tasks})
        return
    for device in dict.fromkeys(task.device for task in tasks):
        say(str(device), "bold")
        rows = (
            (t.task, t.description, t.trials, t.failed, milliseconds(t.seconds) if t.seconds else "", t.schedule or "")
            for t in tasks
            if t.device == device
        )
        print_table(("Task", "Operator", ">Trials", ">Failed", ">Best ms", "Schedule"), rows)
        say()
    if any("~" in task.description for task in tasks):
        say("~ marks a size that is open. The best time is that at the sizes shown.", "dim")
    totals = [
        counted(len({task.task for task in tasks}), "task"),
        counted(sum(task.trials for task in tasks), "trial"),
        counted(len(database.plans()), "plan"),
    ]
    say(f"{database.path}: {', '.join(totals)}.")


@app.command()
def export(output: Output = None, db: o.Db = None, as_json: o.AsJson = False, verbose: o.Verbose = False) -> None:
    """Print every trial as a line of JSON.

    It works while a tuner is running. See docs/reference/formats.md for the fields.
    """
    if output:
        _report(as_json, "Wrote", strop.Database(db).export(output), output)
    else:
        sys.stdout.buffer.writelines(map(str.encode, strop.Database(db).lines()))


@app.command()
def best(output: Output = None, db: o.Db = None, as_json: o.AsJson = False, verbose: o.Verbose = False) -> None:
    """Write only the records that compiling uses.

    The result is a small file that --db accepts. It holds lines of JSON if its name ends in `.json` or `.jsonl`, and is
    a database otherwise.

    \b
    Example:
        strop db best -o best.jsonl
    """
    if output:
        _report(as_json, "Wrote", strop.Database(db).best(output), output)
    else:
        sys.stdout.buffer.writelines(map(str.encode, strop.Database(db).lines(best=True)))


@app.command("import")
def import_files(files: Files, db: o.Db = None, as_json: o.AsJson = False, verbose: o.Verbose = False) -> None:
    """Add exported records to the database.

    Plans are added too. A plan is the set of schedules with which a whole model was checked. If any file has a fault,
    nothing is added.

    \b
    Example:
        strop db import best.jsonl --db other.db
    """
    merge(files, None, db, as_json, verbose)


@app.command()
def merge(
    files: Files,
    output: Annotated[
        Path | None,
        Option("-o", "--output", metavar="FILE", help="Merge into this database instead of the one that --db names."),
    ] = None,
    db: o.Db = None,
    as_json: o.AsJson = False,
    verbose: o.Verbose = False,
) -> None:
    """Add the trials and plans of other databases.

    Merging the same file again adds nothing. If any file has a fault, nothing is added.
    """
    database = strop.Database(output or db)
    _report(as_json, "Added", database.merge(*files), database.path)


@app.command()
def prune(
    keep: Annotated[
        int,
        Option(
            "--keep", metavar="N", help="How many of the fastest trials to keep for each kernel, template and device."
        ),
    ] = 5,
    db: o.Db = None,
    as_json: o.AsJson = False,
    verbose: o.Verbose = False,
) -> None:
    """Drop slow trials to save space.

    Compiling gives the same code afterwards. Later tuning may try the dropped schedules again.
    """
    _report(as_json, "Dropped", strop.Database(db).prune(keep))
