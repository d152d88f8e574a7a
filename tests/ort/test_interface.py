"""The same calls go to ONNX Runtime, to `strop.ort`, and to ONNX Runtime with Strop's session swapped in."""

import abc
import inspect
import pickle
import queue
import subprocess
import sys
import threading
import warnings

import numpy as np
import onnxruntime
import pytest
from frontends.support import one_node
from networks import saved
from onnx import TensorProto, helper
from ort.models import SCALES, request, scaling

import strop

CPU = "CPUExecutionProvider"
ORIGINAL = onnxruntime.InferenceSession
MODEL = scaling().SerializeToString()
X = request()["x"]
Y = X * SCALES


@pytest.fixture(params=["onnxruntime", "strop.ort", "swapped"])
def ort(request, monkeypatch):
    if request.param == "swapped":
        monkeypatch.setattr(onnxruntime, "InferenceSession", strop.InferenceSession)
    return strop.ort if request.param == "strop.ort" else onnxruntime


only_strop = pytest.mark.parametrize("ort", ["strop.ort", "swapped"], indirect=True)


def error(ort, name):
    return getattr(ort.capi.onnxruntime_pybind11_state, name)


def described(args):
    return [(arg.name, arg.type, arg.shape) for arg in args]


def test_what_a_session_says_of_itself(ort, tmp_path):
    path = saved(scaling(), tmp_path / "scaling.onnx")
    session = ort.InferenceSession(path)
    path.unlink()
    assert (session._model_path, session._model_bytes) == (str(path), None)
    assert described(session.get_inputs()) == [("x", "tensor(float)", ["batch", "?", None, 3])]
    assert described(session.get_outputs()) == [(name, "tensor(float)", ["batch", "?", "t", 3]) for name in "yz"]
    assert session.get_overridable_initializers() == []
    meta = session.get_modelmeta()
    assert (meta.producer_name, meta.graph_name, meta.domain) == ("tests", "scaling", "")
    assert (meta.description, meta.graph_description, meta.version) == ("A model", "A graph", 2**63 - 1)
    assert meta.custom_metadata_map == {"character": "a\nb\n文"}
    assert session.get_providers() == [CPU] and session.get_provider_options() == {CPU: {}}
    assert session.get_session_options().intra_op_num_threads == 0
    assert session.end_profiling() == ""
    np.testing.assert_array_equal(session.run(None, {"x": X}), [Y, -Y])


def test_the_forms_of_inputs_and_the_errors_of_a_run(ort):
    session = ort.InferenceSession(MODEL)
    assert (session._model_path, session._model_bytes) == (None, MODEL)
    for x in (X.tolist(), np.asfortranarray(X), ort.OrtValue.ortvalue_from_numpy(X)):
        np.testing.assert_array_equal(session.run(["z"], {"x": x}), [-Y])
    np.testing.assert_array_equal(session.run(output_names=[], input_feed={"x": X}, run_options=None), [Y, -Y])

    with pytest.raises(ValueError, match="missing"):
        session.run(None, {"other": X})
    for names, feeds in [(["q"], {"x": X}), (None, {"x": X, "q": X}), (None, {"x": X[0]}), (None, {"x": X > 0})]:
        with pytest.raises(error(ort, "InvalidArgument")):
            session.run(names, feeds)
    options = ort.RunOptions()
    options.add_run_config_entry("key", "value")
    assert options.get_run_config_entry("key") == "value"
    options.terminate = True
    with pytest.raises(error(ort, "Fail")):
        session.run(None, {"x": X}, options)
    options.terminate = False
    np.testing.assert_array_equal(session.run(["y"], {"x": X}, options), [Y])


def test_the_errors_of_loading(ort, tmp_path):
    with pytest.raises(error(ort, "NoSuchFile")):
        ort.InferenceSession(tmp_path / "missing.onnx")
    with pytest.raises(error(ort, "InvalidProtobuf")):
        ort.InferenceSession(b"not a model")
    with pytest.raises(TypeError):
        ort.InferenceSession(scaling())
    with pytest.raises(TypeError):
        ort.InferenceSession(MODEL, [CPU])


@only_strop
def test_an_error_is_strops_too_and_can_go_to_another_process(ort):
    model, _ = one_node("Det", np.zeros((2, 2), np.float32))
    model.graph.node[0].op_type = "NoSuchOperator"
    with pytest.raises(strop.UnsupportedError, match="NoSuchOperator") as raised:
        ort.InferenceSession(model.SerializeToString())
    copy = pickle.loads(pickle.dumps(raised.value))
    assert isinstance(copy, error(ort, "NotImplemented")) and copy.details == raised.value.details


def test_free_dimension_overrides(ort, tmp_path):
    options = ort.SessionOptions()
    options.add_free_dimension_override_by_name("batch", 2)
    options.add_free_dimension_override_by_name("absent", 7)
    options.add_free_dimension_override_by_denotation("data_time", 2)
    options.optimized_model_filepath = str(tmp_path / "optimized.onnx")
    session = ort.InferenceSession(MODEL, options)
    assert session.get_inputs()[0].shape == session.get_outputs()[0].shape == [2, "?", 2, 3]
    np.testing.assert_array_equal(session.run(["y"], {"x": X}), [Y])
    with pytest.raises(error(ort, "InvalidArgument")):
        session.run(None, request(batch=3))
    assert options.optimized_model_filepath == str(tmp_path / "optimized.onnx")
    assert (tmp_path / "optimized.onnx").exists() == (ort.InferenceSession is ORIGINAL)


def test_a_negative_override_leaves_the_dimension_open(ort):
    options = ort.SessionOptions()
    options.add_free_dimension_override_by_name("batch", -1)
    np.testing.assert_array_equal(ort.InferenceSession(MODEL, options).run(["y"], {"x": X}), [Y])


@only_strop
def test_threads(ort):
    for asked, used in [(3, 3), (0, strop.compile(MODEL).threads)]:
        options = ort.SessionOptions()
        options.intra_op_num_threads = asked
        assert ort.InferenceSession(MODEL, sess_options=options)._sess.model.threads == used


def test_the_options_and_enums_have_the_same_values():
    for name in ("SessionOptions", "RunOptions"):
        theirs, ours = getattr(onnxruntime, name)(), getattr(strop.ort, name)()
        values = {key: value for key, value in inspect.getmembers(theirs) if key[0] != "_" and not callable(value)}
        numbers = {key: getattr(value, "value", value) for key, value in values.items()}  # of the enums
        assert {key: getattr(ours, key) for key in values} == numbers
        with pytest.raises(AttributeError):
            ours.misspelt = 1
    for name in ("GraphOptimizationLevel", "ExecutionMode", "ExecutionOrder"):
        theirs, ours = (getattr(module, name).__members__ for module in (onnxruntime, strop.ort))
        assert {key: int(value) for key, value in theirs.items()} == ours
    assert [name for name in strop.ort.__all__ if not hasattr(onnxruntime, name)] == []
    with pytest.raises(strop.UnsupportedError, match="weights from SessionOptions"):
        strop.ort.SessionOptions().add_initializer("scales", None)


def test_the_modules_functions(ort):
    assert CPU in ort.get_available_providers() and CPU in ort.get_all_providers() and ort.get_device() == "CPU"
    assert ort.get_version_string() == ort.__version__
    assert tuple(map(int, ort.__version__.split(".")[:2])) >= (1, 19)
    options = ort.SessionOptions()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    assert options.get_session_config_entry("session.intra_op.allow_spinning") == "0"
    with pytest.raises(RuntimeError):
        options.get_session_config_entry("absent")


def test_the_spellings_of_providers(ort):
    with warnings.catch_warnings(action="error"):
        session = ort.InferenceSession(MODEL, providers=ort.get_available_providers())
        for arguments in [(None,), ([],), ((CPU,),), ([(CPU, {"arena_extend_strategy": 1})],), ([CPU], [{}])]:
            session.set_providers(*arguments)
            assert session.get_providers() == [CPU]
    with pytest.warns(UserWarning, match="CUDAExecutionProvider"):
        session = ort.InferenceSession(MODEL, None, [("CUDAExecutionProvider", {"device_id": 0}), CPU])
    assert session.get_providers() == [CPU]
    with pytest.raises(ValueError, match="providers"):
        session.set_providers([3])


@only_strop
def test_only_another_provider_is_refused(ort):
    with pytest.raises(strop.InputError, match="cannot use CUDAExecutionProvider"):
        ort.InferenceSession(MODEL, providers=["CUDAExecutionProvider"])
    session = ort.InferenceSession(MODEL, providers=CPU)
    with pytest.raises(ValueError, match="cannot use CoreMLExecutionProvider"):
        session.set_providers([("CoreMLExecutionProvider", {})])
    np.testing.assert_array_equal(session.run(["y"], {"x": X}), [Y])


def test_an_initializer_is_overridden_for_one_run(ort):
    session = ort.InferenceSession(scaling(is_overridable=True).SerializeToString())
    assert [arg.name for arg in session.get_inputs()] == ["x"]
    assert described(session.get_overridable_initializers()) == [("scales", "tensor(float)", [3])]
    for factor in (2, 3):
        np.testing.assert_array_equal(session.run(["y"], {"x": X, "scales": factor * SCALES}), [factor * Y])
    np.testing.assert_array_equal(session.run(["y"], {"x": X}), [Y])
    with pytest.raises(error(ort, "InvalidArgument")):
        session.run(None, {"x": X, "scales": SCALES[:2]})


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int32", "int64", "float16", "float32", "float64"])
def test_values_describe_themselves_alike(dtype):
    array = np.ones((2, 3), dtype)
    theirs, ours = (module.OrtValue.ortvalue_from_numpy(array) for module in (onnxruntime, strop.ort))
    questions = "shape data_type element_type data_ptr device_name tensor_size_in_bytes has_value is_tensor"
    for name in [*questions.split(), "is_sparse_tensor", "is_tensor_sequence"]:
        assert getattr(ours, name)() == getattr(theirs, name)(), name
    made = strop.ort.OrtValue.ortvalue_from_shape_and_type([2, 3], theirs.element_type())
    made.update_inplace(theirs)
    np.testing.assert_array_equal(np.from_dlpack(made), array, strict=True)


def test_running_with_values(ort):
    (y,) = ort.InferenceSession(MODEL).run_with_ort_values(["y"], {"x": ort.OrtValue.ortvalue_from_numpy(X)})
    assert isinstance(y, ort.OrtValue)
    np.testing.assert_array_equal(y.numpy(), Y)


def test_a_binding_reads_and_writes_the_callers_memory(ort):
    session = ort.InferenceSession(MODEL)
    binding = session.io_binding()
    x, y = X.copy(), np.zeros_like(X)
    z = ort.OrtValue.ortvalue_from_shape_and_type(X.shape, np.float32, "cpu", 0)
    binding.bind_input("x", "cpu", 0, np.float32, x.shape, x.ctypes.data)
    binding.bind_ortvalue_output("z", z)
    binding.bind_output("y", "cpu", 0, TensorProto.FLOAT, y.shape, y.ctypes.data)
    for factor in (1, 2):
        x[...] = factor * X
        binding.synchronize_inputs()
        session.run_with_iobinding(binding)
        binding.synchronize_outputs()
        np.testing.assert_array_equal([y, z.numpy()], [factor * Y, -factor * Y])
    copies = binding.copy_outputs_to_cpu()

    value = ort.OrtValue.ortvalue_from_numpy(X.copy())
    binding.bind_ortvalue_input("x", value)
    value.update_inplace(5 * X)
    session.run_with_iobinding(binding, ort.RunOptions())
    np.testing.assert_array_equal([output.numpy() for output in binding.get_outputs()], [-5 * Y, 5 * Y])
    np.testing.assert_array_equal(copies, [-2 * Y, 2 * Y])

    binding.clear_binding_outputs()
    binding.bind_output("y")
    binding.bind_cpu_input("x", X[:1])
    session.run_with_iobinding(binding)
    (output,) = binding.get_outputs()
    assert isinstance(output, ort.OrtValue)
    np.testing.assert_array_equal(output.numpy(), Y[:1])


def test_the_errors_of_a_binding(ort):
    session = ort.InferenceSession(MODEL)
    binding = session.io_binding()
    with pytest.raises(RuntimeError):
        binding.bind_cpu_input("q", X)
    binding.bind_cpu_input("x", X)
    with pytest.raises(RuntimeError, match="output"):
        session.run_with_iobinding(binding)
    too_small = np.zeros_like(X[:1])
    binding.bind_output("y", "cpu", 0, np.float32, too_small.shape, too_small.ctypes.data)
    with pytest.raises(RuntimeError):
        session.run_with_iobinding(binding)
    assert not too_small.any()
    binding.bind_output("y")
    binding.clear_binding_inputs()
    with pytest.raises(RuntimeError):
        session.run_with_iobinding(binding)
    with pytest.raises(ValueError, match="session"):
        ort.InferenceSession(MODEL).run_with_iobinding(binding)


def test_memory_on_another_device_is_refused():
    with pytest.raises(strop.InputError, match="'cuda'"):
        strop.ort.OrtValue.ortvalue_from_numpy(X, "cuda", 0)
    with pytest.raises(strop.InputError, match="'cuda'"):
        strop.InferenceSession(MODEL).io_binding().bind_output("y", "cuda")


def test_running_in_the_background(ort):
    options = ort.SessionOptions()
    options.intra_op_num_threads = 2
    session = ort.InferenceSession(MODEL, options)
    called = queue.Queue()

    def callback(outputs, user_data, message):
        called.put((outputs, user_data, message, threading.get_ident()))

    session.run_async(["y"], {"x": X}, callback, "mine")
    outputs, user_data, message, thread = called.get(timeout=60)
    np.testing.assert_array_equal(outputs, [Y])
    assert (user_data, message) == ("mine", "") and thread != threading.get_ident()
    session.run_async(["y"], {"x": X[0]}, callback, None)
    outputs, _, message, _ = called.get(timeout=60)
    assert outputs == [] and "x" in message


def test_a_subclass(ort):
    class Counting(ort.InferenceSession, abc.ABC):
        def __init__(self, path):
            super().__init__(path, providers=[CPU])
            self.model = self._model = self.calls = 0

        def run(self, *arguments):
            self.calls += 1
            return super().run(*arguments)

    session = Counting(MODEL)
    np.testing.assert_array_equal(session.run(["y"], {"x": X}), [Y])
    assert session.calls == 1 and isinstance(session, ort.InferenceSession) and isinstance(session, ORIGINAL)
    assert isinstance(session, strop.InferenceSession) == (ort.InferenceSession is not ORIGINAL)


def test_a_subclass_from_before_the_swap_stays_with_onnx_runtime(monkeypatch):
    class Early(onnxruntime.InferenceSession):
        def __init__(self, path):
            onnxruntime.InferenceSession.__init__(self, path)

    monkeypatch.setattr(onnxruntime, "InferenceSession", strop.InferenceSession)
    session = Early(MODEL)
    np.testing.assert_array_equal(session.run(["y"], {"x": X}), [Y])
    assert not isinstance(session, strop.InferenceSession)


def test_a_seed_repeats_the_draws_of_later_sessions(monkeypatch):
    monkeypatch.setattr(strop.api.ort.options.process_settings, "seed", None)
    y = helper.make_tensor_value_info("y", TensorProto.FLOAT, [8])
    graph = helper.make_graph([helper.make_node("RandomNormal", [], ["y"], shape=[8])], "noise", [], [y])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]).SerializeToString()
    draws = []
    for seed in (1, 1, -1):
        strop.ort.set_seed(seed)
        draws.append(strop.InferenceSession(model).run(None, {})[0].tolist())
    assert draws[0] == draws[1] != draws[2]


@pytest.mark.system
def test_the_module_stands_in_for_onnx_runtime_without_importing_it(tmp_path):
    script = """
import sys, strop.ort
assert not [name for name in sys.modules if name.startswith("onnxruntime")]
sys.modules["onnxruntime"] = strop.ort
from onnxruntime import InferenceSession, SessionOptions
from onnxruntime.capi.onnxruntime_inference_collection import IOBinding
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument
session = InferenceSession(sys.argv[1], SessionOptions())
try:
    session.run(None, {"x": [1.0]})
except InvalidArgument:
    print(session.run(["y"], {"x": [[[[1, 1, 1]]]]})[0].tolist())
"""
    path = saved(scaling(), tmp_path / "scaling.onnx")
    ran = subprocess.run([sys.executable, "-c", script, path], capture_output=True, text=True)
    assert ran.stdout == "[[[[1.0, 2.0, 3.0]]]]\n", ran.stderr
