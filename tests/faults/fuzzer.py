"""Feed damaged files to every reader, under caps on memory and processor time. A `StropError` is a clean refusal.

    python -m faults.fuzzer FOLDER ROUNDS [READER...]

A case is named by its reader and seed. The file of each one that fails is kept in the folder.
"""

import io
import json
import shutil
import signal
import sys
import time
import traceback
import warnings
import zipfile
from pathlib import Path
from random import Random

import numpy as np
import onnx
from faults import damage
from networks import QUICK, convolutions

import strop
from strop.codegen.space import default_schedule
from strop.compiler.samples import read_arrays
from strop.targets import resolve_target
from strop.templates import Workload

DATA = Path(__file__).parent.parent / "data"
_MEMORY, _CASE_SECONDS = 3 << 30, 20
_TARGET = resolve_target("avx2")
_X, _W = ["TENSOR", [1, 8, 10, 10], "float32"], ["TENSOR", [16, 8, 3, 3], "float32"]
_LOG = [
    {"input": ["llvm", "conv2d_NCHWc.x86", [_X, _W, [1, 1], [1, 1, 1, 1], [1, 1], "NCHW", "float32"], {}]},
    {"input": ["llvm", "conv2d_transpose_nchw.x86", [_X, ["TENSOR", [8, 4, 3, 3], "float32"], 2, "SAME", [1, 1]], {}]},
    {"input": ["llvm", "batch_matmul.x86", [["TENSOR", [4, 5, 6], "float32"]] * 2, {}]},
    {"i": ["llvm", "topi_nn_dense", [], {}, ["dense", [2, 32, "float32"], [10, 32, "float32"], 0], {}]},
]
_SHORT_ENTRIES = [
    {"op": "conv", "inputs": ["1x8x9x9", [8, 1, 3, 3]], "groups": 8, "strides": 2, "pads": 1},
    {"op": "max_pool", "inputs": [[1, 8, 9, 9]], "kernel": [3, 3], "ceil_mode": True},
    {"op": "softmax", "inputs": [[4, 9]], "axes": [1]},
    {"op": "attention", "inputs": [[2, 5, 8], [2, 8, 7], [2, 7, 8]]},
]


class Readers:
    """Each public method writes one damaged file and uses it."""

    def __init__(self, folder):
        self._model, self._db = convolutions((8, 3), size=8), folder / "tuned.db"
        if not self._db.exists():
            strop.tune(self._model, trials=3, db=self._db, **QUICK)
        self._lines = list(map(json.loads, strop.Database(self._db).lines()))
        self._models = sorted(path for path in (DATA / "cases").rglob("*.onnx") if path.stat().st_size < 20_000)
        files = sorted(DATA.glob("formats/*/tasks.json"))
        self._entries = [*_SHORT_ENTRIES, *(x for path in files for x in json.loads(path.read_text())["tasks"])]
        self._feeds = {"x": np.random.default_rng(0).standard_normal((1, 8, 8, 8), np.float32)}
        self._compiled = strop.compile(self._model, threads=1)
        (self._expected,) = self._compiled.run(None, self._feeds)

    def model(self, path, draw):
        data = damage.in_proto(onnx.load(draw.choice(self._models), load_external_data=False), draw)
        path.write_bytes(damage.in_bytes(data, draw) if draw.random() < 0.2 else data)
        _list_tasks(path)

    def task_file(self, path, draw):
        path.write_bytes(_text([{"version": 1, "tasks": [damage.in_json(draw.choice(self._entries), draw)]}], draw))
        _list_tasks(path).save(again := path.with_name("again.json"))
        assert [task.id for task in strop.tasks(again)] == [task.id for task in strop.tasks(path)]

    def log(self, path, draw):
        path.write_bytes(_text([_LOG[0], damage.in_json(draw.choice(_LOG), draw)], draw))
        _list_tasks(path)

    def export(self, path, draw):
        lines = list(self._lines)
        at = draw.randrange(len(lines))
        line = lines[at] = dict(lines[at])
        part = draw.choice([None, None, "schedule", "measurements", "device"])
        line |= {part: damage.in_json(line[part], draw)} if part else damage.in_json(line, draw)
        path.write_bytes(_text(lines, draw))
        self._use_records(path)

    def knobs(self, path, draw):
        path.write_text(_with_absurd_knobs(self._lines, draw))
        self._use_records(path)

    def tuning(self, path, draw):
        """The cost model learns from the trials of every task, and the leaders are timed again."""
        samples = [x for file in sorted(DATA.glob("formats/*/records.jsonl")) for x in strop.Database(file).lines()]
        lines = path.with_suffix(".jsonl")
        lines.write_text(_with_absurd_knobs([*self._lines, *map(json.loads, samples)] * 8, draw))
        strop.Database(path).merge(lines)
        strop.tune(self._model, trials=12, db=path, **QUICK)
        self._use_records(path)

    def database(self, path, draw):
        shutil.copy(self._db, path)
        if draw.random() < 0.2:
            path.write_bytes(damage.in_bytes(path.read_bytes(), draw))
        else:
            damage.in_rows(path, draw)
        self._use_records(path)

    def arrays(self, path, draw):
        header = {"descr": "<f4", "fortran_order": False, "shape": [1, 8, 8, 8]}
        if is_header := draw.random() < 0.5:
            header = {k: tuple(v) if isinstance(v, list) else v for k, v in damage.in_json(header, draw).items()}
        text = ascii(header).encode()
        member = b"\x93NUMPY\1\0" + len(text).to_bytes(2, "little") + text + self._feeds["x"].tobytes()
        is_member = not is_header and draw.random() < 0.5
        with zipfile.ZipFile(whole := io.BytesIO(), "w", draw.choice((0, zipfile.ZIP_DEFLATED))) as archive:
            archive.writestr(
                zipfile.ZipInfo("x.npy"), damage.in_bytes(member, draw) if is_member else member, archive.compression
            )
        path.write_bytes(whole.getvalue() if is_header or is_member else damage.in_bytes(whole.getvalue(), draw))
        self._compiled.run(None, read_arrays(path))

    def compiled(self, path, draw):
        """The checksum is left as it was: a file that has been tampered with is beyond the reader."""
        whole = draw.choice(sorted(DATA.glob("formats/*/*.strop"))).read_bytes()
        end = 24 + int.from_bytes(whole[16:24], "little")
        header = json.dumps(damage.in_json(json.loads(whole[24:end]), draw)).encode()
        edited = whole[:16] + len(header).to_bytes(8, "little") + header + whole[end:]
        path.write_bytes(damaged := draw.choice((edited, damage.in_bytes(whole, draw))))
        if damaged[12:] != whole[12:]:
            strop.load(path)
            raise AssertionError("the damage went unnoticed")

    def _use_records(self, path):
        (got,) = strop.compile(self._model, db=path, threads=1).run(None, self._feeds)
        np.testing.assert_allclose(got, self._expected, atol=1e-4)
        strop.explain(self._model, "conv0", db=path, threads=1)
        (records := strop.Database(path)).tasks()
        list(records.lines(best=True))


def _with_absurd_knobs(lines, draw):
    """Every schedule has one, though it claims to be verified."""
    lines = json.loads(json.dumps(lines))
    planned = [schedule for line in lines for plan in line.get("plans", ()) for schedule, _ in plan["kernels"].values()]
    for knobs in filter(None, (schedule["knobs"] for schedule in [*planned, *(line["schedule"] for line in lines)])):
        name = draw.choice(list(knobs))
        numbers = [draw.choice(damage.NUMBERS) for _ in range(draw.choice((2, 2, 2, 1, 3)))]
        knobs[name] = numbers if isinstance(knobs[name], list) else numbers[0]
    return "\n".join(map(json.dumps, lines))


def _text(lines, draw):
    text = "\n".join(map(json.dumps, lines)).encode()
    return damage.in_bytes(text, draw) if draw.random() < 0.1 else text


def _list_tasks(path):
    found = strop.tasks(path)
    for task in found:
        assert str(task) and min(task.output.shape, default=0) >= 0
        for variant in (entry.variant for entry in task._entries):  # what is accepted can be turned into loops
            default_schedule(Workload(variant, _TARGET)).lower(variant, _TARGET)
    return found


CASES = {"model": 80, "task_file": 80, "log": 40, "arrays": 200, "compiled": 100}
CASES |= {"export": 10, "knobs": 8, "database": 15, "tuning": 1}


def _overrun(*_):
    raise KeyboardInterrupt("too slow")  # which no reader catches


def main(folder, rounds, *names):
    warnings.simplefilter("ignore")
    readers, kinds = Readers(folder := Path(folder)), {}
    if sys.platform == "linux":
        import resource

        resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY, _MEMORY))
    sys.unraisablehook = lambda lost: print("FAULT", kinds.setdefault(lost.exc_type, repr(lost.exc_value)))
    signal.signal(signal.SIGPROF, _overrun)
    for name in names or CASES:
        refused, count, start = 0, CASES[name] * int(rounds), time.process_time()
        for seed in range(count):
            path = folder / f"{name}-{seed}{'.onnx' * (name == 'model')}"  # after a crash, the newest file
            signal.setitimer(signal.ITIMER_PROF, _CASE_SECONDS)
            try:
                getattr(readers, name)(path, Random(f"{name} {seed}"))
            except strop.StropError:
                refused += 1
            except (Exception, KeyboardInterrupt) as error:
                frames = [x for x in traceback.extract_tb(error.__traceback__) if "/strop/" in x.filename]
                place = " < ".join(f"{Path(x.filename).name}:{x.lineno}" for x in frames[:-5:-1])
                if kinds.setdefault((type(error), place), path) == path:
                    print(f"FAULT {path.name}: {error!r:.200} at {place}", flush=True)
                continue
            finally:
                signal.setitimer(signal.ITIMER_PROF, 0)
            path.unlink()
        if refused == count:  # some damage is always harmless, so the reader must be refusing sound files too
            print("FAULT", kinds.setdefault(name, f"{name}: every case was refused"), flush=True)
        print(f"{name}: {count} cases, {refused} refused, {time.process_time() - start:.1f} s", flush=True)
    return bool(kinds)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
