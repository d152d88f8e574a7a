"""Every elementwise function of every type on a GPU, against NumPy. Many share one kernel, as compiling is slow."""

import inspect

import numpy as np
import pytest
from codegen.harness import comparable
from codegen.test_arithmetic import INTEGERS, edges
from codegen.test_elementary import EXACT, SPECIAL, sweep
from gpu.harness import each_api, run_kernel, run_op, target_for

from strop import ops
from strop.errors import UnsupportedError
from strop.graph.task import Operand, Task, Variant
from strop.ir.dtypes import TENSOR_DTYPES
from strop.ir.expr import bitcast, cast, constant
from strop.ir.tensor import TensorType
from strop.ops.elementwise import FUNCTIONS
from strop.templates.gpu.base import GpuTemplate

pytestmark = [pytest.mark.system, pytest.mark.filterwarnings("ignore::RuntimeWarning")]

ON_ANY = ["identity", "min", "max", "less", "less_or_equal", "equal"]
ON_NUMBERS = [*ON_ANY, "add", "sub", "mul", "neg", "abs", "relu", "clip", "sign", "floor", "ceil"]
ON_NUMBERS += ["remainder", "modulo", "leaky_relu", "thresholded_relu", "shrink"]
ON_BITS = ["and", "or", "xor", "not"]
ON_INTEGERS = [*ON_NUMBERS, *ON_BITS, "div", "pow", "shift_left", "shift_right"]
ROUNDED = ["div", "reciprocal", "sqrt", "softsign", "mish", "elu", "celu", "hard_sigmoid", "hard_swish"]
ROUNDED += ["sigmoid", "gelu", "gelu_tanh"]
QUANTISING = ["round_to", "quantize", "dequantize", "centre", "flip_sign", "multiply_add"]
PROCESSORS_ONLY = ["round_bounded_to", "look_up"]


def arity(name):
    parameters = inspect.signature(FUNCTIONS[name]).parameters.values()
    if any(parameter.kind == parameter.VAR_POSITIONAL for parameter in parameters):
        return 1 + (name == "xor")
    return sum(parameter.default is parameter.empty for parameter in parameters)


def computed(api, formulas, *arrays):
    """Each formula of the arrays' elements, in a single kernel. The results travel as 64-bit words."""
    types = [formula(*(constant(0, x.dtype.name) for x in arrays)).dtype for formula in formulas]

    class Formulas(GpuTemplate):
        applies = None

        def emit(self, k, io):
            k.group_size = 32
            for (at,) in k.parallel(arrays[0].size):
                operands = [k.let(x.at(at).load()) for x in io.inputs]
                for row, formula in enumerate(formulas):
                    k.store(io.output.at(row, at), cast(as_bits(formula(*operands)), "uint64"))

    inputs = tuple(Operand.dense(TensorType(x.shape, x.dtype.name)) for x in arrays)
    output = Operand.dense(TensorType((len(formulas), arrays[0].size), "uint64"))
    variant = Variant(Task(ops.Elementwise("identity"), (output.type,)), inputs, output)
    words = run_kernel(variant, Formulas(), target_for(api), arrays)
    return [row.astype(f"u{np.dtype(dtype).itemsize}").view(dtype) for row, dtype in zip(words, types)]


def as_bits(value):
    return value if value.dtype == "bool" else bitcast(value, f"uint{8 * np.dtype(value.dtype).itemsize}")


def both(api, names, *arrays):
    """Each function's name, its result on the device, and NumPy's."""
    formulas = [lambda *xs, name=name: FUNCTIONS[name](*xs[: arity(name)]) for name in names]
    wanted = [ops.Elementwise(name).evaluate(*arrays[: arity(name)]) for name in names]
    return zip(names, computed(api, formulas, *arrays), wanted)


def samples(dtype):
    values, random = edges(dtype), np.random.default_rng(0)
    if dtype in INTEGERS:
        bits = np.iinfo(dtype).bits
        noise = random.integers(0, 256, 3 * bits, "uint8").view(dtype)
        return np.concatenate([values, noise >> random.integers(0, bits, noise.size).astype(dtype), noise[:6]])
    return values if dtype == "bool" else np.concatenate([values, np.array([np.inf, 2.5, -0.5, 0.1, 65504], dtype)])


def triples(dtype):
    """Every pair, each with some third."""
    values = samples(dtype)
    first, second = values.repeat(values.size), np.tile(values, values.size)
    return first, second, np.random.default_rng(0).permutation(first)


def types_of(api):
    return [dtype for dtype in TENSOR_DTYPES if dtype != "float64" or target_for(api).gpu.has_float64]


def test_no_function_is_left_out():
    tested = {*ON_INTEGERS, *ROUNDED, *EXACT, *QUANTISING, *PROCESSORS_ONLY, "round", "is_nan", "where"}
    assert [name for name in FUNCTIONS if name not in tested and not name.startswith(("to_", "bits_as_"))] == []


@each_api
@pytest.mark.parametrize("dtype", TENSOR_DTYPES)
def test_exact_functions_and_casts(api, dtype):
    if dtype not in types_of(api):
        with pytest.raises(UnsupportedError, match="needs float64"):
            run_op(api, ops.Elementwise("neg"), np.zeros(3))
        return
    names = {"bool": ON_ANY + ON_BITS, "float16": ["identity"], "bfloat16": ["identity"]}.get(dtype, ON_INTEGERS)
    names = [*ON_NUMBERS, "round", "is_nan"] if dtype in ("float32", "float64") else names
    alike = [other for other in types_of(api) if other.bits == dtype.bits]
    names = names + [f"to_{other}" for other in types_of(api)]
    names += [f"bits_as_{other}" for other in alike if "bool" not in (dtype, other)]
    for name, got, want in both(api, names, *triples(dtype)):
        np.testing.assert_array_equal(comparable(got), comparable(want), name, strict=True)


@each_api
@pytest.mark.parametrize("dtype", ["uint8", "int8", "uint16", "int16"])
def test_quantising_functions(api, dtype):
    reals = np.float32([np.nan, np.inf, -np.inf, 3e38, -3e9, 0, 0.5, 1.5, -2.5, 0.75, 127.5, 254.5, -128.5, 32767.5])
    integers, zeros, _ = triples(dtype)
    x = np.resize(reals, zeros.shape)
    scales = np.resize(np.float32([0.5, 2, 0.125]), zeros.shape)
    arrays = (x, scales, zeros, integers, integers.astype("int32"))
    operands = dict(zip(QUANTISING, [(0, 2), (0, 1, 2), (3, 1, 2), (3, 2), (3,), (4, 4, 4)]))
    formulas = [lambda *xs, name=name: FUNCTIONS[name](*(xs[at] for at in operands[name])) for name in operands]
    for name, got in zip(operands, computed(api, formulas, *arrays)):
        want = ops.Elementwise(name).evaluate(*(arrays[at] for at in operands[name]))
        np.testing.assert_array_equal(got, want, name, strict=True)


@each_api
@pytest.mark.parametrize("dtype", ["float32", "int8", "uint32", "int64"])
def test_literal_operands_may_overflow_and_divide_by_zero(api, dtype):
    names = ["add", "sub", "mul", "div", "remainder", *["shift_left"] * (dtype in INTEGERS)]
    large, least = (3e38, -np.inf) if dtype == "float32" else (np.iinfo(dtype).max, np.iinfo(dtype).min)
    cases = [(name, a, b) for name in names for a, b in ((large, large), (least, large), (1, 0))]
    formulas = [
        lambda _, n=name, a=a, b=b: FUNCTIONS[n](constant(a, dtype), constant(b, dtype)) for name, a, b in cases
    ]
    for (name, *operands), got in zip(cases, computed(api, formulas, np.zeros(1, dtype))):
        want = ops.Elementwise(name).evaluate(*np.array(operands, dtype)[:, None])
        np.testing.assert_allclose(got, want, 3e-7 * (dtype == "float32"), err_msg=name)


@each_api
def test_elementary_functions(api):
    x, limits = sweep("float32"), np.finfo("float32")
    x = x[~(abs(x) < limits.tiny) | (x == 0)]  # a GPU may take subnormal numbers for 0
    for name, got, _ in both(api, list(EXACT), x):
        want = EXACT[name](x.astype("float64"))
        # WGSL allows an exponential two more places for each unit of its operand.
        places = 5 + 2 * np.fmin(abs(x), 104) * (
            api != "opencl" and name in ("exp", "expm1", "sinh", "cosh", "softplus")
        )
        slack = 1e-11 if api != "opencl" and name in ("sin", "cos") else 2 * limits.tiny
        is_right = np.isclose(got, want.astype("float32"), places * limits.eps, slack, equal_nan=True)
        if name == "tan" and api != "opencl":
            is_right |= np.isclose(np.arctan(got, dtype="float64"), np.arctan(want), 0, 1e-11)
        assert is_right.all(), (name, x[~is_right][:4], got[~is_right][:4], want[~is_right][:4])


@each_api
def test_activations_and_quotients(api):
    x = np.concatenate([np.linspace(-30, 30, 6001), [1e30, -1e30, 200, -200, np.nan]]).astype("float32")
    others = np.random.default_rng(0).uniform(0.1, 2, (2, x.size)).astype("float32")
    for name, got, want in both(api, ROUNDED, x, *others):
        is_right = np.isclose(got, want, 1e-6, 3e-7 * np.fmin(np.fmax(abs(x), 1), 30), equal_nan=True)
        assert is_right.all(), (name, x[~is_right][:4], got[~is_right][:4], want[~is_right][:4])


@each_api
def test_powers_and_remainders(api):
    random, special = np.random.default_rng(0), np.outer([1, -1], [x for x in SPECIAL if x != 1e-40]).ravel()
    whole = np.array([(x, y) for x in range(-99, 100) for y in range(40) if abs(x**y) < 2**23]).T
    x = np.concatenate([whole[0], special.repeat(special.size), random.uniform(0, 4, 3000)]).astype("float32")
    y = np.concatenate([whole[1], np.tile(special, special.size), random.uniform(-20, 20, 3000)]).astype("float32")
    (_, powers, want), (_, remainders, _) = both(api, ["pow", "remainder"], x, y)
    np.testing.assert_array_equal(remainders, np.fmod(x, y))
    np.testing.assert_allclose(powers, want, 2e-5 if api != "opencl" else 2e-6, 3e-38)
    np.testing.assert_array_equal(powers[: whole.shape[1]], whole[0] ** whole[1])


@each_api
def test_every_float16_is_widened_and_ties_are_narrowed_to_even(api):
    halves = np.arange(1 << 16, dtype="uint16").view("float16")
    exact = halves.astype("float32")
    ties = (exact + np.roll(exact, -1)) / 2
    formulas = [lambda *xs, at=at: cast(xs[at], "float16" if at else "float32") for at in range(4)]
    arrays = [halves, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf)]
    for got, x in zip(computed(api, formulas, *arrays), arrays):
        np.testing.assert_array_equal(got, x.astype(got.dtype))
