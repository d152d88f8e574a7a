"""The dot instructions of each target: what multiplies two operands and adds the products into a vector of sums.

The register tile, the packing of its weights and its estimate all read this table. To use another instruction, add its
row here, and say how LLVM spells it in `codegen/cpu/dots.py`.
"""

from dataclasses import dataclass

from strop.ir.dtypes import FLOAT32, INT8, INT32, UINT8, DType


@dataclass(frozen=True)
class Dot:
    """One instruction. With `n` for `products`, it computes in each lane `i`:

    sums[i] += left[n * i] * right[n * i] + ... + left[n * i + n - 1] * right[n * i + n - 1]

    The `n` elements that one lane takes from an operand are called a word.
    """

    name: str
    left: DType  # in a register tile, the inputs
    right: DType  # and the weights
    accumulator: DType
    products: int
    architecture: str | None = None  # None for any
    needs: frozenset[str] = frozenset()  # features of the target
    per_cycle: float = 2  # instructions that a typical core starts
    latency: float = 4  # cycles until the sums can be added to again
    by_lane: bool = False  # whether all lanes can share one word of `left`, picked from any lane of a register
    temporaries: int = 0  # registers that it needs besides its operands
    # If set, it multiplies matrices in registers of their own. Each has this many rows, and a row is one vector.
    rows: int = 0


MULTIPLY_THEN_ADD = Dot("multiply_then_add", FLOAT32, FLOAT32, FLOAT32, products=1, temporaries=1)

# A target uses the first row that it can run for the operands' types. Templates are chosen before the target is known,
# so each pair of types ends with a row that runs everywhere.
DOTS = [
    Dot("fma", FLOAT32, FLOAT32, FLOAT32, products=1, architecture="x86_64", needs=frozenset({"fma"})),
    Dot("fma", FLOAT32, FLOAT32, FLOAT32, products=1, architecture="aarch64", by_lane=True),
    Dot("fma", FLOAT32, FLOAT32, FLOAT32, products=1, architecture="gpu"),
    MULTIPLY_THEN_ADD,
    Dot("tdpbusd", UINT8, INT8, INT32, 4, "x86_64", frozenset({"amx-tile", "amx-int8"}), per_cycle=1 / 16, rows=16),
    Dot("vnni", UINT8, INT8, INT32, products=4, architecture="x86_64", needs=frozenset({"avx512vnni"}), latency=5),
    Dot("widening", UINT8, INT8, INT32, products=4, per_cycle=0.25, latency=1, temporaries=4),
]
