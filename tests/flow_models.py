"""Small models in which data decides something, for each place that a compiled program can go."""

import numpy as np
from runtime.flow_models import model_of


def parsed(text):
    return model_of(f"g {text}")


# A branch inside a loop with a stack, a count, a size from an input, and a check. Only `last` is not late.
SERIES = parsed("""(float[N] x, int64 turns, int64[1] length, int64 index)
=> (float[T, N] states, float[N] last, int64[1, M] places, float[L] filled)
<float zero = {0}, float three = {3}> {
    [steps] last, states = Loop(turns, "", x) <body = step
        (int64 turn, bool on, float[N] h) => (bool more, float[N] next, float[N] state) {
        more = Identity(on)
        total = ReduceSum<keepdims = 0>(h)
        is_positive = Greater(total, zero)
        next = If(is_positive) <
            then_branch = down () => (float[N] lower) { lower = Sub(h, three) },
            else_branch = up () => (float[N] higher) { higher = Abs(h) }>
        state = Identity(next)
    }>
    places = NonZero(x)
    [pick] picked = Gather(x, index)
    [fill] zeros = ConstantOfShape(length)
    [join] joined = Add(zeros, x)
    filled = Add(joined, picked)
}""")

# Its shapes are fixed. It doubles `x` until an element reaches 100, so zeros keep it going.
DOUBLING = parsed("""(float[4] x) => (float[4] y) <bool yes = {1}, float limit = {100}> {
    y = Loop("", yes, x) <body = step (int64 turn, bool on, float[4] h) => (bool more, float[4] next) {
        next = Add(h, h)
        top = ReduceMax<keepdims = 0>(next)
        more = Less(top, limit)
    }>
}""")

NOISY = parsed("(float[4] x) => (float[4] y) { noise = RandomUniformLike(x) y = Add(x, noise) }")


def series_feeds(size, turns, length=1, index=0):
    x = (np.arange(size) % 3 * 2).astype(np.float32)
    return {"x": x, "turns": np.array(turns), "length": np.array([length]), "index": np.array(index)}


# Each of these is refused in the middle of a run, with these words.
SERIES_FAULTS = [
    (series_feeds(3, 2, length=2), "'join'"),
    (series_feeds(3, 2, length=-2), "'fill'.*negative"),
    (series_feeds(1, 2, length=1 << 38), "memory"),
    (series_feeds(3, 2, index=3), "'pick'.*out of range"),
]
