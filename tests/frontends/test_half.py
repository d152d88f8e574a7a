"""float16 models, which are computed in float32."""

import numpy as np
from frontends.support import floats, run_strop
from onnx import parser

X = floats(2, 3).astype("float16")


def run(outputs, body, x=X):
    declared = ", ".join(outputs)
    kind = x.dtype.name.removesuffix("32")
    text = f'<ir_version: 10, opset_import: ["": 24]> test ({kind}[2, 3] x) => ({declared}) {{ {body} }}'
    return run_strop(parser.parse_model(text), {"x": x})


def test_outputs_have_the_types_that_the_standard_gives_them():
    body = """
        one = Constant <value_float = 1.0> ()
        half = CastLike (one, x)
        normal, mean = LayerNormalization (x, half)
        less = Less (x, half)
        chosen = Where (less, x, half)
        joined = Concat <axis = 0> (x, chosen)
        expanded = Swish (x)
        single = Cast <to = 1> (x)
        back = CastLike (x, one)
    """
    types = dict.fromkeys(("half", "normal", "chosen", "joined", "expanded"), "float16")
    types |= {"mean": "float32", "less": "bool", "single": "float32", "back": "float32"}
    assert [y.dtype for y in run(types, body)] == list(types.values())


def test_results_are_rounded_once_at_the_output():
    x = X * np.float16(400)  # its square overflows float16
    (y,) = run(["y"], "square = Mul (x, x)  y = Sqrt (square)", x)
    np.testing.assert_array_equal(y, abs(x), strict=True)


def test_a_cast_to_float16_rounds():
    x = floats(2, 3) * np.float32([1, 1e-6, 1e6])
    casts = "half = Cast <to = 10> (x)  y = Cast <to = 1> (half)  like = CastLike (x, half)  z = Cast <to = 1> (like)"
    with np.errstate(over="ignore"):
        expected = x.astype("float16").astype("float32")
    for y in run(["y", "z"], casts, x):
        np.testing.assert_array_equal(y, expected, strict=True)
