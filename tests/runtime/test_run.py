"""What `Model.run` takes, refuses and returns."""

import re

import numpy as np
import pytest
from graph.models import Net

import strop
from strop import InputError, ShapeError
from strop.runtime.model import time_kernels

A = np.arange(6, dtype="float32").reshape(2, 3)
FEEDS = {"a": A, "b": np.float32([10, 20, 30]), "n": np.uint8([1, 2])}
SUM = [[10, 21, 32], [13, 24, 35]]


def test_inputs_and_outputs_are_described(adder):
    described = [(info.name, info.shape, info.type) for info in adder.get_outputs()]
    assert described == [("sum", [2, 3], "tensor(float)"), ("twice", [2], "tensor(uint8)")]
    assert [info.name for info in adder.get_inputs()] == ["a", "b", "n"]


def test_outputs_come_in_the_order_asked(adder):
    assert [y.tolist() for y in adder.run(["twice", "sum"], FEEDS)] == [[2, 4], SUM]
    assert [y.tolist() for y in adder.run(None, FEEDS)] == [SUM, [2, 4]]


@pytest.mark.parametrize(
    ("names", "feeds", "kind", "message"),
    [
        ("sum", FEEDS, InputError, "must be a list. Pass ['sum']"),
        (["total"], FEEDS, InputError, "no output 'total'. Choose from 'sum' (float32[2,3]), 'twice'"),
        (None, [A], InputError, "must be a dict of arrays, with the keys 'a' (float32[2,3]), 'b'"),
        (None, {"a": A}, InputError, "input 'b' is missing; input 'n' is missing. Give exactly 'a'"),
        (None, FEEDS | {"c": A}, InputError, "there is no input 'c'"),
        (None, FEEDS | {"a": A.T}, ShapeError, "'a' has shape [3, 2], but the model was compiled for [2, 3]"),
        (None, FEEDS | {"b": np.zeros(3)}, InputError, "'b' is float64, but the model takes float32"),
        (None, FEEDS | {"b": None}, InputError, "'b' is object, but the model takes float32"),
        (None, FEEDS | {"n": [0.5, 1.0]}, InputError, "'n' is float64, but the model takes uint8"),
        (None, FEEDS | {"n": [1, 300]}, InputError, "'n' is not an array (Python integer 300 out of bounds"),
        (None, FEEDS | {"a": [[1], [2, 3]]}, InputError, "'a' is not an array"),
    ],
)
def test_refusals(adder, names, feeds, kind, message):
    with pytest.raises(kind, match=re.escape(message)):
        adder.run(names, feeds)


def test_python_numbers_take_the_type_of_the_input(adder):
    outputs = adder.run(None, {"a": A.tolist(), "b": (10, 20, 30), "n": [1, 2]})
    assert [y.tolist() for y in outputs] == [SUM, [2, 4]]


@pytest.mark.parametrize(
    "a",
    [
        pytest.param(np.asfortranarray(A), id="column-major"),
        pytest.param(np.repeat(A, 2, 1)[:, ::2], id="gaps"),
        pytest.param(A[::-1].copy()[::-1], id="reversed"),
        pytest.param(np.frombuffer(A.tobytes(), "float32").reshape(2, 3), id="read-only"),
        pytest.param(np.frombuffer(b"." + A.tobytes(), "float32", offset=1).reshape(2, 3), id="unaligned"),
        pytest.param(A.astype(A.dtype.newbyteorder()), id="byte-swapped"),
    ],
)
def test_any_layout_of_an_input(adder, a):
    assert adder.run(["sum"], FEEDS | {"a": a})[0].tolist() == SUM
    np.testing.assert_array_equal(a, A)


def test_returned_arrays_are_the_callers_own(adder):
    [first] = adder.run(["sum"], FEEDS)
    [second] = adder.run(["sum"], FEEDS | {"a": first})
    second[:] = 0
    assert first.tolist() == SUM


def test_each_kernel_is_timed(adder):
    seconds = time_kernels(adder, FEEDS)
    assert seconds.shape == (2,)
    assert (seconds >= 0).all()


def test_a_large_output_is_reused_only_once_no_view_of_it_is_left():
    net = Net()
    model = strop.compile(net.model(net.Add(net.input(3000, 1), net.input(1, 3000))))
    row = model.run(None, net.feeds)[0][7]
    expected = row.copy()
    start = row.ctypes.data

    zeros = {name: np.zeros_like(x) for name, x in net.feeds.items()}
    (second,) = model.run(None, zeros)
    np.testing.assert_array_equal(row, expected)
    del row
    (third,) = model.run(None, net.feeds)
    assert third[7].ctypes.data == start
    assert not second.any()
