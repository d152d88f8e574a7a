"""A program that lives on a GPU. A run is its uploads, one batch of commands, and its downloads."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from itertools import accumulate, pairwise
from weakref import WeakKeyDictionary

import numpy as np

from strop.codegen.gpu.shader import stages_of
from strop.errors import UnsupportedError
from strop.ir.loops import ALIGNMENT, Array
from strop.codegen.gpu.drivers.driver import Batch, Dispatch, Driver, Kernel, KernelRefused, Memory
from strop.codegen.gpu.drivers.opening import driver_of
from strop.codegen.gpu.regions import Region, Span, borrowed_weights, pieces, tensors_in, uploaded
from strop.codegen.program import ARENA, FIRST_INPUT, WEIGHTS, Call, Program
from strop.targets import Target

_CHECKS = "checks"  # share a buffer, so that one download reads them all


class Activations:
    """Buffers for the runs of one model, or of all the shapes of one. They grow to fit each program."""

    def __init__(self) -> None:
        self.buffers: dict[Hashable, Memory] = {}
        self.batches: WeakKeyDictionary[Resident, Batch] = WeakKeyDictionary()
        self._sizes: dict[Hashable, int] = {}

    def reserve(self, driver: Driver, key: Hashable, nbytes: int) -> Memory:
        if self._sizes.get(key, -1) < nbytes:
            self.batches.clear()  # they would go on using the buffer that is replaced
            self.buffers[key], self._sizes[key] = driver.allocate(nbytes), nbytes
        return self.buffers[key]


class Resident:
    def __init__(self, program: Program, target: Target, activations: Activations) -> None:
        assert target.gpu
        self._manifest, self._activations, self._driver = program.manifest, activations, driver_of(target)
        self._tensors = [tensor for _, tensor in (*program.manifest.inputs, *program.manifest.outputs)]
        texts = {launch.name: x.decode() for x in program.objects for launch, _ in stages_of(x.decode())}
        self._kernels = [self._compiled(x, texts[x.stages[0][0]]) if x.stages else [] for x in self._manifest.calls]
        used = self._spans_in_use()
        self._arena = pieces(used[ARENA], target.gpu.buffer_bytes)
        weights = tensors_in(used[WEIGHTS])  # each has a buffer of its own, so that their bindings do not overlap
        sizes = [*(end - start for start, end in (*self._arena, *weights)), *(x.nbytes for x in self._tensors)]
        if max(sizes, default=0) > target.gpu.buffer_bytes:
            raise UnsupportedError(
                f"the model needs a buffer of {max(sizes):,} bytes, and {target.gpu.name} allows "
                f"{target.gpu.buffer_bytes:,}. Compile it for that device, with smaller shapes if need be."
            )
        with self._driver.turn():
            self._nothing = self._driver.allocate(0)
            self._weights = (
                borrowed_weights(self._driver, program)
                if program.borrowed
                else Region((start, uploaded(self._driver, program.weights[start:end])) for start, end in weights)
            )
            self._batch()

    def _compiled(self, call: Call, text: str) -> list[Kernel]:
        try:
            with self._driver.failures():
                return self._driver.compiled(text)
        except KernelRefused as error:
            remedy = "Compile the model for this device, or choose another --target"
            raise KernelRefused(f"{call.name} cannot run, because {error}\n{remedy}.") from None

    def _spans_in_use(self) -> dict[int, list[Span]]:
        used = defaultdict(list)
        for call, kernels in zip(self._manifest.calls, self._kernels):
            for reach in (reach for kernel in kernels for reach in kernel.launch.arguments if reach.length):
                region, offset = call.arguments[reach.argument]
                used[region].append(Span(offset - reach.before, offset - reach.before + reach.length))
        return used

    def _regions(self) -> list[Region]:
        def reserved(key: Hashable, nbytes: int) -> Memory:
            return self._activations.reserve(self._driver, key, nbytes)

        arena = Region((start, reserved((ARENA, at), end - start)) for at, (start, end) in enumerate(self._arena))
        tensors = [Region([(0, reserved(at, x.nbytes))]) for at, x in enumerate(self._tensors, FIRST_INPUT)]
        checks = reserved(_CHECKS, ALIGNMENT * len(self._manifest.checks))
        places = range(len(self._manifest.checks))
        return [self._weights, arena, *tensors, *(Region([(-ALIGNMENT * at, checks)]) for at in places)]

    def _batch(self) -> Batch:
        if self not in self._activations.batches:
            regions, dispatches = self._regions(), []
            for call, kernels in zip(self._manifest.calls, self._kernels):
                for kernel in kernels:
                    reached = {reach.argument for reach in kernel.launch.arguments if reach.length}
                    arguments = [
                        regions[region].locate(offset) if at in reached else (self._nothing, 0)
                        for at, (region, offset) in enumerate(call.arguments)
                    ]
                    dispatches.append(Dispatch(kernel, arguments))
            self._activations.batches[self] = self._driver.batch(dispatches)
        return self._activations.batches[self]

    def _fed(self, inputs: Sequence[Array]) -> Batch:
        batch = self._batch()
        for region, array in enumerate(inputs, FIRST_INPUT):
            self._driver.write(self._activations.buffers[region], 0, array)
        return batch

    def run(self, inputs: Sequence[Array]) -> tuple[list[Array], list[str]]:
        """The outputs, and the messages of the checks that failed."""
        outputs = [np.empty(tensor.shape, tensor.dtype) for _, tensor in self._manifest.outputs]
        checks = np.empty((len(self._manifest.checks), ALIGNMENT), np.uint8)
        with self._driver.turn():
            self._fed(inputs).submit()
            for key, array in (*enumerate(outputs, FIRST_INPUT + len(inputs)), (_CHECKS, checks)):
                self._driver.read(self._activations.buffers[key], 0, array)
        return outputs, [message for message, failed in zip(self._manifest.checks, checks[:, 0]) if failed]

    def time_kernels(self, inputs: Sequence[Array]) -> Array:
        with self._driver.turn():
            seconds = self._fed(inputs).time()
        return np.array([seconds[a:b].sum() for a, b in pairwise(accumulate(map(len, self._kernels), initial=0))])
