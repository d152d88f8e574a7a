"""How the estimates see many threads."""

import pytest

from strop.graph.task import Operand, Task, Variant
from strop.ir.tensor import TensorType
from strop.ops.matmul import MatMul
from strop.targets import resolve_target
from strop.templates import Workload, cost

MICROSECOND = cost.CYCLES_PER_SECOND * 1e-6


def workload_on(threads):
    task = Task(MatMul(), (TensorType((8, 8)), TensorType((8, 8))))
    variant = Variant(task, tuple(map(Operand.dense, task.inputs)), Operand.dense(task.output))
    return Workload(variant, resolve_target("avx2"), threads, cold=True)


@pytest.mark.parametrize("pool", [3, 4, 6, 16, 24, 64, 200])
def test_more_work_gets_more_threads_and_no_count_loses_to_one(pool):
    amounts = [1.2**power for power in range(110)]
    counts = [cost.best_threads(cycles, pool) for cycles in amounts]
    assert counts == sorted(counts)
    assert (counts[0], counts[-1]) == (1, pool)
    for cycles, threads in zip(amounts, counts):
        if threads > 1:
            assert 2 * MICROSECOND < cost.barrier(threads, pool) < cycles - cycles / threads


def test_threads_without_an_item_gain_nothing():
    cycles = 1000 * MICROSECOND
    assert cost.on_threads(workload_on(64), cycles, 4) == cost.on_threads(workload_on(4), cycles, 4) > cycles / 4
    assert cost.on_threads(workload_on(16), cycles, 17) > 1.8 * cost.on_threads(workload_on(16), cycles, 16)


@pytest.mark.parametrize("threads", [8, 16, 64])
def test_all_threads_together_read_at_most_100_gigabytes_a_second(threads):
    workload = workload_on(threads)
    elements = 25e9
    for cycles in (cost.first_fetch(workload, elements), cost.fetch(workload, elements, elements)):
        assert cost.on_threads(workload, cycles, 100 * threads) == pytest.approx(cost.CYCLES_PER_SECOND, rel=0.01)
