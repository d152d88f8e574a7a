"""Attention and its weights for one query of each head at a time, as in a step of a decoder."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from math import prod
from typing import Any, ClassVar

from strop.graph.task import Variant
from strop.ir.builder import KernelBuilder
from strop.ir.loops import ceil_div
from strop.ir.sizes import is_open, maybe
from strop.ops.attention import Attention, AttentionWeights
from strop.templates import cost, fitted
from strop.templates.cpu.single_query_kernel import (
    JOINED_TOGETHER,
    emit_single_queries,
    has_few_queries,
    heads_in_group,
    most_queries,
    part_count,
)
from strop.templates.cpu.visible_keys import VisibleKeys
from strop.templates.operands import Operands, has_plain_dot
from strop.templates.template import Template, Workload, knob

_SUM_OF_LANES = 2  # cycles for each key


def is_attention(variant: Variant, op: type[Attention | AttentionWeights]) -> bool:
    if not isinstance(variant.task.op, op) or variant.has_blocks:
        return False
    inputs = variant.task.inputs
    return has_plain_dot(inputs[0].dtype) and all(x.size for x in inputs)


def key_items_knob() -> Any:
    """Declare the knob `key_items`, for each template that holds the code for a few queries."""
    meaning = "work items that a few queries reach by splitting their keys; 0 for pairs of parts"
    return knob(_key_items, meaning, least=0, default=0)


def _key_items(workload: Workload) -> list[int]:
    variant = workload.kernel_variant
    may_split = isinstance(variant.task.op, Attention) and maybe(has_few_queries(variant, workload.target) > 0)
    if not cost.has_many_threads(workload) or not may_split:
        return [0]
    return [0, workload.threads // 2, workload.threads]


@dataclass(frozen=True)
class SingleQuery(Template):
    """Attention, or its weights, for one query at a time. A group of heads that share their keys and values reads
    those once and in place, so it is limited by memory alone. The keys are split into parts, for several threads.

    for each query (parallel): find the keys that its mask leaves visible
    for each group of heads, query and part of those keys (parallel):
        for each vector of keys: multiply each key by all the heads, then scale and mask
        for each head: find the largest score, turn the scores into powers, and sum them
        for each panel of the values' columns and tile of heads: multiply
    for each head and query (parallel): join the parts, divide by the sum, finish and store
    """

    template: ClassVar[str] = "single_query"
    handles_open_sizes: ClassVar[bool] = True

    key_items: int = key_items_knob()

    @classmethod
    def applies(cls, variant: Variant) -> bool:
        return is_attention(variant, Attention) or is_attention(variant, AttentionWeights)

    def emit(self, k: KernelBuilder, io: Operands) -> None:
        emit_single_queries(k, io, VisibleKeys(k, io), self.key_items)

    def estimate(self, workload: Workload) -> float:
        task = workload.task
        lanes = workload.target.lanes
        depth, keys = task.inputs[1].shape[-2:]
        columns = task.output.shape[-1] if isinstance(task.op, Attention) else 0
        elements = keys * (depth + columns)
        vectors = keys * (ceil_div(depth, lanes) + ceil_div(columns, lanes))
        group = heads_in_group(workload.variant)
        parts = part_count(workload.variant, workload.target, self.key_items)
        one_head = vectors + keys * _SUM_OF_LANES + ceil_div(keys, lanes) * fitted.SOFTMAX_VECTOR
        one_group = group * (one_head + parts * fitted.WORK_ITEM) + cost.fetch(workload, elements, elements)
        groups = prod(task.output.shape[:-1]) // group
        cycles = cost.on_threads(workload, groups * one_group, groups * parts)
        if cost.has_many_threads(workload):  # one thread joins the parts, while all the others wait
            joined_parts = min(groups, JOINED_TOGETHER) * group * parts
            cycles += joined_parts * (fitted.JOINED_PART + cost.exchange(workload, columns))
        # More queries read the same keys again and again, which the other templates avoid.
        return cycles * ceil_div(task.output.shape[-2], most_queries(workload.target))


@contextmanager
def unless_few_queries(k: KernelBuilder, io: Operands, visible: VisibleKeys, key_items: int = 0) -> Iterator[None]:
    """If the number of queries is open, run `SingleQuery` for a few, and the block's stages only for more.

    One kernel serves both a decoder's prompt and its steps, whichever of them its schedule was chosen for.
    """
    has_few = has_few_queries(io.variant, io.target) if is_open(io.output.shape[-2]) else 0
    if has_few != 0:
        with k.stages_if(has_few):
            emit_single_queries(k, io, visible, key_items)
    with k.stages_if(1 - has_few):
        yield


def takes_single_queries(workload: Workload) -> bool:
    """Whether `unless_few_queries` runs `SingleQuery` at one point of an open workload."""
    has_open_queries = is_open(workload.kernel_variant.output.shape[-2])
    return has_open_queries and workload.task.output.shape[-2] <= most_queries(workload.target)
