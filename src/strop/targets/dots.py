"""The dot instructions of each target: what multiplies two operands and adds the products into a vector of sums.

The register tile, the packing of its weights and its estimate all read this table. To use another instruction, add its
row here, and say how LLVM spells it in `codegen/cpu/dots.py`.
"""

from dataclasses import dataclass, replace

from strop.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32, INT8, INT16, INT32, UINT8, DType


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
    # If the instruction itself takes another type than `left`. A register tile converts each input to that type once,
    # and uses the row for two operands of it, which must have as many products.
    inputs_as: DType | None = None
    # With 2, a register tile uses `expr.block_dot`. One of those has as many products as one dot.
    rows_at_once: int = 1
    # If set, the instruction itself sums in the operands' type, with a lane for each product. A register tile keeps
    # such sums for at most this many words, and then adds them to those of type `accumulator`.
    burst: int = 0


MULTIPLY_THEN_ADD = Dot("multiply_then_add", FLOAT32, FLOAT32, FLOAT32, products=1, temporaries=1)

_BYTES = (UINT8, INT8, INT32)
_SHORTS = (INT16, INT16, INT32)
# An addition follows each `pmaddwd`. Only that waits for the sums, but it takes an instruction's place too.
_PMADDWD = Dot("pmaddwd", *_SHORTS, products=2, architecture="x86_64", per_cycle=1.5, latency=1, temporaries=1)
_PMADDWD_ROWS = (
    replace(_PMADDWD, needs=frozenset({"avx512bw"}), per_cycle=1),
    replace(_PMADDWD, needs=frozenset({"avx2"})),
    replace(_PMADDWD, temporaries=2),  # before AVX, it overwrites an operand
)
_SDOT = Dot("sdot", INT8, INT8, INT32, products=4, architecture="aarch64", needs=frozenset({"dotprod"}), by_lane=True)
_SMLAL = Dot("smlal", *_SHORTS, products=1, architecture="aarch64", by_lane=True)
_PMADDUBSW = Dot("pmaddubsw", UINT8, INT8, INT16, products=2, architecture="x86_64", latency=1, temporaries=1)
_BFLOATS = (BFLOAT16, BFLOAT16, FLOAT32)
_HALVES = (FLOAT16, FLOAT16, FLOAT32)
_FMLA_8H = Dot("fmla.8h", *_HALVES, products=2, architecture="aarch64", needs=frozenset({"fullfp16"}), burst=32)

# A target uses the first row that it can run for the operands' types. Templates are chosen before the target is known,
# so each pair of types ends with a row that runs everywhere.
DOTS = [
    Dot("fma", FLOAT32, FLOAT32, FLOAT32, products=1, architecture="x86_64", needs=frozenset({"fma"})),
    Dot("fma", FLOAT32, FLOAT32, FLOAT32, products=1, architecture="aarch64", by_lane=True),
    Dot("fma", FLOAT32, FLOAT32, FLOAT32, products=1, architecture="gpu"),
    MULTIPLY_THEN_ADD,
    # Bytes. No row saturates, so all give the same sums.
    Dot("tdpbusd", *_BYTES, 4, "x86_64", frozenset({"amx-tile", "amx-int8"}), per_cycle=1 / 16, rows=16),
    Dot("vpdpbusd", *_BYTES, products=4, architecture="x86_64", needs=frozenset({"avx512vnni"}), latency=5),
    Dot("vpdpbusd", *_BYTES, products=4, architecture="x86_64", needs=frozenset({"avxvnni"}), latency=5),
    *(replace(row, left=UINT8, right=INT8, inputs_as=INT16) for row in _PMADDWD_ROWS),
    Dot(
        "usmmla", *_BYTES, products=8, architecture="aarch64", needs=frozenset({"i8mm"}), temporaries=2, rows_at_once=2
    ),
    replace(_SDOT, left=UINT8, inputs_as=INT8, temporaries=1),
    replace(_SMLAL, left=UINT8, right=INT8, inputs_as=INT16, temporaries=4),
    Dot("widening", *_BYTES, products=4, per_cycle=0.25, latency=1, temporaries=4),
    # What some of those rows convert bytes to.
    _SDOT,
    Dot("vpdpwssd", *_SHORTS, products=2, architecture="x86_64", needs=frozenset({"avx512vnni"}), latency=5),
    Dot("vpdpwssd", *_SHORTS, products=2, architecture="x86_64", needs=frozenset({"avxvnni"}), latency=5),
    *_PMADDWD_ROWS,
    _SMLAL,
    # Sums of 16 bits. Only operands of 4 bits or fewer are sure not to overflow them: see `Target.code_dot`.
    replace(_PMADDUBSW, needs=frozenset({"avx512bw"}), per_cycle=1),
    replace(_PMADDUBSW, needs=frozenset({"avx2"}), per_cycle=1.5),
    replace(_PMADDUBSW, needs=frozenset({"ssse3"}), per_cycle=1.5, temporaries=2),
    Dot("smlal.8h", INT8, INT8, INT16, products=1, architecture="aarch64"),
    # Floats of 16 bits. The rows round their sums differently, and some take subnormal numbers for zero.
    Dot("vdpbf16ps", *_BFLOATS, products=2, architecture="x86_64", needs=frozenset({"avx512bf16"}), latency=6),
    Dot("bfdot", *_BFLOATS, products=2, architecture="aarch64", needs=frozenset({"bf16"}), by_lane=True),
    Dot("widening", *_BFLOATS, products=2, per_cycle=0.5, temporaries=4),
    _FMLA_8H,
    Dot("widening", *_HALVES, products=2, per_cycle=0.25, temporaries=4),
    replace(_FMLA_8H, accumulator=FLOAT16, products=1, burst=0),  # within a burst
]
