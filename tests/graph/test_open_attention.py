"""Attention with an open batch and open lengths is one kernel, however an exporter spells it."""

import numpy as np
import pytest
from frontends.support import make_model, run_onnxruntime
from graph.models import Net, to_kernels
from templates import reference

import strop
from strop.frontends.binding import Binding
from strop.frontends.onnx import read_model

pytestmark = pytest.mark.system

HEADS = 4
SIZE = 6
# The last mask broadcasts over the batch and the keys.
REQUESTS = [(1, 1, 1, 1, 1), (2, 5, 17, 2, 17), (3, 70, 9, 3, 9), (2, 17, 33, 1, 1)]


def size_of(n, x, axis):
    return n.Shape(x, start=axis, end=axis + 1)


def heads(n, x, order=(0, 2, 1, 3)):
    shape = n.Concat(size_of(n, x, 0), size_of(n, x, 1), [HEADS, SIZE], axis=0)
    return n.Transpose(n.Reshape(x, shape), perm=order)


def bert(n, q, k, v, mask):
    scores = n.Add(n.Div(n.MatMul(heads(n, q), heads(n, k, (0, 2, 3, 1))), SIZE**0.5), mask)
    return [n.MatMul(n.Softmax(scores), heads(n, v))]


def dynamo(n, q, k, v, mask):
    product = n.MatMul(n.Mul(heads(n, q), 0.6), n.Mul(heads(n, k, (0, 2, 3, 1)), 0.6))
    weights = n.Softmax(n.Add(product, mask))
    return [n.MatMul(n.Where(n.IsNaN(weights), 0.0, weights), heads(n, v))]


def bart(n, q, k, v, mask):
    batch = size_of(n, q, 0)

    def merged(x, last):
        return n.Reshape(x, n.Concat(n.Mul(batch, [HEADS]), size_of(n, x, 2), last, axis=0))

    def apart(x):
        return n.Reshape(x, n.Concat(batch, [HEADS], size_of(n, x, 1), size_of(n, x, 2), axis=0))

    queries, keys, values = (merged(heads(n, x), [SIZE]) for x in (q, k, v))
    scores = n.Add(apart(n.MatMul(queries, n.Transpose(keys, perm=[0, 2, 1]))), mask)
    weights = n.Softmax(merged(scores, size_of(n, k, 1)))
    return [apart(n.MatMul(weights, values)), apart(weights)]


def multihead(n, q, k, v, mask):
    """`nn.MultiheadAttention` puts the sequence first, and merges the batch with the heads only to part them again."""

    def via_merged_heads(x):
        batch, length = size_of(n, x, 0), size_of(n, x, 1)
        merged = n.Reshape(n.Transpose(x, perm=[1, 0, 2]), n.Concat(length, n.Mul(batch, [HEADS]), [SIZE], axis=0))
        return n.Reshape(n.Transpose(merged, perm=[1, 0, 2]), n.Concat(batch, [HEADS], length, [SIZE], axis=0))

    queries, keys, values = map(via_merged_heads, (q, k, v))
    scores = n.Add(n.MatMul(queries, n.Transpose(keys, perm=[0, 1, 3, 2])), mask)
    return [n.MatMul(n.Softmax(scores), values)]


def keras(n, q, k, v, mask):
    queries, keys, values = (heads(n, x, (0, 1, 2, 3)) for x in (q, k, v))
    weights = n.Softmax(n.Add(n.Einsum(keys, queries, equation="aecd,abcd->acbe"), mask))
    return [n.Transpose(n.Einsum(weights, values, equation="acbe,aecd->abcd"), perm=[0, 2, 1, 3])]


def grouped(n, q, k, v, mask):
    def repeated(x):
        shared = n.Unsqueeze(n.Slice(heads(n, x), [0], [2], [1]), [2])
        shape = n.Concat(size_of(n, x, 0), [HEADS], size_of(n, x, 1), [SIZE], axis=0)
        return n.Reshape(n.Expand(shared, [1, 2, HEADS // 2, 1, 1]), shape)

    scores = n.Add(n.MatMul(heads(n, q), n.Transpose(repeated(k), perm=[0, 1, 3, 2])), mask)
    return [n.MatMul(n.Softmax(scores), repeated(v))]


def kernels_of(spelling, outputs):
    """Return the kinds of the kernels, once the first `outputs` have been found right at several sizes."""
    n = Net()
    keys, values = n.Split("memory", axis=2), "second half"
    n.nodes[-1].output.append(values)
    context, *others = spelling(n, "queries", keys, values, "mask")
    joined = n.Reshape(n.Transpose(context, perm=[0, 2, 1, 3]), [0, 0, HEADS * SIZE])
    inputs = {
        "queries": ["batch", "queries", HEADS * SIZE],
        "memory": ["batch", "keys", 2 * HEADS * SIZE],
        "mask": ["batch", 1, 1, "keys"],
    }
    model = make_model(n.nodes, inputs, n.constants, [n.MatMul(joined, n.noise(HEADS * SIZE, 3)), *others][:outputs])
    compiled = strop.compile(model, threads=2)
    for batch, query_count, key_count, mask_batch, mask_keys in REQUESTS:
        feeds = {
            "queries": n.noise(batch, query_count, HEADS * SIZE),
            "memory": n.noise(batch, key_count, 2 * HEADS * SIZE),
            "mask": n.noise(mask_batch, 1, 1, mask_keys),
        }
        for got, expected in zip(compiled.run(None, feeds), run_onnxruntime(model, feeds), strict=True):
            assert reference.error(got, expected.astype(np.float64)) < 1e-5
    return [kernel.variant.task.op.kind for kernel in to_kernels(read_model(model, Binding(is_open=True))).kernels]


@pytest.mark.parametrize("spelling", [bert, dynamo, bart, multihead, keras, grouped])
def test_open_attention_is_one_kernel_with_no_copies(spelling):
    assert kernels_of(spelling, outputs=1) == ["attention", "matmul"]


def test_open_weights_that_are_an_output_are_written_once():
    assert kernels_of(bart, outputs=2) == ["attention_weights", "matmul", "matmul"]
