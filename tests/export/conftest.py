import onnx
import pytest

import strop

LOOKUP = """
<ir_version: 8, opset_import: ["": 17]>
lookup (int64[2] index, float[0] nothing) => (float[2] found, int64 total) <float[4] table = {10, 11, 12, 13}> {
    picked = Gather(table, index)
    found = Concat<axis = 0>(picked, nothing)
    total = ReduceSum<keepdims = 0>(index)
}
"""


@pytest.fixture(scope="session")
def lookup_proto():
    return onnx.parser.parse_model(LOOKUP)


@pytest.fixture(scope="session")
def lookup(lookup_proto):
    return strop.compile(lookup_proto, threads=2)


@pytest.fixture(scope="session")
def tiny():
    return strop.compile("zoo:tiny", threads=2)
