"""From a slow layer's name to trials of its task alone."""

import pytest
from networks import QUICK, convolutions

import strop

# The second layer does over nine tenths of the work.
MODEL = convolutions((96, 1), (96, 9), (4, 1), size=24, prefix="block[1]/conv,")
NAMES = [f"block[1]/conv,{number}" for number in range(3)]
TASKS = {use.kernel: task.id for task in strop.tasks(MODEL) for variant in task.variants for use in variant.kernels}


def tuned(db, **selection):
    strop.tune(MODEL, trials=3, db=db, **QUICK, **selection)
    touched = {trial.task for trial in strop.Database(db).trials()}
    return [number for number, name in enumerate(NAMES) if TASKS[name] in touched]


@pytest.mark.system
def test_the_slowest_kernel_of_the_profile(db):
    slowest = strop.profile(MODEL, time=0.05, db=db).kernels[0]
    assert slowest.nodes == (NAMES[1], "activation1") and not slowest.tuned
    assert tuned(db, only=slowest.nodes[0]) == [1]
    after = strop.profile(MODEL, time=0.05, db=db, threads=1)
    assert [kernel.name for kernel in after.kernels if kernel.tuned] == [NAMES[1]]
    with pytest.raises(strop.NotTunedError, match=r"2 kernel\(s\)"):
        strop.compile(MODEL, db=db, threads=1, strict=True)


@pytest.mark.parametrize(
    ("selection", "expected"),
    [
        ({"only": "activation2"}, [2]),
        ({"only": [TASKS[NAMES[0]], TASKS[NAMES[2]][:8]]}, [0, 2]),
        ({"only": "*conv,[02]"}, [0, 2]),
        ({"only": "activation0,activation1"}, [0, 1]),
        ({"top": 1}, [1]),
        ({"min_share": 0.5}, [1]),
        ({"ops": "ConvTranspose,matmul"}, []),
    ],
)
@pytest.mark.system
def test_selections(db, selection, expected):
    assert tuned(db, **selection) == expected


def test_a_name_that_matches_nothing_suggests_near_ones(db):
    with pytest.raises(strop.InputError, match=r"matches 'activaton1'\. Did you mean 'activation1'"):
        strop.tune(MODEL, only="activaton1", db=db)


def test_a_kernel_with_nothing_to_tune_says_so(db):
    with pytest.raises(strop.InputError, match="nothing to tune"):
        strop.tune(task := strop.task("top_indices", (4, 9), axis=1, count=2), only=task.id, db=db)
