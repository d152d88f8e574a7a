"""`strop doctor`."""

from typing import Annotated

from typer import Option

import strop
from strop.cli import options as o
from strop.errors import StropError

_STYLES = {"ok": "", "absent": "dim", "warning": "yellow", "error": "bold red"}


def doctor(
    device: o.Devices = None,
    target: Annotated[
        str | None,
        Option(
            "--target",
            metavar="NAME",
            help="The instruction set or GPU to check. By default it is the best that the processor runs.",
        ),
    ] = None,
    threads: Annotated[
        int | None,
        Option(
            "--threads",
            metavar="N",
            help="The number of threads to check. By default it is the number of physical cores.",
        ),
    ] = None,
    db: o.Db = None,
    as_json: o.AsJson = False,
    verbose: o.Verbose = False,
) -> None:
    """Check the installation, and this machine or each --device.

    Each problem is printed with its remedy. The exit status is 1 if a check fails. See docs/reference/devices.md.

    With --json, the keys are `ok`, `installation` and `devices`. Each finding has `name`, `value`, `status` and
    `remedy`. Each device has `name`, `kind`, `findings`, `device`, `peaks` and `noise`.
    """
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
