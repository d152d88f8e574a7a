"""Random operators: their distributions, and which runs draw the same numbers."""

import math
import os
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from networks import QUICK, cli
from onnx.backend.test.case import node as node_cases
from portable import posix_only
from runtime.flow_models import compiled, model_of

import strop
from strop.ir.dtypes import FLOAT64
from strop.measure.machines.loaded import LocalMachine
from strop.ops.random import Random

COUNT = 100_000
LIKE = """
    like (float[rows, columns] x) => (float[rows, columns] a, float[rows, columns] b, float[rows, columns] u) {
        a = RandomNormalLike(x)
        b = RandomNormalLike(x)
        u = RandomUniformLike(x)
    }
"""
SEEDED = """
    seeded () => (double[100000] normal, float16[100000] half, double[100000] other) {
        normal = RandomNormal<shape = [100000], mean = 3.0, scale = 0.5, dtype = 11, seed = 7.0>()
        half = RandomUniform<shape = [100000], low = -2.0, high = 6.0, dtype = 10, seed = 7.5>()
        other = RandomUniform<shape = [100000], dtype = 11>()
    }
"""


def zeros(rows, columns):
    return {"x": np.zeros((rows, columns), np.float32)}


def normal_share(x):
    """The share of a normal distribution that lies below each value."""
    return np.array([0.5 + 0.5 * math.erf(value / math.sqrt(2)) for value in x.ravel().tolist()])


def assert_uniform(x):
    """The bounds, that of the Kolmogorov-Smirnov test included, fail by chance less than once in a million times."""
    x = np.sort(x.ravel().astype(np.float64))
    error = 1 / math.sqrt(x.size)
    assert abs(x.mean() - 1 / 2) < 1.5 * error and abs(x.var() - 1 / 12) < 0.4 * error
    assert np.abs(x - (np.arange(x.size) + 0.5) / x.size).max() < 2.8 * error


def assert_independent(x, y):
    assert abs(np.corrcoef(x.ravel(), y.ravel())[0, 1]) < 5 / math.sqrt(x.size)


def assert_share(hits, share):
    assert abs(hits.mean() - share) <= 5 * math.sqrt(share * (1 - share) / hits.size)


@pytest.fixture(scope="module")
def like():
    return compiled(LIKE)


@pytest.fixture(scope="module")
def seeded():
    return compiled(SEEDED)


def test_distributions(like):
    like.seed(1)
    a, _, u = like.run(None, zeros(400, 251))
    assert_uniform(normal_share(a))
    assert_uniform(u)
    assert np.abs(a).max() > 3.8 and u.min() >= 0 and u.max() < 1


def test_nodes_runs_seeds_and_neighbours_are_independent(like):
    draws = []
    for seed in (0, 1):
        like.seed(seed)
        draws += like.run(None, zeros(400, 251)) + like.run(None, zeros(400, 251))
    for number, x in enumerate(draws):
        assert_independent(x[:, 1:], x[:, :-1])
        assert_independent(x[1:] ** 2, x[:-1] ** 2)
        for y in draws[:number]:
            assert_independent(x, y)


def test_a_seed_restarts_the_sequence_on_any_number_of_threads(like, tmp_path):
    like.save(tmp_path / "like.strop")
    other = strop.load(tmp_path / "like.strop", threads=3)
    like.seed(2**64 - 1)
    other.seed(np.uint64(2**64 - 1))
    for shape in [(300, 301), (0, 4), (1, 1), (1, 1)]:
        np.testing.assert_array_equal(like.run(None, zeros(*shape)), other.run(None, zeros(*shape)))


def test_another_target_and_fixed_shapes_draw_the_same(like):
    oldest = "sse4" if like.target != "neon" else "neon"
    other = compiled(LIKE, target=oldest, shapes={"x": (9, 33)}, opt_level=0)
    like.seed(5)
    other.seed(5)
    got, wanted = other.run(None, zeros(9, 33)), like.run(None, zeros(9, 33))
    np.testing.assert_allclose(got, wanted, atol=1e-5)
    np.testing.assert_array_equal(got[2], wanted[2])


def test_the_generator_is_two_rounds_of_splitmix64():
    def word(state, number):
        x = (state + (number + 1) * 0x9E3779B97F4A7C15) % 2**64
        x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
        return x ^ x >> 31

    got = Random("uniform", (2, 2), FLOAT64).evaluate(np.array([11, 12]))
    assert got.ravel().tolist() == [(word(word(11, at), 12) >> 11) / 2**53 for at in range(4)]


def test_each_load_differs_except_in_nodes_with_a_seed(seeded):
    first, second = (pickle.loads(pickle.dumps(seeded)) for _ in range(2))
    runs = [(first.run(None, {}), second.run(None, {})) for _ in range(2)]
    for ours, theirs in runs:
        np.testing.assert_array_equal(ours[:2], theirs[:2])
        assert_independent(ours[2], theirs[2])
    assert_independent(runs[0][0][0], runs[1][0][0])


def test_attributes_and_types(seeded):
    normal, half, other = seeded.run(None, {})
    assert (normal.dtype, half.dtype) == (np.float64, np.float16)
    assert_uniform(normal_share((normal - 3) / 0.5))
    assert_uniform((half.astype(np.float64) + 2) / 8)
    assert_uniform(other)
    assert half.min() >= -2 and half.max() < 6 and (other != other.astype(np.float32)).any()


def test_threads_share_out_the_sequence(like):
    def first_number(_):
        return like.run(None, zeros(100, 100))[0][0, 0]

    like.seed(3)
    wanted = sorted(map(first_number, range(40)))
    like.seed(3)
    with ThreadPoolExecutor(4) as executor:
        assert sorted(executor.map(first_number, range(40))) == wanted


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("seed", [None, 4])
@posix_only("forks")
def test_a_forked_child_draws_its_own_numbers_unless_they_were_chosen(like, seed):
    like.seed(seed)
    reader, writer = os.pipe()
    child = os.fork()
    if not child:
        try:
            os.write(writer, like.run(None, zeros(2, 2))[0].tobytes())
        finally:
            os._exit(0)
    os.close(writer)
    with open(reader, "rb") as pipe:
        theirs = pipe.read()
    os.waitpid(child, 0)
    assert len(theirs) == 16
    assert (theirs == like.run(None, zeros(2, 2))[0].tobytes()) == (seed is not None)


def test_measured_runs_all_draw_the_same(like):
    first, second = (LocalMachine().load_model(like._program, threads, zeros(3, 5)) for threads in (1, 2))
    first.time_runs(2)
    np.testing.assert_array_equal(first.run(is_checked=True), second.run(is_checked=True))


@pytest.mark.parametrize("seed", [-1, 2**64, 1.5, "1"])
def test_a_bad_seed(like, seed):
    with pytest.raises(strop.InputError, match="whole number from 0"):
        like.seed(seed)


def test_the_command_takes_a_seed(like, tmp_path):
    np.savez(tmp_path / "in.npz", **zeros(2, 3))
    like.save(tmp_path / "like.strop")
    cli("run", tmp_path / "like.strop", "--inputs", tmp_path / "in.npz", "--seed", 9, "-o", tmp_path / "out.npz")
    like.seed(9)
    np.testing.assert_array_equal(np.load(tmp_path / "out.npz")["a"], like.run(None, zeros(2, 3))[0])


def test_each_turn_of_a_loop_draws_again():
    model = compiled("""
        turns (int64 count) => (float[count, 5] all) {
            all = Loop(count, "") <body = turn (int64 i, bool on) => (bool next, float[5] drawn) {
                next = Identity(on)
                drawn = RandomUniform<shape = [5], seed = 1.0>()
            }>
        }
    """)
    (drawn,) = model.run(None, {"count": np.array(10_000)})
    assert_uniform(drawn)
    assert_independent(drawn[1:], drawn[:-1])


def test_bernoulli_and_multinomial():
    model = compiled("""
        picks (double[n, 4] p, float[rows, classes] logits)
        => (double[n, 4] hits, bool[n, 4] flags, int32[rows, 50000] picked) {
            hits = Bernoulli(p)
            flags = Bernoulli<dtype = 9>(p)
            picked = Multinomial<sample_size = 50000>(logits)
        }
    """)
    shares = np.array([[0, 0.25, 0.7, 0.05, 0], [0.2] * 5, [0, 0, 0, 0, 1]])
    with np.errstate(divide="ignore"):
        logits = np.log(shares).astype(np.float32) + 200
    model.seed(0)
    hits, flags, picked = model.run(None, {"p": np.tile([0, 0.1, 0.5, 1], (COUNT, 1)), "logits": logits})
    assert (hits.dtype, flags.dtype, picked.dtype) == (np.float64, bool, np.int32)
    for column, share in enumerate([0, 0.1, 0.5, 1]):
        assert_share(hits[:, column], share)
        assert_share(flags[:, column], share)
    for (row, position), share in np.ndenumerate(shares):
        assert_share(picked[row] == position, share)


def test_dropout():
    model = compiled("""
        dropping (float[n] x, float ratio, bool training) => (float[n] y, bool[n] kept, float[n] halved) {
            y, kept = Dropout<seed = 0>(x, ratio, training)
            halved = Dropout(x, "", training)
        }
    """)
    x = np.linspace(1, 2, COUNT, dtype=np.float32)
    model.seed(0)
    y, kept, halved = model.run(None, {"x": x, "ratio": 0.75, "training": True})
    assert_share(kept, 0.25)
    assert_share(halved == 2 * x, 0.5)
    np.testing.assert_array_equal(y, np.where(kept, 4 * x, 0))
    with pytest.raises(strop.InputError, match=r"'y'.*ratio is out of range"):
        model.run(None, {"x": x, "ratio": 1.0, "training": True})
    for ratio, training in [(0.0, True), (1.0, False)]:
        y, kept, _ = model.run(None, {"x": x, "ratio": ratio, "training": training})
        assert kept.all() and (y == x).all()


@pytest.mark.system
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # ONNX's own, as it makes the cases
def test_onnx_cases_that_expect_numpys_draws():
    cases = [
        x for x in node_cases.collect_testcases(None) if x.name.startswith(("test_bernoulli", "test_training_dropout"))
    ]
    assert len(cases) >= 12
    for case in cases:
        inputs, (expected, *_) = case.data_sets[0]
        model = strop.compile(case.model, threads=1)
        model.seed(0)
        feeds = {info.name: np.asarray(array) for info, array in zip(model.get_inputs(), inputs)}
        runs = np.array([model.run(None, feeds)[0] for _ in range(2000)])
        assert (runs.dtype, runs.shape[1:]) == (expected.dtype, expected.shape)
        if "dropout" in case.name:
            x, ratio, _ = inputs
            np.testing.assert_allclose(runs, np.where(runs == 0, 0, x / (1 - ratio)), rtol=1e-6)
            assert_share(runs == 0, ratio)
            continue
        # ONNX's expansion of Bernoulli compares the other way round than its description says.
        shares = 1 - inputs[0] if "expanded" in case.name else inputs[0]
        for column, share in enumerate(shares):
            assert_share(runs[:, column], share)


@pytest.mark.system
def test_a_random_model_is_tuned_and_draws_as_before(like, db):
    result = strop.tune(model_of(LIKE), dims={"rows": (4, 16), "columns": (8, 64)}, trials=6, db=db, **QUICK)
    assert result.trials and not result.failed
    tuned = compiled(LIKE, db=db)
    tuned.seed(1)
    like.seed(1)
    np.testing.assert_allclose(tuned.run(None, zeros(7, 33)), like.run(None, zeros(7, 33)), atol=1e-5)


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ("RandomNormal<shape = [-1]>()", "negative size"),
        ("RandomUniformLike<dtype = 7>(x)", "must hold floats"),
        ("Multinomial(x)", "must be a matrix"),
    ],
)
def test_bad_nodes(node, message):
    with pytest.raises(strop.InputError, match=message):
        compiled(f"bad (float[3] x) => (float[3] y) {{ y = {node} }}")
