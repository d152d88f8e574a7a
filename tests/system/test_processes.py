"""Children answer, say how they died, and see the parent's modules."""

import sys
from contextlib import closing

import pytest
from portable import WINDOWS

from strop.system.processes import Child, run_program

pytestmark = pytest.mark.wine

SERVER = """
import ctypes, os
def serve(connection):
    connection.send(os.environ["GREETING"])
    exec(connection.recv())
"""


@pytest.mark.parametrize(
    ("action", "cause", "was_killed"),
    [
        ("pass", "ended with status 0", False),
        ("os._exit(3)", "ended with status 3", False),
        ("os.abort()", "killed by an abort" if WINDOWS else "killed by SIGABRT", False),
        ("ctypes.string_at(1, 1)", "killed by an access violation" if WINDOWS else "killed by SIGSEGV", False),
        ("import psutil; psutil.Process().kill()", "ended with status 15" if WINDOWS else "killed by SIGKILL", True),
    ],
)
def test_a_child_answers_and_its_end_is_described(tmp_path, monkeypatch, action, cause, was_killed):
    (tmp_path / "a_server.py").write_text(SERVER)
    monkeypatch.syspath_prepend(tmp_path)
    with closing(Child("a_server", {"GREETING": "hello"})) as child:
        assert child.connection.recv() == "hello"
        child.connection.send(action)
        with pytest.raises(EOFError):
            child.connection.recv()
        assert (child.cause_of_death(), child.was_killed()) == (cause, was_killed)


def test_a_program_runs_in_a_folder_with_no_input(tmp_path):
    (tmp_path / "note").write_text("here")
    program = "import sys; print(open('note').read() + sys.stdin.read(), end=''); sys.exit('failed')"
    done = run_program([sys.executable, "-c", program], tmp_path)
    assert (done.status, done.stdout, done.stderr.strip()) == (1, b"here", b"failed")
