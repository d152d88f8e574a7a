"""A stream of bytes to and from another program, such as `ssh`, that never blocks for longer than it is told."""

import subprocess
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from queue import Empty, Queue, SimpleQueue
from typing import IO

from strop.system.processes import creation_flags

_CHUNK_BYTES = 1 << 20
_CHUNKS_AHEAD = 4  # that are read before anyone has asked for them
_WRITE_BYTES = 1 << 16  # at a time, so that progress shows even on a slow line
_POLL_SECONDS = 0.1
_LAST_WORDS_SECONDS = 0.5
_STDERR_BYTES = 4000  # of its end, which are kept for messages
_LONGEST_LINE = 1 << 16


class Broken(Exception):
    """The other side has ended, or has fallen silent."""

    def __init__(self, said: str, status: int | None = None) -> None:
        super().__init__(said)
        self.status = status


class Link:
    """The standard input and output of a running program.

    What is sent waits until something is to be received, so that many requests share one round trip.
    Each pipe has a thread, since Windows cannot wait for several pipes at once.
    """

    def __init__(self, command: Sequence[str], on_wait: Callable[[float], None]) -> None:
        """`on_wait` is told, several times a second, of the time that goes by in waiting."""
        pipe = subprocess.PIPE
        try:
            process = subprocess.Popen(
                command, stdin=pipe, stdout=pipe, stderr=pipe, bufsize=0, creationflags=creation_flags()
            )
        except OSError as error:
            raise Broken(f"cannot run {command[0]}: {error.strerror}") from None
        self._process = process
        self._unsent: list[memoryview] = []
        self._outgoing: SimpleQueue[list[memoryview] | None] = SimpleQueue()  # None closes the pipe
        self._sent_bytes = 0
        self._chunks: Queue[bytes] = Queue(_CHUNKS_AHEAD)  # an empty one is the last
        self._incoming = bytearray()
        self._stderr = b""
        self._is_closed = False
        self._on_wait = on_wait
        _serve(process.stdin, self._write_stdin)
        _serve(process.stdout, self._read_stdout)
        self._stderr_reader = _serve(process.stderr, self._read_stderr)

    def send(self, *parts: bytes | memoryview) -> None:
        self._unsent.extend(memoryview(part) for part in parts if len(part))

    def receive(self, size: int, timeout: float) -> bytearray:
        """Return the next `size` bytes. Raises `Broken` if nothing moves in either direction for `timeout` seconds."""
        while len(self._incoming) < size:
            self._transfer(timeout)
        received = self._incoming  # not copied, as it may be large
        self._incoming = received[size:]
        del received[size:]
        return received

    def line_after(self, prefix: bytes, timeout: float) -> str:
        """Return the rest of the first line that starts with `prefix`. A login script may print others before it."""
        skipped = 0
        while skipped + len(self._incoming) < _LONGEST_LINE or b"\n" in self._incoming:
            end = self._incoming.find(b"\n")
            if end < 0:
                self._transfer(timeout)
                continue
            line = self.receive(end + 1, timeout)
            if line.startswith(prefix):
                return line[len(prefix) :].decode(errors="replace").strip()
            skipped += len(line)
        raise self._broken("what it prints is not the agent's greeting")

    def _transfer(self, timeout: float) -> None:
        """Wait until some bytes have been sent or received."""
        if self._unsent:
            self._outgoing.put(self._unsent)
            self._unsent = []
        sent_before = self._sent_bytes
        began = last = time.monotonic()
        while last - began < timeout:
            try:
                chunk = self._chunks.get(timeout=_POLL_SECONDS)
            except Empty:
                chunk = None
            if chunk == b"" or self._is_closed:
                raise self._broken()
            now = time.monotonic()
            self._on_wait(now - last)
            last = now
            if chunk or self._sent_bytes > sent_before:
                self._incoming += chunk or b""
                return
        raise self._broken(f"no answer for {timeout:.0f} s")

    def _write_stdin(self, pipe: IO[bytes]) -> None:
        while parts := self._outgoing.get():
            while parts:
                rest = parts.pop(0)  # so that nothing large is kept after it has gone
                while rest:
                    written = pipe.write(rest[:_WRITE_BYTES])
                    self._sent_bytes += written
                    rest = rest[written:]
                del rest

    def _read_stdout(self, pipe: IO[bytes]) -> None:
        while not self._is_closed:
            chunk = pipe.read(_CHUNK_BYTES)
            self._chunks.put(chunk)
            if not chunk:
                return

    def _read_stderr(self, pipe: IO[bytes]) -> None:
        while chunk := pipe.read(_STDERR_BYTES):
            self._stderr = (self._stderr + chunk)[-_STDERR_BYTES:]

    def _broken(self, cause: str = "") -> Broken:
        self.close()
        self._stderr_reader.join(_LAST_WORDS_SECONDS)  # a program that it has started may keep the pipe open
        said = self._stderr.decode(errors="replace").strip()
        status = self._process.returncode
        return Broken(f"{said}\n{cause}".strip() or f"it ended with status {status}", status)

    def close(self) -> None:
        """Close its input, and kill it unless it then ends within a second."""
        self._is_closed = True
        self._outgoing.put(None)
        self._on_wait(1 + _LAST_WORDS_SECONDS)
        try:
            self._process.wait(1)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
        while not self._chunks.empty():  # their reader may be waiting for room
            self._chunks.get()


def _serve(pipe: IO[bytes] | None, function: Callable[[IO[bytes]], None]) -> threading.Thread:
    """Start a thread that uses a pipe and then closes it. On Windows, no other thread could close it meanwhile."""

    def run() -> None:
        assert pipe
        with suppress(OSError), pipe:  # the program has ended, and its output will say why
            function(pipe)

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    return thread
