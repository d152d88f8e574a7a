"""A compiled model that is ready to run."""

import numbers
import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from functools import cached_property
from typing import Any

from numpy.typing import ArrayLike

from strop.codegen.back_ends import back_end_of, target_of
from strop.codegen.feeds import shape_text
from strop.codegen.interface import CachesInPlace
from strop.codegen.program import Accuracy, DeclaredShape, Program
from strop.errors import InputError, Listing
from strop.graph.structured import Structured
from strop.ir.dtypes import UINT64
from strop.ir.loops import Array
from strop.ir.sizes import LARGEST_SYMBOL
from strop.runtime.choosing import best_here, names_of
from strop.runtime.file import open_programs, programs_from_bytes, programs_to_bytes, write_programs
from strop.runtime.state import State
from strop.runtime.state_plan import Pairs, StatePlan, plan_state
from strop.runtime.structured import as_tensors, from_tensors
from strop.runtime.tensor_info import TensorInfo, described
from strop.system.files import PathLike, refuse_to_replace
from strop.system.footprint import release_compiler_memory
from strop.targets import default_threads
from strop.targets.host import checked_threads
from strop.targets.lists import Targets

_LARGE_BYTES = 32 << 20  # of weights; to read so many takes longer than to give memory back


class Model:
    """A compiled model, from `strop.compile` or `strop.load`. It runs as an ONNX Runtime session does.

    Several threads may run it at once. A run is one native call that releases the GIL, and has its own activations and
    worker threads. The workers go to sleep within a millisecond after a run. On a CPU, the model also works in a forked
    child.

    You can pickle a model, for example to give it to a process pool. The copy has its own weights and threads. A pickle
    is only for the same version of Strop, so use `save` to keep a model.
    """

    _sources: Sequence[PathLike] = ()  # the ONNX file and its external data, which saving must not replace
    _left_out: Sequence[str] = ()  # the other targets of the file that it was loaded from

    def __init__(self, program: Program, threads: int, workspaces: object = None) -> None:
        manifest = program.manifest
        self._back_end = back_end_of(target_of(manifest))
        self._workspaces = workspaces or self._back_end.new_workspaces()
        self._program = program
        self._programs: Sequence[Program] = (program,)  # one for each target, the best first
        self._threads = threads
        self._inputs = dict(manifest.inputs)
        self._outputs = dict(manifest.outputs)
        self._signature = manifest.signature
        self._loaded_program = self._back_end.load(program, threads, self._workspaces)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy takes what a `.strop` file would hold, and loads its own code and threads."""
        state = {"_sources": self._sources, "_left_out": self._left_out}
        threads = self._threads if len(self._programs) == 1 else None  # each target has its own
        return _unpickled, (programs_to_bytes(self._programs), threads), state

    @property
    def threads(self) -> int:
        """The number of threads that a run may use."""
        return self._threads

    @property
    def target(self) -> str:
        """The target whose code runs. The name has extensions, as in `avx512-vnni`, only if the code needs them."""
        return self._back_end.target.full_name

    @property
    def targets(self) -> tuple[str, ...]:
        """The targets that saving and pickling keep, with the best first. A loaded model has only one."""
        return names_of([program.manifest for program in self._programs])

    @property
    def accuracy(self) -> Accuracy | None:
        """The tolerance and the precisions that it was compiled with, or `None` if it has neither."""
        return self._signature.accuracy

    def get_inputs(self) -> list[TensorInfo]:
        """Describe each input. An open dimension appears as its name, or as `None`."""
        tensors = (described(name, self._input_shapes[name], tensor) for name, tensor in self._inputs.items())
        return list(as_declared(tensors, self._signature.structured_inputs).values())

    @cached_property
    def _input_shapes(self) -> Mapping[str, DeclaredShape]:
        return self._program.manifest.input_shapes()

    def get_outputs(self) -> list[TensorInfo]:
        """Describe each output."""
        shapes = self._program.manifest.output_shapes()
        tensors = (described(name, shapes[name], tensor) for name, tensor in self._outputs.items())
        outputs = as_declared(tensors, self._signature.structured_outputs)
        return [outputs[name] for name in self._signature.outputs or outputs]

    def seed(self, seed: int | None) -> None:
        """Restart the model's random numbers. After the same seed, the same runs draw the same numbers.

        seed: A number from 0 to `2**64 - 1`. With `None` the system picks one, as it does when a model is loaded or
            unpickled.
        """
        if seed is not None and not (isinstance(seed, numbers.Integral) and 0 <= seed <= UINT64.max):
            raise InputError(f"{seed!r} cannot be a seed. Give a whole number from 0 to 2**64 - 1.")
        self._back_end.restart_draws(self._workspaces, None if seed is None else int(seed))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a `.strop` file, which `strop.load` reads. `strop.save_library` writes a C library."""
        refuse_to_replace(path, self._sources)
        write_programs(self._programs_to_save(), path)

    def _programs_to_save(self) -> Sequence[Program]:
        """Return a program for each target. A model that is compiled for each shape has none."""
        if self._left_out:
            warnings.warn(
                f"a loaded model has only the code for {self.target}, so {', '.join(self._left_out)} will be missing. "
                "To keep them, copy the .strop file, or give its path to save_library.",
                stacklevel=3,
            )
        return self._programs

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, ArrayLike], run_options: object = None
    ) -> list[Array]:
        """Run the model, and return a list of new arrays that belong to you.

        Inputs and outputs have the types that the model declares, float16 included. A sequence is a list of arrays, and
        an empty optional is `None`. Ctrl-C stops a run.

        output_names: The outputs to return, or `None` for all of them.
        input_feed: A NumPy array or a PyTorch tensor for each input's name, with any strides. Names, shapes and types
            are checked. A scalar input also takes the shape `[1]`. A weight that the model lists as an input is
            compiled in, and cannot be fed. An input that `outputs` has cut off is ignored.
        run_options: Any object with a `terminate` attribute, such as ONNX Runtime's `RunOptions`. If that is true, or
            another thread sets it during the run, the run raises `StoppedError`.

        When you drop an output of 32 MiB or more and all its views, the model keeps that memory for the next run. It
        keeps at most one block for each output. The caches of a language model share one such block, whatever their
        size.
        """
        if not output_names:
            if not self._signature.outputs:
                return self._loaded_program.run(input_feed, run_options)
            output_names = self._signature.outputs
        if isinstance(output_names, str):
            raise InputError(f"output names must be a list. Pass [{output_names!r}], or None for all outputs.")
        for name in output_names:
            if name not in (self._signature.outputs or self._outputs):
                known = Listing(f"{x.name!r} ({x.dtype}{shape_text(x.shape, ',')})" for x in self.get_outputs())
                raise InputError(f"the model has no output {name!r}. Choose from {known}.").quoting(known)
        if self._signature.structured_inputs:
            input_feed = as_tensors(input_feed, self._signature.structured_inputs, self._input_shapes)
        tensors = dict(zip(self._outputs, self._loaded_program.run(input_feed, run_options)))
        outputs = from_tensors(tensors, self._signature.structured_outputs)
        if len(set(output_names)) < len(output_names):  # writing to one must not change its twin
            return [deepcopy(outputs[name]) for name in output_names]
        return [outputs[name] for name in output_names]

    def new_state(
        self, pairs: Pairs | None = None, *, initial: Mapping[str, ArrayLike] | None = None, room: int | None = None
    ) -> State:
        """Return an empty `State`, which feeds some outputs of each run to the next run.

        See docs/explanation/language.md.

        pairs: For each input with an unusual name, the output that replaces it. Usual pairs, such as
            `past_key_values.0.key` and `present.0.key`, are found without it. Pair an input with `None` to feed it
            yourself.
        initial: The first values of some of those inputs. The others start empty, or as zeros.
        room: The number of positions to set memory aside for. The state may grow beyond it.
        """
        if room is not None and not (isinstance(room, numbers.Integral) and 1 <= room <= LARGEST_SYMBOL):
            raise InputError(f"room must be a whole number of positions from 1 to {LARGEST_SYMBOL:,}, not {room!r}.")
        plan = self._usual_plan if pairs is None else self._state_plan(pairs)
        if not plan.pairs:
            raise InputError(
                "the model has no input that is known to take an output of the run before. "
                "Name them, as in new_state({'memory': 'next_memory'})."
            )
        return State(self, plan, {} if initial is None else initial, int(room or 0))

    @cached_property
    def _usual_plan(self) -> StatePlan:
        return self._state_plan(None)

    def _state_plan(self, pairs: Pairs | None) -> StatePlan:
        manifest = self._program.manifest
        inputs, outputs = self.get_inputs(), self.get_outputs()
        return plan_state(inputs, outputs, manifest.sizes, manifest.caches, pairs, manifest.cut_outputs)

    def _caches_in_place(self, room: int) -> CachesInPlace | None:
        if self._signature.outputs:  # then the program's tensors are not simply the model's
            return None
        return self._back_end.caches_in_place(self._program, self._loaded_program, room)


def model_of(programs: Sequence[Program], threads: int | None = None) -> Model:
    """Return a model that keeps all the programs, and runs the best that it can. If there is none, a run is refused."""
    chosen = programs[0]
    if len(programs) > 1:
        with suppress(InputError):
            chosen = best_here([program.manifest for program in programs], programs.__getitem__)
    model = Model(chosen, threads or chosen.manifest.threads)
    model._programs = programs
    return model


def _unpickled(data: bytes, threads: int | None) -> Model:
    return model_of(programs_from_bytes(data), threads)


def as_declared(tensors: Iterable[TensorInfo], entries: Iterable[Structured]) -> dict[str, TensorInfo]:
    """Return a program's inputs or outputs by name, with each sequence or optional in the place of its tensors."""
    owners = {name: entry for entry in entries for name in (entry.name, *entry.tensors)}
    declared: dict[str, TensorInfo] = {}
    for tensor in tensors:
        entry = owners.get(tensor.name)
        if entry is None:
            declared[tensor.name] = tensor
        elif entry.name not in declared:
            shape = list(entry.shape or ()) if entry.is_sequence or entry.rank_varies else tensor.shape
            declared[entry.name] = TensorInfo(entry.name, shape, str(entry.dtype), entry.is_sequence, entry.is_optional)
    return declared


def load(path: PathLike, *, threads: int | None = None, target: Targets = None) -> Model:
    """Load a model from a `.strop` file. The file holds native code, so trust it as you would a program.

    If the file has several targets, only the best one that this machine runs is read.

    Example:
        model = strop.load("tiny.strop")
        print([(x.name, x.shape) for x in model.get_inputs()])

    threads: The number of threads. By default it is the number that the model was compiled for, as far as this machine
        has them.
    target: The target to take, or a list to choose from. For a GPU it may name the device, such as `"opencl:1"`. By
        default Strop takes a GPU like the one that the model was compiled for.
    """
    with open_programs(path) as stored:
        program = best_here(stored.manifests, stored.read, target, stored.name)
    model = Model(program, checked_threads(threads, min(program.manifest.threads, default_threads())))
    if len(stored.manifests) > 1 and not target:
        model._left_out = [name for name in names_of(stored.manifests) if name not in model.targets]
    if program.weights.nbytes >= _LARGE_BYTES:
        release_compiler_memory()  # LLVM has only linked the code
    return model


def repeat_draws(model: Model) -> None:
    """Have every run draw the same random numbers, which any other program of the same graph then draws too."""
    model._back_end.restart_draws(model._workspaces, 0, is_repeated=True)


def time_kernels(model: Model, feeds: Mapping[str, ArrayLike]) -> Array:
    """Run once, and return the seconds that each kernel took."""
    return model._loaded_program.time_kernels(feeds)
