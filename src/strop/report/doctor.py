"""Whether this installation, and each device, is fit for tuning."""

import os
import sqlite3
from collections.abc import Iterator, Sequence
from importlib import metadata
from typing import Literal

import llvmlite.binding as llvm
from msgspec import Struct

from strop.codegen.back_ends import back_end_named, back_end_of
from strop.codegen.interface import Remark
from strop.compiler.limits import Peaks
from strop.errors import InputError, StropError
from strop.export.toolchain import find_toolchain
from strop.extras import EXTRAS, how_to_install
from strop.measure.labs.devices import connect, on_device
from strop.measure.work.peaks import measure_noise, measure_peaks
from strop.records import database_path
from strop.records.exchange import is_export, open_records
from strop.report.tables import integer_rates
from strop.system import host, shell
from strop.system.files import PathLike
from strop.targets import Device, Target, resolve_target
from strop.targets.facts import without_extensions
from strop.targets.host_gpus import gpus_of

_NOISY = 0.05  # of a timing; the search tells apart schedules that are closer than this
_PACKAGES = ("strop", "llvmlite", "numpy", "onnx")


class Finding(Struct, frozen=True):
    name: str
    value: str
    status: Literal["ok", "absent", "warning", "error"] = "ok"  # what is absent is optional
    remedy: str = ""


class DeviceCheck(Struct, frozen=True):
    name: str  # as given, or "this machine"
    kind: str  # "cpu" or "gpu"
    findings: tuple[Finding, ...]
    device: Device | None = None  # None, with the rest, if it could not be used
    peaks: Peaks | None = None
    noise: float | None = None  # the range between the quartiles of one timing, as a share of its median


class Diagnosis(Struct, frozen=True):
    """What `strop.doctor` found.

    ok: Whether no finding is an error.
    installation: The findings about the installed software. Each has a `name`, a `value`, a `status` and a `remedy`.
    devices: The findings about each machine.
    """

    ok: bool
    installation: tuple[Finding, ...]
    devices: tuple[DeviceCheck, ...]


def diagnose(specs: Sequence[str], target: str | None, threads: int | None, db: PathLike | None) -> Diagnosis:
    processor = resolve_target(target if back_end_named(target).makes_object_code else None)
    installation = (*_versions(), _database(db), _linker(processor), *_extras(), *_gpus())
    devices = tuple(_check([spec], target, threads) for spec in specs) or (_check([], target, threads),)
    findings = [*installation, *(finding for device in devices for finding in device.findings)]
    return Diagnosis(all(finding.status != "error" for finding in findings), installation, devices)


def _failure(name: str, error: StropError, status: Literal["absent", "warning", "error"] = "error") -> Finding:
    """An error's last sentence is its remedy."""
    cause, _, remedy = str(error).rpartition(". ")
    return Finding(name, cause or remedy, status, remedy if cause else "")


def _version(package: str) -> str | None:
    try:
        return f"{package} {metadata.version(package)}"
    except metadata.PackageNotFoundError:
        return None


def _versions() -> Iterator[Finding]:
    yield Finding("python", f"{host.python_version()} on {host.description()}")
    libraries = f"LLVM {'.'.join(map(str, llvm.llvm_version_info))}", f"SQLite {sqlite3.sqlite_version}"
    yield Finding("versions", ", ".join([*filter(None, map(_version, _PACKAGES)), *libraries]))
    if _version("xgboost-cpu") and _version("xgboost"):  # earlier releases of Strop installed the former
        remedy = "Strop needs neither. Run `pip uninstall xgboost xgboost-cpu`, then install the one that you use."
        yield Finding("xgboost", "xgboost and xgboost-cpu have overwritten each other's files", "warning", remedy)


def _database(db: PathLike | None) -> Finding:
    path = database_path(db).absolute()
    folder = next(parent for parent in path.parents if os.path.exists(parent))
    state = "not yet created"
    is_writable = os.path.isdir(folder) and os.access(folder, os.W_OK)
    if os.path.exists(path):
        try:
            with open_records(path) as store:
                series = store.series()
        except StropError as error:
            return _failure("database", error)
        trials = sum(count for _, _, _, count in series)
        devices = {without_extensions(device) for _, _, device, _ in series}
        state = f"{trials:,} trials on {len(devices)} device(s)"
        is_writable = is_writable and os.access(path, os.W_OK) and not is_export(path)
    if is_writable:
        return Finding("database", f"{path}: {state}")
    return Finding("database", f"{path}: {state}, read-only", "warning", "To tune, name another with --db or STROP_DB.")


def _linker(target: Target) -> Finding:
    try:
        return Finding("linker", shell.join(find_toolchain(target).command))
    except StropError as error:  # only shared libraries and devices need one
        return _failure("linker", error, "warning")


def _extras() -> Iterator[Finding]:
    for name, extra in EXTRAS.items():
        versions = list(map(_version, extra.packages))
        value = ", ".join(version or f"no {package}" for package, version in zip(extra.packages, versions))
        if all(versions):
            yield Finding(f"extra {name}", value)
        else:
            yield Finding(f"extra {name}", value, "absent", f"Needed to {extra.use}. {how_to_install(name)}")


def _gpus() -> Iterator[Finding]:
    """List each GPU under the name that `--target` takes. A missing extra has its own finding."""
    for api, package in (("opencl", "pyopencl"), (host.GRAPHICS_API, "wgpu")):
        if not _version(package):
            continue
        try:
            for gpu in gpus_of(api):
                yield Finding(f"{api}:{gpu.number}", gpu.description)
        except StropError as error:
            yield _failure(api, error, "absent")


def _check(specs: Sequence[str], target: str | None, threads: int | None) -> DeviceCheck:
    name = specs[0] if specs else "this machine"
    back_end = back_end_named(target)
    kind = back_end.device_kind
    try:
        with connect(specs, target, threads) as connected:
            (worker,) = connected.workers
            (facts,) = connected.facts
            device = connected.device
            has_extensions = connected.target.extensions <= facts.features
            peaks = on_device(worker, measure_peaks, connected.target, device.threads, has_extensions)
            noise = on_device(worker, measure_noise, connected.target, device.threads)
    except InputError:
        raise
    except StropError as error:
        return DeviceCheck(name, kind, (_failure("connection" if specs else "generated code", error),))

    remarks = back_end_of(connected.target).remarks(facts, device.threads)
    remarks.append(Remark("peaks", _rates(peaks, back_end.cache_names)))
    if peaks.integer_ops:
        remarks.append(Remark("integer peaks", integer_rates(peaks)))
    remedy = "Stop other programs and fix the clock speed, or tune with a larger --repeat."
    remarks.append(Remark("timing noise", f"{noise:.1%}", remedy if noise > _NOISY else ""))
    findings = tuple(Finding(x.name, x.value, "warning" if x.remedy else "ok", x.remedy) for x in remarks)
    return DeviceCheck(name, kind, findings, device, peaks, noise)


def _rates(peaks: Peaks, cache_names: Sequence[str]) -> str:
    sources = [*zip(cache_names, (peaks.l2_rate, peaks.l3_rate)), ("memory", peaks.memory_rate)]
    reading = ", ".join(f"{rate / 1e9:.1f} from {source}" for source, rate in sources)
    return f"{peaks.flops / 1e9:.1f} GFLOP/s; GB/s: {reading}"
