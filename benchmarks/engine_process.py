"""An engine in a process of its own, which answers lines of JSON and is stopped while another engine is timed."""

import json
import math
import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import psutil


class EngineProcess:
    def __init__(self, name: str, command: Sequence[str | Path], variables: Mapping[str, str]) -> None:
        self._name = name
        self._log = TemporaryFile()  # noqa: SIM115  # it lasts until `close`
        self._process = psutil.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            text=True,
            env={**os.environ, "OPENBLAS_NUM_THREADS": "1", "ORT_DISABLE_TELEMETRY": "1", **variables},
        )

    def ask(self, *request: object) -> Any:
        self._process.resume()
        print(json.dumps(request), file=self._process.stdin, flush=True)
        return self.answer()

    def answer(self) -> Any:
        line = self._process.stdout.readline()
        if not line:
            self._log.seek(0)
            sys.exit(f"error: the engine {self._name!r} failed:\n{self._log.read().decode(errors='replace')}")
        self._process.suspend()
        return json.loads(line)

    def resident_bytes(self) -> int:
        return int(self._process.memory_info().rss)

    def peak_bytes(self) -> float:
        """Return the most that has been resident, which only Linux tells."""
        status = Path(f"/proc/{self._process.pid}/status")
        lines = status.read_text().splitlines() if status.exists() else []
        return next((1024 * int(line.split()[1]) for line in lines if line.startswith("VmHWM")), math.nan)

    def close(self) -> None:
        self._process.kill()
        self._process.communicate()
        self._log.close()
