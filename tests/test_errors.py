"""An error fits on a screen, and nothing that it leaves out is lost."""

import pickle
import random

import numpy as np
import pytest
from networks import cli, saved
from onnx import TensorProto, helper

import strop
from strop.errors import blaming, shortened
from strop.extend import Pipeline

COUNT = 200


def many_inputs(op="Relu", batch="batch", domain=""):
    """Like a language model with a cache, it has a great many inputs and outputs."""
    names = [f"past.{number}.key" for number in range(COUNT)]
    inputs = [helper.make_tensor_value_info(name, TensorProto.FLOAT, [batch, 4]) for name in names]
    outputs = [helper.make_tensor_value_info(f"{name}.out", TensorProto.FLOAT, None) for name in names]
    nodes = [helper.make_node(op.format(n), [x], [f"{x}.out"], f"{x}.node", domain=domain) for n, x in enumerate(names)]
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("other", 1)]
    return helper.make_model(helper.make_graph(nodes, "wide", inputs, outputs), opset_imports=opsets, ir_version=8)


def fits(text):
    return len(text) <= 24 * 80 and text.count("\n") < 24


NEEDS_NUMBERS = Pipeline(passes=[lambda graph: graph])  # it does not declare that it handles open sizes
FAULTS = {
    "unbound inputs": lambda: strop.tasks(many_inputs(), pipeline=NEEDS_NUMBERS),
    "no such input": lambda: strop.tasks(many_inputs(), shapes={"x": (1, 4)}),
    "a shape with no name": lambda: strop.tasks(many_inputs(), shapes={"": (1, 4)}),
    "many unknown operators": lambda: strop.tasks(many_inputs("Odd{}", 1, "other")),
    "one unknown operator": lambda: strop.tasks(many_inputs("Odd", 1, "other")),
    "missing feeds": lambda: strop.compile(many_inputs()).run(None, {"x": np.zeros(1)}),
    "saving open shapes": lambda: strop.compile(many_inputs(), pipeline=NEEDS_NUMBERS).save("never.strop"),
    "missing sources": lambda: strop.tasks([f"past.{number}.key" for number in range(COUNT)]),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_long_list_shows_its_first_few(fault):
    with pytest.raises(strop.InputError) as caught:
        FAULTS[fault]()
    for error in (caught.value, pickle.loads(pickle.dumps(caught.value))):
        assert fits(str(error)) and "past.0.key" in str(error) and " more" in str(error)
        assert "characters left out" not in str(error)
        assert [n for n in range(COUNT) if f"past.{n}.key" not in error.details] == []


def test_any_long_message_keeps_its_cause_and_remedy():
    draw = random.Random(0)
    for _ in range(200):
        lines = ["x" * draw.choice([0, 1, 30, 3000]) for _ in range(draw.choice([1, 10, 25, 300]))]
        message = "\n".join(["the cause.", *lines, "The remedy."])
        error = strop.InputError(message)
        assert fits(str(error)) and str(error).startswith("the cause.") and str(error).endswith("The remedy.")
        assert error.details == message and shortened(str(error)) == str(error)


def test_an_error_that_quotes_another_has_all_of_it():
    with pytest.raises(strop.PluginError) as caught, blaming("my pass"):
        raise strop.InputError("a" * 9000)
    assert fits(str(caught.value)) and "a" * 9000 in caught.value.details


@pytest.mark.system
def test_the_command_prints_the_rest_with_v(tmp_path):
    path = saved(many_inputs(), tmp_path / "wide.onnx")
    plugin = tmp_path / "needs_numbers.py"
    plugin.write_text("from strop.extend import graph_pass\n\nsame = graph_pass(name='same', level=1)(lambda g: g)\n")
    short = cli("tasks", path, "--plugin", plugin, status=2).stderr
    assert fits(short) and "--dim batch=1" in short and "Add -v" in short
    whole = cli("tasks", path, "--plugin", plugin, "-v", status=2).stderr
    assert "--shapes past.199.key:1x4" in whole and "Add -v" not in whole
