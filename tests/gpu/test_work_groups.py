"""An OpenCL driver that allows a kernel smaller work-groups than its device does."""

import numpy as np
import pytest
from gpu.harness import assert_right, drawn_case, target_for
from graph.models import Net
from networks import convolutions, error_against_onnxruntime

import strop
from strop.codegen.gpu.back_end import GpuBackEnd
from strop.codegen.gpu.drivers.opening import driver_of
from strop.codegen.gpu.shader import stages_of
from strop.codegen.space import default_schedule
from strop.compiler.build import build
from strop.compiler.options import Options
from strop.compiler.prepare import prepare
from strop.measure.process import Raised
from strop.measure.sent_graphs import GraphSender
from strop.measure.trial import Outcome, Round, build_round, measure_round
from strop.measure.work import models
from strop.measure.work.stopwatch import Timer
from strop.runtime import read_program

pytestmark = pytest.mark.system

NETWORK = convolutions((8, 3))
ALLOWED = 6


@pytest.fixture
def lower_the_limit(monkeypatch):
    driver = driver_of(target_for("opencl"))
    cl = pytest.importorskip("pyopencl")

    def limit(kernel, parameter, device):
        assert parameter == cl.kernel_work_group_info.WORK_GROUP_SIZE
        return ALLOWED

    def lower():
        monkeypatch.setattr(cl.Kernel, "get_work_group_info", limit)
        driver.compiled.cache_clear()

    yield lower
    driver.compiled.cache_clear()


def largest_group(model, path):
    model.save(path)
    return max(launch.threads for text in read_program(path).objects for launch, _ in stages_of(text.decode()))


def test_a_file_that_exceeds_the_limit_is_refused_and_compiling_again_mends_it(lower_the_limit, tmp_path):
    path = tmp_path / "model.strop"
    assert largest_group(strop.compile(NETWORK, target="opencl"), path) > ALLOWED
    lower_the_limit()
    words = rf"cannot run, because its work-groups have \d+ threads, and the driver allows {ALLOWED} for this kernel\n"
    with pytest.raises(strop.StropError, match=words + "Compile the model for this device"):
        strop.load(path)
    assert largest_group(strop.compile(NETWORK, target="opencl"), path) <= ALLOWED
    assert error_against_onnxruntime(strop.load(path), NETWORK) < 1e-5


def test_kernels_with_teams_or_with_no_knobs_are_fitted_too(lower_the_limit):
    lower_the_limit()
    net = Net()
    model = net.model(net.Softmax(net.Det(net.input(3, 70, 2, 2))))
    assert error_against_onnxruntime(strop.compile(model, target="opencl"), model, net.feeds) < 1e-5


class ThisProcess:
    """In place of a worker, which would not see the lower limit."""

    def call(self, timeout, function, *args):
        try:
            return function(*args)
        except strop.StropError as error:
            raise Raised(str(error)) from None


def test_a_trial_that_exceeds_the_limit_fails_and_the_whole_model_still_runs(lower_the_limit):
    lower_the_limit()
    options = Options(target_for("opencl", is_cpu=False, vector_lanes=1), 1)  # whose defaults have large groups
    model = prepare(NETWORK, options)
    workloads = options.workloads(model.graph)
    plan = {workload.variant: default_schedule(workload) for workload in workloads}
    convolution = next(workload for workload in workloads if workload.task.op.kind == "conv")
    outcome = Outcome(plan[convolution.variant])
    round = Round(convolution, [outcome], Timer())
    build_round(ThisProcess(), round)
    measure_round(ThisProcess(), round)
    assert outcome.status == "build_error" and f"allows {ALLOWED} for this kernel" in outcome.detail

    feeds = {"x": np.ones((1, 8, 12, 12), "float32")}
    built = {variant: build(variant, schedule, options.target) for variant, schedule in plan.items()}
    models.open_model([models.Request(feeds)], options.target, 1)
    models.load_plan("default", GraphSender().send(model.graph), plan, built, keep=())
    (got,) = models.run_plan("default", [0])[0].outputs
    models.close_model()
    np.testing.assert_allclose(got, strop.compile(NETWORK).run(None, feeds)[0], atol=1e-5)


@pytest.mark.parametrize("template", GpuBackEnd.templates, ids=lambda template: template.template)
def test_any_template_can_be_narrowed_to_one_thread(template):
    variant, schedule, arrays = drawn_case(template, target_for("opencl", is_cpu=False), seed=0, most_flops=1e6)
    assert_right(variant, schedule, target_for("opencl", is_cpu=False, most_threads=1), arrays)
