"""The process that compiles kernels for `compilers.py`. It imports little but LLVM, so that it starts quickly."""

import threading
from contextlib import suppress
from queue import SimpleQueue

from strop.system.processes import Connection


def serve(connection: Connection) -> None:
    requests: SimpleQueue[tuple[str, str, str]] = SimpleQueue()

    def receive() -> None:
        """A text is longer than the pipe, so the parent would otherwise wait to send it while LLVM works."""
        with suppress(EOFError, OSError):
            while True:
                requests.put(connection.recv())

    threading.Thread(target=receive, daemon=True).start()
    from strop.codegen.cpu.machine import object_code_for  # only now, so that the parent can send meanwhile

    with suppress(Exception):  # the parent then compiles that kernel itself, and reports what is wrong with it
        while True:
            connection.send_bytes(object_code_for(*requests.get()))
