"""A dtype knows its own width and limits, and still passes for the string that names it."""

import copy
import json
import pickle

import ml_dtypes
import msgspec
import numpy as np
import pytest

from strop.errors import InputError
from strop.extend import KernelBuilder, constant
from strop.ir.dtypes import BOOL, FLOAT32, INDEX, INT4, TENSOR_DTYPES, DType
from strop.ir.tensor import TensorType


@pytest.mark.parametrize("dtype", [dtype for dtype in DType if dtype.is_float])
def test_floats_have_the_limits_that_numpy_gives(dtype):
    info = ml_dtypes.finfo(dtype.numpy)
    assert (dtype.bits, dtype.fraction_bits, dtype.exponent_bias) == (info.bits, info.nmant, info.maxexp - 1)
    assert (dtype.min, dtype.max) == (float(info.min), float(info.max))
    assert (dtype.epsilon, dtype.smallest_normal) == (float(info.eps), float(info.tiny))


@pytest.mark.parametrize("dtype", [dtype for dtype in DType if dtype.is_integer])
def test_integers_have_the_limits_that_numpy_gives(dtype):
    info = ml_dtypes.iinfo(dtype.numpy)
    assert (dtype.bits, dtype.min, dtype.max) == (info.bits, info.min, info.max)


def test_elements_of_four_bits_share_their_bytes():
    assert TensorType((3, 5), INT4).nbytes == 8
    with pytest.raises(TypeError, match="part of a byte"):
        _ = INT4.bytes


@pytest.mark.parametrize("dtype", TENSOR_DTYPES)
def test_a_dtype_passes_for_its_name(dtype):
    name = dtype.numpy.name
    assert dtype == name and {name: 1}[dtype] == 1
    assert (str(dtype), repr(dtype), f"{dtype:>9}") == (name, repr(name), f"{name:>9}")
    assert json.dumps(dtype) == msgspec.json.encode(dtype).decode() == f'"{name}"'
    assert np.zeros(3, dtype).nbytes == dtype.nbytes(3) == 3 * dtype.bytes


def test_a_dtype_comes_back_as_itself():
    tensor = TensorType((2,), BOOL)
    assert msgspec.json.decode(msgspec.json.encode(tensor), type=TensorType).dtype is BOOL
    assert pickle.loads(pickle.dumps(tensor)).dtype is BOOL
    assert copy.deepcopy(INDEX) is INDEX


@pytest.mark.parametrize("spelling", ["float32", np.float32, np.dtype("float32"), np.dtype(">f4")])
def test_plugins_may_give_names_and_numpy_types(spelling):
    assert constant(1, spelling).dtype is FLOAT32
    assert TensorType((), spelling).dtype is FLOAT32
    assert KernelBuilder(1).scratch("x", 4, "private", spelling).dtype is FLOAT32


@pytest.mark.parametrize("spelling", ["flaot32", "complex64", np.complex64])
def test_an_unknown_type_is_refused(spelling):
    with pytest.raises(InputError, match=r"there is no type .*Choose from float16"):
        DType.of(spelling)
