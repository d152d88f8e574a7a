"""`strop.doctor`."""

from strop.api.devices import Devices
from strop.measure.labs.devices import as_specs
from strop.report.doctor import Diagnosis, diagnose
from strop.system.files import PathLike


def doctor(
    *, device: Devices = None, target: str | None = None, threads: int | None = None, db: PathLike | None = None
) -> Diagnosis:
    """Check the installation, and this machine or each `device`. Whatever is wrong is a finding, with its remedy."""
    return diagnose(as_specs(device), target, threads, db)
