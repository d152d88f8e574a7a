"""Run the `strop` command in a child that has little room or few rights. Children fork from one warm process."""

import ctypes
import multiprocessing
import os
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import pytest

resource = pytest.importorskip("resource", reason="Windows has no forks, limits on files or permission bits")

_CONTEXT = multiprocessing.get_context("forkserver")
_WARM = ["strop.cli", "strop.cli.output", "strop.api.compiling", "strop.api.tuning", "strop.api.database", "pytest"]
_CAPABILITIES_V3, _PR_SET_NO_NEW_PRIVS = 0x20080522, 38


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


def strop(*args, room=None, env=None):
    """Permissions bind it even under root. No file can grow beyond `room` bytes, as on a full disk."""
    _CONTEXT.set_forkserver_preload(_WARM)
    (out, out_end), (err, err_end) = _CONTEXT.Pipe(duplex=False), _CONTEXT.Pipe(duplex=False)
    settings = {**os.environ, **(env or {})}
    child = _CONTEXT.Process(target=_run, args=(list(map(str, args)), room, settings, out_end, err_end))
    child.start()
    out_end.close(), err_end.close()
    printed, open_pipes = {out: b"", err: b""}, [out, err]
    while open_pipes:
        if not (ready := multiprocessing.connection.wait(open_pipes, 120)):
            child.kill()
            raise TimeoutError(printed[err])
        for pipe in ready:
            printed[pipe] += (part := os.read(pipe.fileno(), 1 << 16))
            if not part:
                open_pipes.remove(pipe)
    child.join()
    outcome = Outcome(child.exitcode, printed[out].decode(), printed[err].decode())
    assert "Traceback" not in outcome.err and outcome.status in (0, 1, 2), outcome.err
    return outcome


def _run(args, room, env, out, err):
    from strop.cli import main

    os.dup2(out.fileno(), 1), os.dup2(err.fileno(), 2)
    out.close(), err.close()
    sys.stdout, sys.stderr = (open(number, "w", encoding="utf-8", closefd=False) for number in (1, 2))  # noqa: SIM115
    os.environ.update(env)
    sys.argv, sys.dont_write_bytecode, tempfile.tempdir = ["strop", *args], True, None
    if room is not None:
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))
    if os.geteuid() == 0:
        _give_up_privileges()
    main()


def _give_up_privileges():
    """It stays the owner of root's files, which may include Python, but their modes now hold."""
    libc = ctypes.CDLL(None)
    assert libc.prctl(_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0
    assert libc.capset((ctypes.c_uint32 * 2)(_CAPABILITIES_V3, 0), (ctypes.c_uint32 * 6)()) == 0


def contents(folder):
    """Of every file, but for what SQLite may leave: an empty database, an empty log, and the log's index."""
    files = (path for path in Path(folder).rglob("*") if path.is_file() and not path.name.endswith("-shm"))
    return {
        str(path.relative_to(folder)): hash(data)
        for path in files
        if (data := path.read_bytes()) or not path.name.endswith((".db", "-wal"))
    }
