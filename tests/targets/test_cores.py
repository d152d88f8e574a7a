"""Python, the agent's facts and C libraries count the same cores, on mock files of Linux and settings of Macs."""

import ctypes
import os
import platform
import struct
import sys
from contextlib import closing
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int, c_size_t, c_void_p
from errno import EAGAIN
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from mock_system import LIBC, load_object
from portable import posix_only

import strop
from strop.measure.machines import loaded
from strop.measure.machines.agent import facts
from strop.measure.machines.agent.address import parse_address
from strop.measure.machines.agent.facts import ask_facts
from strop.measure.machines.agent.machine import RemoteMachine
from strop.system import host, linux
from strop.system.cores import fastest
from strop.system.windows import topology

GIB = 1 << 30
CPUS = 128  # hardware threads n and n + 64 share a core
TOP = "/sys/fs/cgroup"
OTHER_MOUNTS = "21 1 8:1 / / rw,relatime shared:1 - ext4 /dev/sda1 rw\n"


def version_2(group, files, root="/", point=TOP):
    mounts = f"{OTHER_MOUNTS}30 21 0:26 {root} {point} rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate\n"
    inside = {f"{point}/{name}": text for name, text in files.items()}
    return {"/proc/self/cgroup": f"0::{group}\n", "/proc/self/mountinfo": mounts, **inside}


def version_1(group, files, root="/"):
    """As on systems that also mount version 2, with no controllers."""
    groups = f"5:cpuset:/other\n4:cpu,cpuacct:{group}\n3:memory:{group}\n1:name=systemd:/other\n0::/other\n"
    mounts = f"{OTHER_MOUNTS}30 21 0:26 / {TOP}/unified rw - cgroup2 cgroup2 rw\n"
    for controllers in ("cpuset", "cpu,cpuacct", "memory"):
        mounts += f"31 21 0:27 {root} {TOP}/{controllers} rw master:9 - cgroup cgroup rw,{controllers}\n"
    inside = {f"{TOP}/{name}": text for name, text in files.items()}
    return {"/proc/self/cgroup": groups, "/proc/self/mountinfo": mounts, **inside}


def old_quota(group, quota):
    folder = f"cpu,cpuacct/{group}".rstrip("/")
    return {f"{folder}/cpu.cfs_quota_us": f"{quota}\n", f"{folder}/cpu.cfs_period_us": "100000\n"}


# The files of control groups, and the cores that they leave of 64.
LINUXES = {
    "no groups": ({}, 64),
    "no quota": (version_2("/a", {"a/cpu.max": "max 100000\n"}), 64),
    "own group": (version_2("/system.slice/a:b c.service", {"system.slice/a:b c.service/cpu.max": "20 10\n"}), 2),
    "ancestor": (version_2("/a/b/c", {"a/cpu.max": "30 10", "a/b/cpu.max": "max 10", "a/b/c/cpu.max": "80 10"}), 3),
    "sibling": (version_2("/a/b", {"a/c/cpu.max": "10 10"}), 64),
    "namespace": (version_2("/", {"cpu.max": "150000 100000\n"}), 2),
    "under one processor": (version_2("/", {"cpu.max": "1000 100000\n"}), 1),
    "more than the cores": (version_2("/", {"cpu.max": "9000000 100000\n"}), 64),
    "mounted elsewhere": (version_2("/a", {"a/cpu.max": "50 10"}, point="/mnt/groups"), 5),
    "another's mount": (version_2("/a", {"cpu.max": "50 10"}, root="/b"), 64),
    "version 1, no quota": (version_1("/a", old_quota("a", -1) | old_quota("other", 100000)), 64),
    "version 1, ancestor": (version_1("/a/b", old_quota("a/b", -1) | old_quota("a", 400000)), 4),
    "version 1, container": (version_1("/docker/1", old_quota("", 200000), root="/docker/1"), 2),
    "version 1, within a container": (version_1("/docker/1/a", old_quota("a", 600000), root="/docker/1"), 6),
}
TOPOLOGY = {
    f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list": f"{cpu % 64},{cpu % 64 + 64}\n"
    for cpu in range(CPUS)
}
CASES = [pytest.param(TOPOLOGY | files, range(CPUS), cores, id=name) for name, (files, cores) in LINUXES.items()]
CASES.append(pytest.param(TOPOLOGY, [0, 64, 65, 66, 2], 3, id="affinity"))
CASES.append(pytest.param({}, [0, 64, 65], 3, id="no topology"))


def chip(*kinds):
    """Each kind is its cores, their hardware threads, their capacity and their MHz. Return its files and processors."""
    files, cpus = {}, 0
    for cores, threads, capacity, megahertz in kinds:
        for cpu in range(cpus, cpus + cores * threads):
            first = cpu - (cpu - cpus) % threads
            own = {
                "topology/thread_siblings_list": f"{first}-{first + threads - 1}" if threads > 1 else first,
                "cpu_capacity": capacity,
                "cpufreq/cpuinfo_max_freq": megahertz and 1000 * megahertz,
            }
            files |= {f"/sys/devices/system/cpu/cpu{cpu}/{name}": f"{x}\n" for name, x in own.items() if x is not None}
        cpus += cores * threads
    return files, range(cpus)


BIG_LITTLE = chip((4, 1, 414, 1800), (4, 1, 1024, 2400))
P_AND_E = chip((2, 2, 1024, 5800), (6, 2, 1024, 5500), (16, 1, 1024, 4300))
CHIPS = {
    "big and little": (*BIG_LITTLE, 4),
    "confined to the little cores": (BIG_LITTLE[0], range(3), 3),
    "P and E": (*P_AND_E, 24),
    "P, E and low-power E": (*chip((6, 2, None, 4800), (8, 1, None, 3800), (2, 1, None, 2500)), 14),
    "at the least speed": (*chip((1, 1, 1000, None), (2, 1, 600, None), (4, 1, 599, None)), 3),
    "some speeds not told": (*chip((2, 1, 1024, 3000), (2, 1, None, 0), (1, 1, "<unknown>", None)), 5),
    "192 cores": (*chip((192, 2, None, 3700)), 192),
    "a few of 4096": (chip((2048, 2, None, None))[0], [0, 1, 1030, 1031, 4095], 3),
}
CASES += [pytest.param(*case, id=name) for name, case in CHIPS.items()]


def mac(*levels):
    """Each level is its name, its cores, and its two caches in KiB. `hw.*cachesize` tell of the last level."""
    settings = {"hw.nperflevels": len(levels), "hw.physicalcpu": sum(level[1] for level in levels)}
    for number, (name, cores, l1, l2) in enumerate(levels):
        caches = {"l1dcachesize": l1 << 10, "l2cachesize": l2 << 10}
        own = {"name": name, "physicalcpu": cores, **caches}
        settings |= {f"hw.perflevel{number}.{key}": value for key, value in own.items() if value}
        settings |= {f"hw.{key}": value for key, value in caches.items()}
    return settings


INTEL = {"hw.physicalcpu": 6, "hw.l1dcachesize": 32 << 10, "hw.l2cachesize": 256 << 10, "hw.l3cachesize": 12 << 20}
# The settings, the fast cores, and their caches in KiB.
MACS = {
    "M1 Pro": (mac(("Performance", 8, 128, 12288), ("Efficiency", 2, 64, 4096)), 8, [128, 12288]),
    "M1 Pro, levels not named": (mac((None, 8, 128, 12288), (None, 2, 64, 4096)), 8, [128, 12288]),
    "M5 Pro": (mac(("Super", 5, 128, 16384), ("Performance", 10, 64, 8192)), 15, [64, 8192]),
    "three levels": (
        mac(("Super", 2, 128, 16384), ("Performance", 4, 128, 8192), ("Efficiency", 6, 64, 4096)),
        6,
        [128, 8192],
    ),
    "Intel, no levels": (INTEL, 6, [32, 256, 12288]),
}


def pretend_linux(monkeypatch, files, cpus=()):
    monkeypatch.setattr(host, "SYSTEM", "linux")
    monkeypatch.setattr(host, "_read", lambda path: files.get(path, "").strip())
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(cpus), raising=False)


@pytest.mark.parametrize(("files", "cpus", "cores"), CASES)
@posix_only("such files and settings")
def test_python_on_linux(monkeypatch, files, cpus, cores):
    pretend_linux(monkeypatch, files, cpus)
    assert host.usable_cores() == cores


@pytest.mark.parametrize(("files", "cpus", "cores"), CASES)
def test_the_agents_facts(files, cpus, cores):
    def describe(paths):
        return f"cpus {' '.join(map(str, cpus))}\nauxv16 0\nauxv26 0", {
            path: files.get(path, "").strip() for path in paths
        }

    assert ask_facts(SimpleNamespace(describe=describe), parse_address("exec:env")).cores == cores


@pytest.mark.parametrize(
    ("machine", "threads", "wanted"),
    [
        (P_AND_E, 1, range(16)),
        (P_AND_E, 8, range(16)),
        (P_AND_E, 9, range(32)),
        (P_AND_E, 99, range(32)),
        (BIG_LITTLE, 4, range(4, 8)),
        (BIG_LITTLE, 5, range(8)),
    ],
)
def test_trials_keep_to_the_fastest_cores_that_they_need(machine, threads, wanted):
    files, cpus = machine
    assert fastest(linux.processors(cpus, lambda path: files.get(path, "").strip()), threads) == list(wanted)


def test_windows_ranks_its_cores():
    def records(*cores):
        return b"".join(struct.pack("<IIxB20xHQH6x", 0, 48, rank, 1, mask, group) for rank, mask, group in cores)

    hybrid = records((1, 0b11, 0), (1, 0b1100, 0), (0, 0b10000, 0), (0, 0b100000, 0))
    assert fastest(topology.processors(hybrid), 2) == [0, 1, 2, 3]
    assert fastest(topology.processors(hybrid), 3) == [0, 1, 2, 3, 4, 5]
    assert fastest(topology.processors(hybrid, topology.Threads(0, 0b110100)), 1) == [2]
    assert topology.processors(records((0, 1, 0), (0, 1, 1))) == []


@pytest.fixture
def one_fast_core(monkeypatch):
    """Pretend that the last processor of this machine is twice as fast as the others, and return its number."""
    if sys.platform != "linux" or len(os.sched_getaffinity(0)) < 2:
        pytest.skip("it needs two of Linux's processors")
    best = max(os.sched_getaffinity(0))
    real = linux.processors

    def processors(cpus, _):
        return real(cpus, lambda path: "" if "capacity" not in path else "2" if f"/cpu{best}/" in path else "1")

    monkeypatch.setattr(linux, "processors", processors)
    monkeypatch.setattr(facts, "processors", processors)
    monkeypatch.setattr(host, "_fastest_if_mixed", host._fastest_if_mixed.__wrapped__)
    return best


@pytest.mark.system
def test_a_model_is_timed_on_the_fast_core_and_the_caller_is_then_free_again(one_fast_core, monkeypatch):
    before, seen = os.sched_getaffinity(0), []
    model = strop.compile("zoo:tiny", threads=1)
    feeds = {x.name: np.zeros(x.shape, np.float32) for x in model.get_inputs()}
    monkeypatch.setattr(loaded, "time_kernels", lambda *_: seen.append(os.sched_getaffinity(0)))
    for threads in (1, 2):
        loaded.LocalMachine().load_model(model._program, threads, feeds).time_kernels(warm_up=0.001)
    assert seen == [{one_fast_core}, before]
    assert os.sched_getaffinity(0) == before


@pytest.mark.system
def test_the_agent_keeps_to_the_fast_core(one_fast_core):
    others = psutil.Process().children(recursive=True)
    with closing(RemoteMachine(parse_address("exec:env"), None)) as machine:
        assert machine.facts().cores == 1
        for threads, wanted in [(1, {one_fast_core}), (2, os.sched_getaffinity(0))]:
            with machine.session() as memory:
                memory.use_threads(threads)
                memory.agent.describe([])  # so that it has done that
            agents = [child for child in psutil.Process().children(recursive=True) if child not in others]
            (serving,) = (agent for agent in agents if not agent.children())
            assert set(serving.cpu_affinity()) == wanted


@pytest.mark.parametrize(
    ("files", "nbytes"),
    [
        ({}, 64 * GIB),
        (version_2("/a/b", {"a/memory.max": str(2 * GIB), "a/b/memory.max": "max"}), 2 * GIB),
        (version_2("/a\\x2db", {"memory.max": str(GIB)}, root="/a\\134x2db"), GIB),
        (version_2("/../a", {"memory.max": str(GIB)}), 64 * GIB),
        (version_1("/a", {"memory/a/memory.limit_in_bytes": str(3 * GIB)}), 3 * GIB),
        (version_1("/a", {"memory/a/memory.limit_in_bytes": "9223372036854771712"}), 64 * GIB),
    ],
)
@posix_only("such files and settings")
def test_memory_limits(monkeypatch, files, nbytes):
    pretend_linux(monkeypatch, files)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=64 * GIB))
    assert host.usable_memory() == nbytes


@pytest.mark.parametrize(("settings", "cores", "caches"), MACS.values(), ids=MACS)
@posix_only("such files and settings")
def test_python_on_macos(monkeypatch, settings, cores, caches):
    monkeypatch.setattr(host, "SYSTEM", "darwin")
    monkeypatch.setattr(host, "_sysctl", lambda name: str(settings.get(name, "")))
    assert host.usable_cores() == cores
    assert host.cache_sizes.__wrapped__() == {level: size << 10 for level, size in enumerate(caches, 1)}


@pytest.fixture(scope="module")
def libraries(tmp_path_factory):
    """By system, a library that is compiled for more threads than any of the machines has."""
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        pytest.skip("only x86-64 Linux can run the code of both systems")
    paths = {system: tmp_path_factory.mktemp(system) / "m.o" for system in ("linux", "darwin")}
    for system, path in paths.items():
        strop.save_library(strop.compile("zoo:tiny", target=f"sse2-{system}", threads=200), path)
    return paths


def default_threads_of(path, system, mocks):
    """Every thread is refused, so that none has to run."""
    refused = []

    @CFUNCTYPE(c_int, c_void_p, c_void_p, c_void_p, c_void_p)
    def pthread_create(*arguments):
        refused.append(arguments)
        return EAGAIN

    library = load_object(path, system, {"pthread_create": pthread_create, **mocks})
    handle = library.create(0)
    assert handle
    library.destroy(handle)
    return len(refused) + 1


@pytest.mark.parametrize(("files", "cpus", "cores"), CASES)
@posix_only("such files and settings")
def test_a_library_on_linux(libraries, tmp_path, files, cpus, cores):
    open_signature = CFUNCTYPE(c_void_p, c_char_p, c_char_p)

    @open_signature
    def fopen(path, mode):
        text = files.get(os.path.normpath(path.decode()))
        if text is None:
            return None
        copy = tmp_path / str(hash(text))
        if not copy.exists():
            copy.write_text(text)
        return open_signature(("fopen", LIBC))(bytes(copy), mode)

    @CFUNCTYPE(c_int, c_int, c_size_t, c_void_p)
    def sched_getaffinity(_, size, mask):
        ctypes.memmove(mask, sum(1 << cpu for cpu in cpus).to_bytes(size, "little"), size)
        return 0

    mocks = {"fopen": fopen, "sched_getaffinity": sched_getaffinity}
    assert default_threads_of(libraries["linux"], "linux", mocks) == cores


@pytest.mark.parametrize(("settings", "cores", "_"), MACS.values(), ids=MACS)
def test_a_library_on_macos(libraries, settings, cores, _):
    @CFUNCTYPE(c_int, c_char_p, c_void_p, POINTER(c_size_t), c_void_p, c_size_t)
    def sysctlbyname(name, into, room, *_):
        value = settings.get(name.decode())
        if value is None:
            return -1
        data = value.encode() + b"\0" if isinstance(value, str) else value.to_bytes(4, "little")
        if len(data) > room[0]:
            return -1
        ctypes.memmove(into, data, len(data))
        room[0] = len(data)
        return 0

    assert default_threads_of(libraries["darwin"], "darwin", {"sysctlbyname": sysctlbyname}) == cores
