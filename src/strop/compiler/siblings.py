"""Find the kernels that can run in one launch, with no barrier between them.

*Siblings* are neighbouring kernels that have the same code and do not need one another's results, such as the products
that make an attention layer's queries, keys and values. On many threads, one launch for all of them saves barriers.
Each thread also gets a longer run of one sibling's items, and so starts less often with a cold cache.
"""

from collections.abc import Sequence
from dataclasses import replace

from strop.codegen.kernel import BuiltKernel
from strop.graph.kernels import Kernel
from strop.ir.host import SIBLING_SCRATCH_BYTES

_MOST_SIBLINGS = 8  # their inputs and outputs all take memory at the same time


def first_siblings(kernels: Sequence[Kernel], codes: Sequence[BuiltKernel]) -> list[int]:
    """Return, for each kernel, the number of the first kernel of its launch. For most, that is their own."""
    firsts: list[int] = []
    for number, (kernel, code) in enumerate(zip(kernels, codes, strict=True)):
        earlier = kernels[firsts[-1] : number] if firsts else ()
        is_one_stage = len(code.stages) == 1 and not code.rounds and code.shared_bytes == 0
        has_room = 0 < len(earlier) < _MOST_SIBLINGS
        joins = is_one_stage and has_room and all(_are_siblings(other, kernel) for other in earlier)
        firsts.append(firsts[-1] if joins else number)
    return firsts


def with_sibling_scratch(codes: Sequence[BuiltKernel], firsts: Sequence[int]) -> list[BuiltKernel]:
    """Give the first kernel of each shared launch the private scratch that the whole launch needs."""
    leaders = {first for number, first in enumerate(firsts) if first < number}
    return [
        replace(code, private_bytes=code.private_bytes + SIBLING_SCRATCH_BYTES) if number in leaders else code
        for number, code in enumerate(codes)
    ]


def _are_siblings(first: Kernel, second: Kernel) -> bool:
    is_alike = (first.segment, first.variant, first.symbols) == (second.segment, second.variant, second.symbols)
    return is_alike and _is_independent(first, second) and _is_independent(second, first)


def _is_independent(writer: Kernel, other: Kernel) -> bool:
    """Only a plain activation is sure to share no memory with another tensor. An output may be a cache in place."""
    written = writer.output.storage
    is_plain = written.role == "activation" and written.overlay is None
    return is_plain and all(place.storage is not written for place in (*other.inputs, other.output))
