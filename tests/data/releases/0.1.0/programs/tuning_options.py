"""The names that options take: of targets, tuners, templates, knobs, kinds of operators and joint kernels."""

import numpy as np
import onnx

import strop
from strop import extend

model = onnx.parser.parse_model("""
    <ir_version: 10, opset_import: ["": 18]>
    bottleneck (float[1, 8, 40, 40] x) => (float[1, 8, 40, 40] y) {
        stem = Conv<pads = [1, 1, 1, 1]>(x, w0)
        wide = Conv(stem, w1)
        filtered = Conv<group = 64, pads = [1, 1, 1, 1]>(wide, w2)
        narrow = Conv(filtered, w3)
        y = Conv<pads = [1, 1, 1, 1]>(narrow, w0)
    }
""")
for name, shape in {"w0": (8, 8, 3, 3), "w1": (64, 8, 1, 1), "w2": (64, 1, 3, 3), "w3": (8, 64, 1, 1)}.items():
    weights = np.random.default_rng(0).standard_normal(shape, np.float32) / 8
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, name))

knobs = [
    extend.Knobs("direct", tasks="stem", set={"unroll": [2], "border": ["copy"]}, add={"tile": [(2, 1)]}),
    extend.Knobs("winograd", set={"size": [(2, 2)], "shared": [False], "prefetch": [True]}, add={"block": [5]}),
    extend.Knobs("strips", set={"parts": [2]}, add={"band": [3]}),
]
result = strop.tune(
    model,
    trials=2,
    only=["wide:strips", "stem"],
    ops=["conv", "chain"],
    knobs=knobs,
    pipeline=strop.Pipeline(passes=["strips", "layout_search"]),
    tuner="xgb-rank",
    transfer=False,
    space="wide",
    early_stopping=10,
    number=1,
    repeat=1,
    min_repeat_ms=0.1,
    timeout=60,
    threads=1,
    seed=1,
)
assert result.trials == 2 and not result.failed and result.stopped == "trials"

relu = onnx.parser.parse_model("""
    <ir_version: 10, opset_import: ["": 18]> g (float[4] x) => (float[4] y) { y = Relu(x) }
""")
TARGETS = {
    "avx512": "avx512",
    "avx2": "avx2",
    "sse4": "sse4",
    "sse2": "sse2",
    "neon": "neon",
    "llvm -mcpu=skylake-avx512": "avx512",
    "llvm -mcpu=core-avx2": "avx2",
    "llvm -mtriple=aarch64-linux-gnu -mattr=+neon": "neon",
    "llvm -mtriple=arm64-apple-darwin": "neon",
    "avx2-linux": "avx2",
}
for spelling, name in TARGETS.items():
    assert strop.compile(relu, target=spelling).target == name, spelling
