"""A program that is loaded on a GPU. A run is its uploads, one batch of commands, and its downloads."""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from itertools import accumulate, pairwise
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import ArrayLike

from strop.codegen.feeds import checked_feeds
from strop.codegen.gpu.drivers.driver import Batch, CompiledStage, Dispatch, Driver, KernelRefused, Memory
from strop.codegen.gpu.regions import ByteRange, Region, borrowed_weights, pieces, tensors_in, uploaded
from strop.codegen.gpu.shader import stages_of
from strop.codegen.interface import raise_if_terminated
from strop.codegen.program import ARENA, FIRST_INPUT, WEIGHTS, KernelCall, Program
from strop.errors import InputError, UnsupportedError
from strop.ir.loops import ALIGNMENT, Array
from strop.targets.gpu import Gpu

_CHECKS = "checks"  # the key of the buffer that all checks share, so that one download reads them


class Activations:
    """Buffers for the runs of one model, or of all the shapes of one. They grow to fit each program."""

    def __init__(self) -> None:
        self.buffers: dict[Hashable, Memory] = {}
        self.batches: WeakKeyDictionary[GpuProgram, Batch] = WeakKeyDictionary()  # commands bound to these buffers
        self._sizes: dict[Hashable, int] = {}

    def reserve(self, driver: Driver, key: Hashable, nbytes: int) -> Memory:
        """Return the buffer with that key, which then has at least that many bytes."""
        if key not in self._sizes or self._sizes[key] < nbytes:
            self.batches.clear()  # they would go on using the buffer that is replaced
            self.buffers[key] = driver.allocate(nbytes)
            self._sizes[key] = nbytes
        return self.buffers[key]


class GpuProgram:
    """A GPU's `LoadedProgram`."""

    def __init__(self, program: Program, gpu: Gpu, driver: Driver, activations: Activations) -> None:
        self._manifest = program.manifest
        self._driver = driver
        self._activations = activations
        self._inputs = dict(self._manifest.inputs)
        self._tensors = [tensor for _, tensor in (*self._manifest.inputs, *self._manifest.outputs)]
        texts = [code.decode() for code in program.objects]
        text_by_symbol = {launch.name: text for text in texts for launch, _ in stages_of(text)}
        self._stages_by_call = [self._compiled(call, text_by_symbol) for call in self._manifest.calls]

        used = self._ranges_in_use()
        self._arena = pieces(used[ARENA], gpu.buffer_bytes)
        weights = tensors_in(used[WEIGHTS])  # each has a buffer of its own, so that their bindings do not overlap
        self._check_sizes([*self._arena, *weights], gpu)
        with driver.turn():
            self._empty_buffer = driver.allocate(0)
            if program.borrowed:
                self._weights = borrowed_weights(driver, program)
            else:
                self._weights = Region((start, uploaded(driver, program.weights[start:end])) for start, end in weights)
            self._batch()

    def run(self, feeds: Mapping[str, ArrayLike], run_options: object = None, is_checked: bool = True) -> list[Array]:
        raise_if_terminated(run_options)
        inputs = checked_feeds(feeds, self._inputs, self._manifest.signature)
        outputs = [np.empty(tensor.shape, tensor.dtype) for _, tensor in self._manifest.outputs]
        checks = np.empty((len(self._manifest.checks), ALIGNMENT), np.uint8)
        buffers = self._activations.buffers
        with self._driver.turn():
            self._upload(inputs).submit()
            for region, array in enumerate(outputs, FIRST_INPUT + len(inputs)):
                self._driver.read(buffers[region], 0, array)
            self._driver.read(buffers[_CHECKS], 0, checks)
        for message, has_failed in zip(self._manifest.checks, checks[:, 0]):
            if has_failed and is_checked:
                raise InputError(f"{message}.")
        return outputs

    def time_kernels(self, feeds: Mapping[str, ArrayLike]) -> Array:
        inputs = checked_feeds(feeds, self._inputs, self._manifest.signature)
        with self._driver.turn():
            seconds_by_stage = self._upload(inputs).time()
        boundaries = accumulate(map(len, self._stages_by_call), initial=0)
        return np.array([seconds_by_stage[first:end].sum() for first, end in pairwise(boundaries)])

    def _compiled(self, call: KernelCall, text_by_symbol: Mapping[str, str]) -> list[CompiledStage]:
        if not call.stages:
            return []
        first_symbol, _ = call.stages[0]
        try:
            with self._driver.failures():
                return self._driver.compiled(text_by_symbol[first_symbol])
        except KernelRefused as error:
            remedy = "Compile the model for this device, or choose another --target"
            raise KernelRefused(f"{call.name} cannot run, because {error}\n{remedy}.") from None

    def _ranges_in_use(self) -> dict[int, list[ByteRange]]:
        """Return, by region, the bytes that some stage may touch."""
        used = defaultdict(list)
        for call, stages in zip(self._manifest.calls, self._stages_by_call):
            for stage in stages:
                for reach in stage.launch.arguments:
                    if reach.length:
                        region, offset = call.arguments[reach.argument]
                        start = offset - reach.before
                        used[region].append(ByteRange(start, start + reach.length))
        return used

    def _check_sizes(self, ranges: Sequence[ByteRange], gpu: Gpu) -> None:
        sizes = [end - start for start, end in ranges] + [tensor.nbytes for tensor in self._tensors]
        if max(sizes, default=0) > gpu.buffer_bytes:
            raise UnsupportedError(
                f"the model needs a buffer of {max(sizes):,} bytes, and {gpu.name} allows "
                f"{gpu.buffer_bytes:,}. Compile it for that device, with smaller shapes if need be."
            )

    def _regions(self) -> list[Region]:
        """Return the memory of each region, in the order in which `program` numbers them."""

        def reserve(key: Hashable, nbytes: int) -> Memory:
            return self._activations.reserve(self._driver, key, nbytes)

        arena = Region((start, reserve((ARENA, n), end - start)) for n, (start, end) in enumerate(self._arena))
        regions = [self._weights, arena]
        for region, tensor in enumerate(self._tensors, FIRST_INPUT):
            regions.append(Region([(0, reserve(region, tensor.nbytes))]))
        checks = reserve(_CHECKS, ALIGNMENT * len(self._manifest.checks))
        for number in range(len(self._manifest.checks)):
            regions.append(Region([(-ALIGNMENT * number, checks)]))  # the buffer starts before this check's byte
        return regions

    def _batch(self) -> Batch:
        """Return the commands of one run. They are recorded again whenever a buffer has been replaced."""
        if self not in self._activations.batches:
            regions = self._regions()
            dispatches = [
                self._dispatch(call, stage, regions)
                for call, stages in zip(self._manifest.calls, self._stages_by_call)
                for stage in stages
            ]
            self._activations.batches[self] = self._driver.batch(dispatches)
        return self._activations.batches[self]

    def _dispatch(self, call: KernelCall, stage: CompiledStage, regions: Sequence[Region]) -> Dispatch:
        touched = {reach.argument for reach in stage.launch.arguments if reach.length}
        arguments = [
            regions[region].locate(offset) if position in touched else (self._empty_buffer, 0)
            for position, (region, offset) in enumerate(call.arguments)
        ]
        return Dispatch(stage, arguments)

    def _upload(self, inputs: Sequence[Array]) -> Batch:
        """Write the inputs to the device, and return the commands that use them."""
        batch = self._batch()
        for region, array in enumerate(inputs, FIRST_INPUT):
            self._driver.write(self._activations.buffers[region], 0, array)
        return batch
