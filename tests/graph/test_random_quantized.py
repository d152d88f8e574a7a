"""Random quantised networks give exactly what their nodes say, one after another."""

import numpy as np
import pytest
from draws import draws
from frontends.support import run_onnxruntime
from quantized_models import QuantizedNetwork

import strop
from strop.compiler.options import Options
from strop.compiler.prepare import prepare


def check(network, requests, **options):
    source = network.model()
    model = strop.compile(source, threads=2, **options)
    for _ in range(requests):
        feeds = network.feeds()
        for got, wanted in zip(model.run(None, feeds), run_onnxruntime(source, feeds), strict=True):
            np.testing.assert_array_equal(got, wanted, strict=True)


@draws(6)
def test_a_quantised_network_is_exact(seed):
    check(QuantizedNetwork(seed), requests=1)


@pytest.mark.system
@draws(10)
def test_a_quantised_network_is_exact_at_every_size(seed):
    check(QuantizedNetwork(1_000_000 + seed, is_open=True), requests=4)


@draws(20)
def test_no_product_stays_in_float(seed):
    kernels = prepare(QuantizedNetwork(seed).model(), Options.of()).graph.kernels
    in_floats = {kernel.variant.task.op.kind for kernel in kernels if kernel.variant.task.output.dtype.is_float}
    assert not in_floats & {"conv", "conv_transpose", "matmul", "packed_matmul"}
