"""A real scheduler and real workers, with mutual TLS, on loopback."""

import os
import socket
import ssl
import subprocess
import sys
from contextlib import suppress
from dataclasses import replace

import psutil
import pytest
from networks import QUICK, convolutions, saved
from planted import Planted

import strop
from strop.codegen import space
from strop.codegen.cpu.back_end import CpuBackEnd

distributed = pytest.importorskip("distributed")
pytest.importorskip("cryptography")
pytestmark = pytest.mark.system

CONV = strop.task("conv", (1, 8, 12, 12), (8, 8, 3, 3))


def throwaway_certificate(folder):
    """Signed by itself, so it is its own authority."""
    folder.mkdir()
    made = distributed.Security.temporary()
    (folder / "cert.pem").write_text(made.tls_client_cert)
    (folder / "key.pem").write_text(made.tls_client_key)
    return str(folder / "cert.pem"), str(folder / "key.pem")


class Farm:
    def __init__(self, scheduler, cert, key):
        self.address, self.cert, self.key, self.workers = scheduler.scheduler_address, cert, key, {}
        self.scheduler = scheduler.scheduler
        self.cluster = strop.Cluster(self.address, tls_ca=cert, tls_cert=cert, tls_key=key)
        self.wait_for_workers = scheduler.wait_for_workers

    def start(self, name, resources, setup=None):
        flags = ["--name", name, "--resources", resources, "--nthreads", "2", "--no-nanny", "--host", "127.0.0.1"]
        flags += ["--no-dashboard", "--dashboard-address", "127.0.0.1:0", "--preload", setup or "strop"]
        flags += ["--tls-ca-file", self.cert, "--tls-cert", self.cert, "--tls-key", self.key]
        self.workers[name] = subprocess.Popen(
            [sys.executable, "-m", "dask", "worker", self.address, *flags],
            stderr=subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        )


@pytest.fixture
def farm(tmp_path):
    cert, key = throwaway_certificate(tmp_path / "ours")
    roles = {
        f"tls_{role}_{part}": file for role in ("scheduler", "client") for part, file in (("cert", cert), ("key", key))
    }
    with distributed.LocalCluster(
        n_workers=0,
        host="127.0.0.1",
        security=distributed.Security(require_encryption=True, tls_ca_file=cert, **roles),
        dashboard_address=None,
        scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
    ) as scheduler:
        farm = Farm(scheduler, cert, key)
        yield farm
        for worker in farm.workers.values():
            worker.kill()
            worker.wait()


def test_tuning_completes_though_a_worker_is_killed_and_unfit_ones_are_named(farm, db, tmp_path):
    (tmp_path / "older.py").write_text("import strop\nstrop.__version__ = '0.0.1'\n")
    (tmp_path / "other.py").write_text("from strop.targets import host\nhost._processor = lambda: 'Other'\n")
    farm.start("a", "build=1,device=1")
    farm.start("b", "build=1,device=1")
    farm.start("older", "build=1,device=1", str(tmp_path / "older.py"))
    farm.start("other", "device=1", str(tmp_path / "other.py"))
    farm.wait_for_workers(4, timeout=120)
    killed = []

    def kill_a_busy_worker(progress):
        busy = [worker.name for worker in list(farm.scheduler.workers.values()) if worker.processing]
        if progress.stage == "searching" and progress.trials >= 4 and busy and not killed:
            killed.append(busy[0])
            farm.workers[busy[0]].kill()

    with pytest.warns(UserWarning) as warned:
        result = strop.tune(
            convolutions((16, 3)),
            cluster=farm.cluster,
            trials=40,
            tuner="random",
            progress=kill_a_busy_worker,
            db=db,
            **QUICK,
        )
    codes = [trial.code for trial in strop.Database(db).trials()]
    assert killed and (result.trials, result.failed, len(codes), len(set(codes))) == (40, {}, 40, 40)
    assert result.models[0].checked
    strop.compile(convolutions((16, 3)), db=db, threads=1, strict=True)
    messages = [str(warning.message) for warning in warned]
    assert any("older" in message and "has Strop 0.0.1" in message for message in messages)
    assert any("other" in message and "left out as a device: it is Other" in message for message in messages)
    (survivor,) = {"a", "b"} - set(killed)
    assert not psutil.Process(farm.workers[survivor].pid).children()


def test_a_client_without_the_right_certificate_is_turned_away(farm, db, tmp_path, monkeypatch):
    anonymous = ssl.create_default_context(cafile=farm.cert)
    anonymous.check_hostname, answer = False, b""
    anonymous.verify_flags &= ~ssl.VERIFY_X509_STRICT
    plain = socket.create_connection(("127.0.0.1", farm.scheduler.port), timeout=30)
    with plain, suppress(ssl.SSLError, ConnectionError), anonymous.wrap_socket(plain) as secured:
        answer = secured.recv(1)  # a scheduler greets those that it admits
    assert answer == b""

    monkeypatch.setattr("strop.measure.labs.cluster.connection._CONNECT_SECONDS", 1)
    cert, key = throwaway_certificate(tmp_path / "strangers")
    for cluster in (replace(farm.cluster, tls_cert=cert, tls_key=key), farm.address.replace("tls:", "tcp:")):
        with pytest.raises(strop.StropError, match="cannot connect to the Dask scheduler"):
            strop.tune(CONV, cluster=cluster, trials=1, db=db)


def test_with_no_device_it_says_what_to_start(farm, db, monkeypatch):
    monkeypatch.setattr("strop.measure.labs.cluster.roster._FIRST_WAIT_SECONDS", 0)
    with pytest.raises(strop.StropError, match=f'dask worker {farm.address} --resources "device=1"'):
        strop.tune(CONV, cluster=farm.cluster, trials=1, db=db)


def test_a_crash_costs_one_trial(db, monkeypatch):
    monkeypatch.setattr(CpuBackEnd, "templates", (Planted, *CpuBackEnd.templates))
    monkeypatch.setattr(Planted, "estimate", lambda self, _: 1.0 if self.fault == "writes_input" else 1e30)
    space._default_schedule.cache_clear()
    try:
        result = strop.tune(CONV, cluster="local:1", trials=2, db=db, **QUICK)
    finally:
        space._default_schedule.cache_clear()
    assert (result.trials, result.failed) == (2, {"crashed": 1})


SCRIPT = """
import sys, psutil, strop
print("started")
hosts, me = set(), psutil.Process()
def look(_):
    hosts.update(c.laddr.ip for c in me.net_connections() if c.status == "LISTEN")
result = strop.tune(sys.argv[1], cluster="local:2", trials=6, tuner="random", db=sys.argv[2], progress=look)
print(result.trials, result.models[0].checked, hosts, me.children(recursive=True))
"""


def test_a_local_cluster_from_a_script_with_no_main_guard(db, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    model = saved(convolutions((16, 3)), tmp_path / "model.onnx")
    ran = subprocess.run([sys.executable, tmp_path / "script.py", model, db], capture_output=True, text=True)
    assert (ran.stdout, ran.stderr) == ("started\n6 True {'127.0.0.1'} []\n", "")
