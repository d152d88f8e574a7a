"""From `--device` and `--cluster` to a lab."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec

from strop.compiler.options import Options
from strop.errors import InputError, StropError
from strop.extras import how_to_install
from strop.measure.labs.cluster.address import Cluster
from strop.measure.labs.devices import connect
from strop.measure.labs.lab import Lab
from strop.measure.labs.local import LocalLab
from strop.measure.labs.remote import RemoteLab, builders_for


@contextmanager
def open_lab(
    options: Options, devices: Sequence[str], cluster: Cluster | None, target: str | None, threads: int | None
) -> Iterator[tuple[Lab, Options]]:
    """The lab, and the options for its device. `target` and `threads` are as the user gave them."""
    if cluster and devices:
        raise InputError("a cluster's devices are its workers. Give --device or --cluster, not both.")
    if cluster:
        if not find_spec("distributed") or (cluster.local_workers and not find_spec("cryptography")):
            raise StropError(f"a cluster needs Dask. {how_to_install('cluster')}")
        from strop.measure.labs.cluster.connection import client_for
        from strop.measure.labs.cluster.lab import DaskLab

        with client_for(cluster) as client, DaskLab(client, target, threads) as lab:
            yield lab, options.on(lab.target, lab.description)
    elif devices:
        with (
            connect(devices, target, threads) as reached,
            RemoteLab(reached.target, builders_for(len(devices)), reached.workers) as remote,
        ):
            yield remote, options.on(reached.target, reached.device)
    else:
        with LocalLab(options.target) as local:
            yield local, options
