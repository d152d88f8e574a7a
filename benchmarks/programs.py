"""Tune and compile the programs that these scripts time."""

import json
import subprocess
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path

import strop
from strop.errors import StropError
from strop.frontends.onnx import Binding


@dataclass(frozen=True)
class Tuning:
    trials: int
    seconds: float  # by the command's own account
    wall_s: float  # from its start to its exit


@dataclass(frozen=True)
class Recipe:
    """A model, with the options that tuning and compiling must share."""

    onnx_file: Path
    threads: int
    binding: Binding = field(default_factory=Binding)
    target: str | None = None
    inputs: Path | None = None
    tolerance: float | None = None

    def tune(self, seconds: float, database: Path) -> Tuning:
        """Tune through the command line, so that the wall time is what a user would wait."""
        command = [sys.executable, "-m", "strop", "tune", str(self.onnx_file.absolute()), "--json"]
        command += ["--time", f"{seconds:g}", "--threads", str(self.threads), "--db", str(database)]
        command += [f"--shapes={name}:{'x'.join(map(str, shape))}" for name, shape in self.binding.shapes.items()]
        command += [f"--dim={name}={size}" for name, size in self.binding.dims.items()]
        optional = {"target": self.target, "inputs": self.inputs, "tolerance": self.tolerance}
        command += [f"--{name}={value}" for name, value in optional.items() if value]
        start = time.perf_counter()
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        wall_s = time.perf_counter() - start
        if done.returncode:
            last_lines = " ".join(done.stderr.strip().splitlines()[-3:])
            raise StropError(f"strop tune ended with status {done.returncode}: {last_lines}")
        summary = json.loads(done.stdout)
        return Tuning(summary["trials"], summary["seconds"], wall_s)

    def compile(self, database: Path) -> strop.Model:
        """A database that does not exist is created empty, which gives the untuned program."""
        database.touch()
        return strop.compile(
            self.onnx_file,
            threads=self.threads,
            target=self.target,
            db=database,
            shapes=self.binding.shapes,
            dims=self.binding.dims,
            inputs=self.inputs,
            tolerance=self.tolerance,
        )
