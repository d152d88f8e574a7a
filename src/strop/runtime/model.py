"""A compiled model that is ready to run."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from numpy.typing import ArrayLike

from strop.codegen.back_ends import back_end_of, target_of
from strop.codegen.feeds import shape_text
from strop.codegen.program import DeclaredShape, Program
from strop.errors import InputError, Listing
from strop.ir.loops import Array
from strop.ir.tensor import TensorType
from strop.runtime.file import program_from_bytes, program_to_bytes, read_program, write_program
from strop.system.files import PathLike, refuse_to_replace
from strop.targets import default_threads
from strop.targets.host import checked_threads

_ONNX_TYPES = {"float32": "float", "float64": "double"}


@dataclass(frozen=True)
class TensorInfo:
    """An input or output of a model."""

    name: str
    shape: list[Any]  # sizes; an open dimension has its name, or None
    dtype: str  # as NumPy names it

    @property
    def type(self) -> str:
        """As ONNX Runtime names it."""
        return f"tensor({_ONNX_TYPES.get(self.dtype, self.dtype)})"


class Model:
    """Made by `strop.compile` and `strop.load`. It may be used from several threads and, on a CPU, after a fork."""

    _sources: Sequence[PathLike] = ()  # the ONNX file and its external data, which saving must not replace

    def __init__(self, program: Program, threads: int, workspaces: object = None) -> None:
        manifest = program.manifest
        back_end = back_end_of(target_of(manifest))
        self._program = program
        self._threads = threads
        self._inputs = dict(manifest.inputs)
        self._outputs = dict(manifest.outputs)
        self._signature = manifest.signature
        self._loaded_program = back_end.load(program, threads, workspaces or back_end.new_workspaces())

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy takes what a `.strop` file would hold, and loads its own code and threads."""
        return _unpickled, (program_to_bytes(self._program), self._threads), {"_sources": self._sources}

    @property
    def threads(self) -> int:
        return self._threads

    @property
    def target(self) -> str:
        return self._program.manifest.target

    def get_inputs(self) -> list[TensorInfo]:
        shapes = self._program.manifest.input_shapes()
        return [_describe(name, shapes[name], tensor) for name, tensor in self._inputs.items()]

    def get_outputs(self) -> list[TensorInfo]:
        shapes = self._program.manifest.output_shapes()
        return [_describe(name, shapes[name], self._outputs[name]) for name in self._signature.outputs or self._outputs]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a `.strop` file, which `strop.load` reads. `strop.save_library` writes a C library."""
        refuse_to_replace(path, self._sources)
        write_program(self._sole_program(), path)

    def _sole_program(self) -> Program:
        """Return the program that serves every run. A model that is compiled for each shape has none."""
        return self._program

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, ArrayLike], run_options: object = None
    ) -> list[Array]:
        """Compute the named outputs, or with `None` all of them. The arrays returned are the caller's own.

        run_options: accepted so that calls written for ONNX Runtime work, and ignored.
        """
        if not output_names:
            if not self._signature.outputs:
                return self._loaded_program.run(input_feed)
            output_names = self._signature.outputs
        if isinstance(output_names, str):
            raise InputError(f"output names must be a list. Pass [{output_names!r}], or None for all outputs.")
        for name in output_names:
            if name not in self._outputs:
                known = Listing(f"{x.name!r} ({x.dtype}{shape_text(x.shape, ',')})" for x in self.get_outputs())
                raise InputError(f"the model has no output {name!r}. Choose from {known}.").quoting(known)
        outputs = dict(zip(self._outputs, self._loaded_program.run(input_feed)))
        if len(set(output_names)) < len(output_names):  # writing to one must not change its twin
            return [outputs[name].copy() for name in output_names]
        return [outputs[name] for name in output_names]


def _unpickled(data: bytes, threads: int) -> Model:
    return Model(program_from_bytes(data), threads)


def _describe(name: str, shape: DeclaredShape, tensor: TensorType) -> TensorInfo:
    return TensorInfo(name, list(shape), str(tensor.dtype))


def load(path: PathLike, *, threads: int | None = None, target: str | None = None) -> Model:
    """Load a `.strop` file. It holds native code, so trust it as you would a program.

    threads: by default those that it was compiled for, as far as this machine has them.
    target: for a GPU's model, the device, such as `opencl:1`; by default one like that which it was compiled for.
    """
    program = read_program(path)
    program = back_end_of(target_of(program.manifest)).place(program, target)
    return Model(program, checked_threads(threads, min(program.manifest.threads, default_threads())))


def time_kernels(model: Model, feeds: Mapping[str, ArrayLike]) -> Array:
    """Run once, and return the seconds that each kernel took."""
    return model._loaded_program.time_kernels(feeds)
