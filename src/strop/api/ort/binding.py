"""`IOBinding`: inputs and outputs that are named once, for any number of runs."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from strop.api.ort import errors
from strop.api.ort.runner import Runner
from strop.api.ort.values import array_at, array_of, copy_into, misuse, require_cpu, value_of
from strop.errors import Listing, StropError
from strop.ir.loops import Array


class IOBinding:
    """Each run reads the inputs' memory as it is then, and copies its results into the outputs that have memory."""

    def __init__(self, session: Any) -> None:
        self._runner: Runner = session._sess
        self._inputs: dict[str, Any] = {}  # arrays and values
        self._outputs: dict[str, Any] = {}  # the same, or None where each run allocates
        self._results: dict[str, Array] = {}  # of the last run, for those that it allocated

    def bind_cpu_input(self, name: str, arr_on_cpu: Array) -> None:
        known = [arg.name for arg in (*self._runner.inputs, *self._runner.defaults)]
        if name not in known:
            raise misuse(f"the model has no input {name!r}. Choose from {Listing(map(repr, known))}.")
        self._inputs[name] = arr_on_cpu

    def bind_input(
        self, name: str, device_type: str, device_id: int, element_type: Any, shape: Sequence[int], buffer_ptr: int
    ) -> None:
        require_cpu(device_type)
        self.bind_cpu_input(name, array_at(buffer_ptr, element_type, shape))

    def bind_ortvalue_input(self, name: str, ortvalue: Any) -> None:
        require_cpu(ortvalue.device_name())
        self.bind_cpu_input(name, ortvalue)

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        require_cpu(device_type)
        if buffer_ptr is None:
            self._bind_output(name, None)
        elif element_type is None or shape is None:
            raise ValueError("an output with a buffer_ptr needs its element_type and its shape too.")
        else:
            self._bind_output(name, array_at(buffer_ptr, element_type, shape))

    def bind_ortvalue_output(self, name: str, ortvalue: Any) -> None:
        require_cpu(ortvalue.device_name())
        self._bind_output(name, ortvalue)

    def _bind_output(self, name: str, memory: Any) -> None:
        self._outputs[name] = memory
        self._results.pop(name, None)

    def get_outputs(self) -> list[Any]:
        """Return a value for each output, in the order in which they were bound."""
        return [value_of(held) if isinstance(held, np.ndarray) else held for held in self._held_outputs()]

    def copy_outputs_to_cpu(self) -> list[Array]:
        return [array_of(held).copy() for held in self._held_outputs()]

    def _held_outputs(self) -> list[Any]:
        held = [self._results.get(name, memory) for name, memory in self._outputs.items()]
        if any(memory is None for memory in held):
            raise misuse("the outputs have no values yet. Call run_with_iobinding first.")
        return held

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._outputs.clear()
        self._results.clear()

    def synchronize_inputs(self) -> None:
        """The processor's memory is always up to date."""

    def synchronize_outputs(self) -> None:
        """A run has written its outputs when it returns."""

    def _run(self, run_options: object) -> None:
        if not self._outputs:
            raise misuse("no output is bound. Call bind_output for each that you need.")
        feeds = {name: array_of(value) for name, value in self._inputs.items()}
        try:
            results = self._runner.run(list(self._outputs), feeds, run_options)
        except StropError as error:
            raise errors.also(RuntimeError, error) from None
        for (name, memory), result in zip(self._outputs.items(), results):
            if memory is None:
                self._results[name] = result
            else:
                copy_into(array_of(memory), result, name)
