"""Other processes: programs that run to their end, and long-lived children that exchange messages with this one."""

import gc
import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib import import_module
from multiprocessing.connection import Pipe
from pathlib import Path
from typing import IO, TypeAlias

if sys.platform == "win32":
    from strop.system.windows import processes as system
else:
    from strop.system.posix import processes as system

Connection: TypeAlias = system.Connection


@dataclass(frozen=True)
class Finished:
    """What a program left: its exit status and its output."""

    status: int
    stdout: bytes
    stderr: bytes


def creation_flags() -> int:
    """Return `subprocess`'s flags for starting a program, with which Windows opens no window for it."""
    return system.creation_flags()


def run_program(command: Sequence[str], folder: Path | None = None) -> Finished:
    """Run a program in `folder`, with no input, and wait for its end. Raises `OSError` if it cannot start."""
    flags = creation_flags()
    done = subprocess.run(command, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, creationflags=flags)
    return Finished(done.returncode, done.stdout, done.stderr)


def can_start_children() -> bool:
    """Whether this process is Python itself. A frozen or an embedding program would only start itself again."""
    return not hasattr(sys, "frozen") and Path(sys.executable or "").name.lower().startswith("python")


class Child:
    """A Python process that calls `serve(connection)` of a module, where `connection` leads to `self.connection`.

    It finds the same modules as this process. It does not see Ctrl-C, and it ends when this process does, however that
    ends. Unlike a process of `multiprocessing`, it does not run the user's script again.
    """

    def __init__(self, module: str, environment: Mapping[str, str], log: IO[bytes] | None = None) -> None:
        """`environment` adds to this process's own. Without a `log` for its output, only its errors are shown."""
        search_path = os.pathsep.join(os.path.abspath(folder) for folder in sys.path if folder)
        self.connection: Connection
        self.connection, other_end = Pipe()
        with other_end:
            handle = other_end.fileno()
            arguments = ["-P", "-m", __name__, module, str(handle)]
            variables = {**os.environ, **environment, "PYTHONPATH": search_path}
            self._process, self._untie = system.start_python(arguments, variables, handle, log)

    def cause_of_death(self) -> str:
        """Wait for its end, and describe that, as in "killed by SIGSEGV" or "ended with status 1"."""
        status = self._process.wait()
        crash = system.crash_name(status)
        return f"killed by {crash}" if crash else f"ended with status {status}"

    def was_killed(self) -> bool:
        """Wait for its end, and say whether it came from outside. That is how the system frees memory."""
        return self._process.wait() in system.KILLED_STATUSES

    def kill(self) -> None:
        """End it at once. Any thread may call this, and one that waits on `connection` then gets `EOFError`."""
        self._process.kill()

    def close(self) -> None:
        """End it at once, and free all that belongs to it."""
        self._process.kill()
        self._process.wait()
        self.connection.close()
        self._untie()


def _run_as_child(module: str, handle: int) -> None:
    connection = system.become_child(handle)
    # What is imported lasts as long as the process, so searching it for garbage would only slow the start and the work.
    gc.disable()
    serve = import_module(module).serve
    gc.freeze()
    gc.enable()
    serve(connection)
    os._exit(0)  # without waiting for any library's threads


if __name__ == "__main__":
    _run_as_child(sys.argv[1], int(sys.argv[2]))
