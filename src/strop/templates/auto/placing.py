"""Give the named memory of a flattened kernel its addresses."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from math import prod

from strop.ir.builder import KernelBuilder
from strop.ir.expr import Expr, constant
from strop.ir.loops import Load, Pointer, View, unfolded
from strop.ir.rewrite import rewrite
from strop.ir.sizes import greatest
from strop.templates.auto.flatten import FlatKernel
from strop.templates.auto.nest import Nest, Recurrence, extent
from strop.templates.operands import Operands, is_quantized


def placed_nests(k: KernelBuilder, io: Operands, kernel: FlatKernel) -> Iterator[tuple[Nest, Nest]]:
    """Yield each nest, inside the loops of its recurrences, and the same nest with addresses in the place of names.

    Constants keep their names, since the nest that reads one also decides how it is packed.
    """
    views = (*io.inputs, io.output)
    addresses = {name: view.start for name, view in zip(kernel.operands, views) if name not in kernel.constants}
    for name, tensor in kernel.scratch.items():
        addresses[name] = k.scratch(name.name, tensor.size, "shared", tensor.dtype)
    for name, view in kernel.maybe_empty.items():
        addresses[name] = _readable(k, addresses[view.start.base], view)
    return _placed(k, kernel.body, addresses, {}, is_quantized(io.variant))


def _readable(k: KernelBuilder, start: Pointer, view: View) -> Pointer:
    """Return `start` or, in a run in which the view is empty, scratch in which any clamped index can be read.

    So the loops need no test. In all other runs the scratch has no size.
    """
    size = prod(view.shape)
    shape, strides = unfolded(view.shape, view.strides, view.block)
    # An index that is clamped to an empty axis is -1, and a stride may have either sign.
    farthest = sum((length + 1) * abs(stride) for length, stride in zip(shape, strides)) + 1
    margin = farthest * greatest(1 - size, 0)
    unused = k.scratch("unused", 2 * margin, "shared", start.dtype)
    return start.only_if(constant(size) > 0, unused + margin)


def _placed(
    k: KernelBuilder,
    body: Sequence[Nest | Recurrence],
    addresses: Mapping[Expr, Pointer],
    times: Mapping[Expr, Expr],
    has_parameters: bool,
) -> Iterator[tuple[Nest, Nest]]:
    """`times` holds the loop variable of each recurrence that is around `body`.

    With `has_parameters`, scalar inputs such as scales are read before the loops.
    """

    def place(node: Expr) -> Expr | None:
        if isinstance(node, Load):
            if node.base not in addresses:
                return None
            pointer = addresses[node.base] + node.offset
            return k.parameter(pointer) if has_parameters else pointer.load()
        return times.get(node) if times else None

    for part in body:
        if isinstance(part, Recurrence):
            for time in k.sequence(extent(part.time)):
                yield from _placed(k, part.body, addresses, {**times, part.time: time}, has_parameters)
        else:
            nest = part.mapped(lambda expr: rewrite(expr, place))
            yield part, replace(nest, destination=addresses[nest.destination.base] + nest.destination.offset)
