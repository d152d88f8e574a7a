"""The buffers in which candidates are verified."""

import numpy as np

from strop.codegen.guarded import GuardedTensor
from strop.graph.task import Operand


def test_a_reversed_operand_lies_inside_its_buffer():
    buffer = GuardedTensor(Operand((2, 3), "float32", (3, -1)))
    buffer.write(np.arange(6, dtype=np.float32).reshape(2, 3))
    assert buffer.bytes.view(np.float32).tolist() == [2, 1, 0, 5, 4, 3]
    assert buffer.address == buffer.array.ctypes.data and not buffer.is_overrun()
