"""In a narrow precision, no sample of a batch changes another's answer, wherever a model moves the batch."""

import numpy as np
import pytest
from graph.models import Net

import strop

pytestmark = pytest.mark.filterwarnings("ignore:no kernel that was named")

SHAPE = (3, 8, 12)


def as_columns(net, x):
    columns = net.Transpose(net.Flatten(x), perm=[1, 0])
    return net.Transpose(net.MatMul(net.noise(20, 96), columns), perm=[1, 0])


def after_the_sequence(net, x):
    return net.Transpose(net.MatMul(net.Transpose(x, perm=[1, 0, 2]), net.noise(12, 20)), perm=[1, 0, 2])


def as_groups(net, x):
    return net.Reshape(net.Conv(net.Reshape(x, [1, 24, 12]), net.noise(24, 8, 3), group=3), [3, -1])


def as_image_rows(net, x):
    image = net.Unsqueeze(net.Transpose(x, perm=[1, 0, 2]), [0])
    for _ in range(2):
        image = net.Conv(image, net.noise(8, 8, 1, 3), pads=[0, 1, 0, 1])
    return net.Transpose(image, perm=[2, 0, 1, 3])


def folded_into_image_columns(net, x):
    image = net.Transpose(net.Reshape(x, [1, 6, 4, 12]), perm=[0, 2, 3, 1])
    image = net.Conv(image, net.noise(8, 4, 3, 1))
    return net.Reshape(net.Transpose(image, perm=[0, 3, 1, 2]), [3, -1])


def compiled(layers):
    net = Net()
    model = net.model(layers(net, net.input(*SHAPE)))
    return strop.compile(model, threads=2, pipeline=strop.Pipeline(precisions="int16")), net.feeds


@pytest.mark.parametrize(
    "layers",
    [
        as_image_rows,
        *(
            pytest.param(layers, marks=pytest.mark.system)
            for layers in (as_columns, after_the_sequence, as_groups, folded_into_image_columns)
        ),
    ],
)
def test_other_samples_keep_every_bit(layers):
    model, feeds = compiled(layers)
    ((name, x),) = feeds.items()
    (before,) = model.run(None, feeds)
    for factor in (0, 3, 1e30, 1e-30, np.inf, np.nan):
        (after,) = model.run(None, {name: x * np.float32([1, factor, 1]).reshape(3, 1, 1)})
        np.testing.assert_array_equal(after[::2], before[::2])
