"""An operator by itself: define it, call it on NumPy arrays, and tune it.

python examples/custom_operator.py [TRIALS]
"""

import sys

import numpy as np

from strop import extend


@extend.operator
def l1_distances(a, b):
    """From each row of `a` to each row of `b`."""
    (m, depth), n = a.shape, b.shape[0]
    return extend.reduce("sum", (m, n), depth, lambda i, j, r: abs(a[i, r] - b[j, r]))


def main(trials=40):
    random = np.random.default_rng(0)
    queries, points = random.random((64, 48), np.float32), random.random((200, 48), np.float32)
    expected = np.abs(queries[:, None] - points).sum(axis=-1)
    np.testing.assert_allclose(l1_distances(queries, points), expected, rtol=1e-5)

    # A constant input is compiled in, and packed in the order in which the kernel reads it.
    result = l1_distances.tune(queries, points, constants=[1], trials=trials)
    to_points = l1_distances.compile(queries, points, constants=[1], strict=True)
    np.testing.assert_allclose(to_points(queries), expected, rtol=1e-5)
    print(result.models[0].kernels[0].schedule)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
