"""`strop db`."""

import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import strop
from strop.cli import options as o
from strop.cli.options import with_wildcards_expanded

app = typer.Typer(no_args_is_help=True, rich_markup_mode=None, help="Look at and manage tuning records.")

Output = Annotated[Path | None, Option("-o", "--output", metavar="FILE", help="Write here, not to stdout.")]
Files = Annotated[
    list[Path],
    Argument(metavar="FILE...", callback=with_wildcards_expanded, help="Exported records, or other databases."),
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
    """Show each task that has trials, and its best."""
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
    """Print every trial as a line of JSON. It works while a tuner is running."""
    if output:
        _report(as_json, "Wrote", strop.Database(db).export(output), output)
    else:
        sys.stdout.buffer.writelines(map(str.encode, strop.Database(db).lines()))


@app.command()
def best(output: Output = None, db: o.Db = None, as_json: o.AsJson = False, verbose: o.Verbose = False) -> None:
    """Write only the records that compiling uses, to a small file that --db accepts.

    A name that ends in .json or .jsonl gets lines of JSON, and any other a database.
    """
    if output:
        _report(as_json, "Wrote", strop.Database(db).best(output), output)
    else:
        sys.stdout.buffer.writelines(map(str.encode, strop.Database(db).lines(best=True)))


@app.command("import")
def import_files(files: Files, db: o.Db = None, as_json: o.AsJson = False, verbose: o.Verbose = False) -> None:
    """Add exported trials and their plans. If any file has a fault, nothing is added."""
    merge(files, None, db, as_json, verbose)


@app.command()
def merge(
    files: Files,
    output: Annotated[Path | None, Option("-o", "--output", metavar="FILE", help="Merge into this, not --db.")] = None,
    db: o.Db = None,
    as_json: o.AsJson = False,
    verbose: o.Verbose = False,
) -> None:
    """Add the trials and plans of other databases. Merging twice adds nothing."""
    database = strop.Database(output or db)
    _report(as_json, "Added", database.merge(*files), database.path)


@app.command()
def prune(
    keep: Annotated[int, Option("--keep", help="Trials to keep of each template, variant and device.")] = 5,
    db: o.Db = None,
    as_json: o.AsJson = False,
    verbose: o.Verbose = False,
) -> None:
    """Drop slow trials to save space. Compiling gives the same code afterwards."""
    _report(as_json, "Dropped", strop.Database(db).prune(keep))
