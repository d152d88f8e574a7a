"""`strop doctor`."""

from typing import Annotated

from typer import Option

import strop
from strop.cli import options as o
from strop.errors import StropError

_STYLES = {"ok": "", "absent": "dim", "warning": "yellow", "error": "bold red"}


def doctor(
    device: o.Devices = None,
    target: Annotated[str | None, Option("--target", help="A target or GPU [default: this processor's best].")] = None,
    threads: Annotated[int | None, Option("--threads", help="Threads to use [default: the physical cores].")] = None,
    db: o.Db = None,
    as_json: o.AsJson = False,
    verbose: o.Verbose = False,
) -> None:
    """Check the installation, and this machine or each --device."""
    from strop.cli.output import heading, print_json, say

    result = strop.doctor(device=device, target=target, threads=threads, db=db)
    if as_json:
        print_json(result)
    else:
        sections = [("Installation", result.installation)]
        sections += [(checked.name, checked.findings) for checked in result.devices]
        for title, findings in sections:
            heading(title)
            for finding in findings:
                say(f"  {finding.status:<8} {finding.name:<14} {finding.value}", _STYLES[finding.status])
                if finding.remedy:
                    say(f"  {'':<23} {finding.remedy}")
    if not result.ok:
        raise StropError("a check failed. Its remedy is given with it.")
