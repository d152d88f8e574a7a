"""Models whose nodes hold other nodes: functions and branches."""

import numpy as np
import onnx
import pytest
from frontends.support import assert_same, floats, one_node, run_strop
from onnx import parser

import strop

X = floats(2, 3)
HEADER = '<ir_version: 10, opset_import: ["": 18, "own": 1]> test (float[2, 3] x) => (float[?, ?] y)'


def function(text, opset=18, overload=""):
    return f'<domain: "own", overload: "{overload}", opset_import: ["": {opset}, "own": 1]> {text}'


def run(body, *functions):
    return run_strop(parser.parse_model(f"{HEADER} {{ {body} }} {' '.join(functions)}"), {"x": X})


def leaky(x, slope):
    return np.where(x < 0, x * np.float32(slope), x)


def test_attributes_are_passed_by_reference_through_nested_calls():
    inner = function("Inner <slope: float = 0.5> (a) => (b) { b = LeakyRelu <alpha: float = @slope> (a) }")
    outer = function("Outer <given> (a) => (b) { b = own.Inner <slope: float = @given> (a) }")
    body = "p = own.Outer <given = 3.0> (x)  q = own.Outer (x)  y = Sub (p, q)"
    assert_same(run(body, inner, outer), [leaky(X, 3) - leaky(X, 0.5)])


def test_an_attribute_that_nobody_gives_takes_the_operators_default():
    leak = function("Leak <slope> (a) => (b) { b = LeakyRelu <alpha: float = @slope> (a) }")
    assert_same(run("y = own.Leak (x)", leak), [leaky(X, 0.01)])


def test_overloads_are_told_apart():
    first, second = (function(f"F (a) => (b) {{ b = {op} (a) }}", overload=op) for op in ("Abs", "Neg"))
    assert_same(run("p = own.F:Abs (x)  y = own.F:Neg (p)", first, second), [-abs(X)])


def test_inputs_and_outputs_may_be_left_out():
    limit = function("Limit (a, low, high) => (b, c) { b = Neg (a)  c = Clip (a, low, high) }")
    body = 'h = Constant <value_float = 0.5> ()  "", p = own.Limit (x, "", h)  "", y = own.Limit (p)'
    assert_same(run(body, limit), [np.minimum(X, 0.5)])


def test_a_function_has_its_own_opset_and_names():
    total = function("Total (y) => (x) { x = ReduceSum <axes = [1]> (y) }", opset=11)
    assert_same(run("y = own.Total (x)", total), [X.sum(1, keepdims=True)])


def doubling(levels):
    calls = (f"F{n} (a) => (c) {{ b = own.F{n + 1} (a)  c = own.F{n + 1} (b) }}" for n in range(levels))
    return [*map(function, calls), function(f"F{levels} (a) => (b) {{ b = Neg (a) }}")]


@pytest.mark.parametrize(
    ("functions", "message"),
    [
        ([function("F0 (a) => (b) { b = own.F0 (a) }")], "calls itself"),
        (doubling(30), "expands to more than"),
        ([function("F0 (a) => (b) { b = own.Missing (a) }")], "own.Missing: node 'call'"),
        ([function("F0 (a) => (b) { [inner] b = Relu <odd = 1> (a) }")], r"'call/inner' \(Relu\).*'odd'"),
        ([function("F0 () => (b) { b = Constant <value_float = 1.0> () }")], "more inputs or outputs"),
        ([function("F0 (a, b) => (c) { c = Add (a, b) }")], "input 1 is missing"),
        ([function("F0 (a) => (b) { b = Neg (a) }", opset=1000)], "opset 1000"),
    ],
)
def test_refusals(functions, message):
    with pytest.raises(strop.StropError, match=message):
        run("[call] y = own.F0 (x)", *functions)


BRANCH = """
    outer = Neg (x)
    y = If (condition) <
        then_branch = yes () => (float[2, 3] z) <float w = {2}> { z = Mul (outer, w) },
        else_branch = no () => (float[2, 3] z) { z = own.Missing (outer) }
    >
"""
IS_SIZE = "size = Size (x)  n = Constant <value_int = {}> ()  condition = Equal (size, n)"


def test_only_the_branch_that_is_taken_needs_known_operators():
    assert_same(run(IS_SIZE.format(6) + BRANCH), [-2 * X])
    with pytest.raises(strop.StropError, match=r"own\.Missing"):
        run(IS_SIZE.format(7) + BRANCH)


def test_an_unknown_operator_in_a_branch_that_may_run_is_refused():
    with pytest.raises(strop.StropError, match=r"own\.Missing"):
        run("top = ReduceMax (x)  condition = Cast <to = 9> (top)" + BRANCH)


def test_branches_inside_a_function_see_its_attributes_and_values():
    choose = function("""Choose <flag, slope> (a) => (b) {
        number = Constant <value_int: int = @flag> ()
        condition = Cast <to = 9> (number)
        b = If (condition) <
            then_branch = yes () => (float[2, 3] z) { z = LeakyRelu <alpha: float = @slope> (a) },
            else_branch = no () => (float[2, 3] z) { z = Neg (a) }
        >
    }""")
    assert_same(
        run("p = own.Choose <flag = 0> (x)  y = own.Choose <flag = 1, slope = 4.0> (p)", choose), [leaky(-X, 4)]
    )


@pytest.mark.skipif(not onnx.defs.has("Pack"), reason="this onnx has no Pack")
def test_attributes_that_a_standard_function_rejects():
    opset = onnx.defs.get_schema("Pack").since_version
    with pytest.raises(strop.ModelError, match=r"node 'n' \(Pack\): bits must be"):
        strop.compile(one_node("Pack", np.zeros((2, 8), "uint8"), opset=opset, bits=0)[0])
