"""A stream of bytes to and from another program, such as `ssh`, that never blocks for longer than it is told."""

import os
import selectors
import subprocess
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress

_CHUNK_BYTES = 1 << 20
_POLL_SECONDS = 0.1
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
    """

    def __init__(self, command: Sequence[str], on_wait: Callable[[float], None]) -> None:
        """`on_wait` is told, several times a second, of the time that goes by in waiting."""
        pipe = subprocess.PIPE
        try:
            process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, bufsize=0)
        except OSError as error:
            raise Broken(f"cannot run {command[0]}: {error.strerror}") from None
        self._process = process
        assert process.stdin and process.stdout and process.stderr
        self._pipes = process.stdin, process.stdout, process.stderr
        self._in, self._out, self._errors = (pipe.fileno() for pipe in self._pipes)
        self._selector = selectors.PollSelector()
        for descriptor in (self._in, self._out, self._errors):
            os.set_blocking(descriptor, False)
        for descriptor in (self._out, self._errors):
            self._selector.register(descriptor, selectors.EVENT_READ)
        self._outgoing = deque[memoryview]()
        self._incoming = bytearray()
        self._stderr = b""
        self._on_wait = on_wait

    def send(self, *parts: bytes | memoryview) -> None:
        self._outgoing.extend(memoryview(part) for part in parts if len(part))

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
        if self._outgoing and self._in not in self._selector.get_map():
            self._selector.register(self._in, selectors.EVENT_WRITE)
        began = last = time.monotonic()
        while last - began < timeout:
            ready = {key.fd for key, _ in self._selector.select(_POLL_SECONDS)}
            if self._errors in ready and not self._read_stderr():
                self._selector.unregister(self._errors)
            if self._out in ready:
                chunk = os.read(self._out, _CHUNK_BYTES)
                if not chunk:
                    raise self._broken()
                self._incoming += chunk
            if self._in in ready:
                self._write()
            now = time.monotonic()
            self._on_wait(now - last)
            last = now
            if ready - {self._errors}:
                return
        raise self._broken(f"no answer for {timeout:.0f} s")

    def _write(self) -> None:
        try:
            while self._outgoing:
                written = os.write(self._in, self._outgoing[0][:_CHUNK_BYTES])
                rest = self._outgoing.popleft()[written:]
                if rest:
                    self._outgoing.appendleft(rest)
        except BlockingIOError:
            return
        except OSError:  # it has ended, but its error message may still be on its way
            self._outgoing.clear()
        self._selector.unregister(self._in)

    def _read_stderr(self) -> bool:
        """Read what it has written to stderr, and return whether there was anything."""
        with suppress(BlockingIOError):
            chunk = os.read(self._errors, _CHUNK_BYTES)
            self._stderr = (self._stderr + chunk)[-_STDERR_BYTES:]
            return bool(chunk)
        return False

    def _broken(self, cause: str = "") -> Broken:
        status = self._end()
        self._read_stderr()
        self.close()
        said = self._stderr.decode(errors="replace").strip()
        return Broken(f"{said}\n{cause}".strip() or f"it ended with status {status}", status)

    def _end(self) -> int:
        self._pipes[0].close()
        self._on_wait(1)
        with suppress(subprocess.TimeoutExpired):
            return self._process.wait(1)
        self._process.kill()
        return self._process.wait()

    def close(self) -> None:
        self._end()
        for pipe in self._pipes:
            pipe.close()
