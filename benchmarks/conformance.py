"""Run ONNX's node cases through `strop.backend`, and count those that are right, refused and wrong.

python benchmarks/conformance.py                 all of them
python benchmarks/conformance.py -v 'gather*'    some, with the reason for each refusal
python benchmarks/conformance.py --save          also write the list of right cases
python benchmarks/conformance.py --target vulkan --each 2    on a GPU, the first two of each operator
python benchmarks/conformance.py --open          with every axis of the inputs open, compiled once, saved and loaded
python benchmarks/conformance.py --open numpy    the same graphs, evaluated in NumPy where data decides no size

A case is refused if it raises a StropError. Any other exception, a failure of a GPU's driver, or the death of the
process counts as a crash.
It is left out if its stored answer holds NumPy's random draws, which no other generator gives.
With --open, inputs after the first keep their shapes if a case needs that, as for a list of axes. It is "fixed" if it
needs a size of the first as a number too.
Some stored answers carry more rounding noise than their own tolerance allows, so a case also counts as right
within one rounding of its largest value. Those cases are listed, and the last line gives the count without them.

The status is 1 if a case is wrong or crashes, or if one in tests/data/conformance.txt is no longer right.
That list is the processor's, since a GPU may lack a type.
"""

import argparse
import multiprocessing
import sys
import tempfile
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from copy import deepcopy
from fnmatch import fnmatchcase
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx.backend.test.case.test_case import TestCase
from onnx.backend.test.loader import load_model_tests
from onnx.reference import ReferenceEvaluator

import strop.backend
from strop.codegen.interface import DriverError
from strop.compiler.driver import compile_model
from strop.compiler.options import Options
from strop.errors import OpenSizeError
from strop.frontends.onnx import Binding, read_model
from strop.frontends.onnx.structured import declared_structure
from strop.graph.graph import Constant, Graph, Value
from strop.ir.substitution import at_sizes
from strop.targets import resolve_target

RIGHT_CASES = Path(__file__).parents[1] / "tests" / "data" / "conformance.txt"
VERDICTS = ("right", "fixed", "refused", "left out", "wrong", "crashed")
BFLOAT16_TOLERANCE = 2**-6  # as in ONNX's own runner
ROUNDED = "only within one rounding of the largest value"


@cache
def cases() -> dict[str, TestCase]:
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        return {case.name.removeprefix("test_"): case for case in load_model_tests(kind="node")}


def _array(value: Any) -> Any:
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def _compare(got: Any, want: Any, case: TestCase, roundings: int) -> None:
    """By the case's own tolerance, plus some roundings of the largest value."""
    if want is None:
        return np.testing.assert_equal(got, None)
    if isinstance(want, list):
        assert isinstance(got, list), f"a sequence is wanted, not {type(got).__name__}"
        for got_part, wanted_part in zip(got, want, strict=True):
            _compare(got_part, _array(wanted_part), case, roundings)
        return None
    want = np.asarray(want)
    if want.dtype.name == "bfloat16":  # which NumPy cannot compare
        assert got.dtype == want.dtype, f"bfloat16 is wanted, not {got.dtype}"
        got, want = got.astype(np.float32), want.astype(np.float32)
        rtol = max(case.rtol, BFLOAT16_TOLERANCE)
        return np.testing.assert_allclose(got, want, rtol=rtol, atol=case.atol, strict=True)
    if want.dtype.kind != "f":
        return np.testing.assert_array_equal(got, want, strict=True)
    slack = roundings * float(np.finfo(want.dtype).eps) * float(np.abs(want[np.isfinite(want)]).max(initial=0))
    return np.testing.assert_allclose(got, want, rtol=case.rtol, atol=case.atol + slack, strict=True)


def named(model: onnx.ModelProto, inputs: Sequence[Any]) -> dict[str, Any]:
    stored = {tensor.name for tensor in model.graph.initializer}
    names = [info.name for info in model.graph.input if info.name not in stored]
    return dict(zip(names, map(_array, inputs), strict=True))


def expects_random_draws(model: onnx.ModelProto, inputs: Sequence[Any]) -> bool:
    """Whether the answer of ONNX's reference changes with the seed. That of a Dropout in inference does not."""
    opset = next((entry.version for entry in model.opset_import if not entry.domain), 1)

    def takes_seed(node: onnx.NodeProto) -> bool:
        return onnx.defs.has(node.op_type, opset) and "seed" in onnx.defs.get_schema(node.op_type, opset).attributes

    if not any(map(takes_seed, model.graph.node)):
        return False

    def answer(seed: int) -> list[bytes]:
        seeded = deepcopy(model)
        for node in filter(takes_seed, seeded.graph.node):
            others = [attribute for attribute in node.attribute if attribute.name != "seed"]
            del node.attribute[:]
            node.attribute.extend([*others, onnx.helper.make_attribute("seed", seed)])
        return [np.asarray(y).tobytes() for y in ReferenceEvaluator(seeded).run(None, named(model, inputs))]

    first = answer(1)
    return any(answer(seed) != first for seed in range(2, 6))


def read_open(model: onnx.ModelProto) -> tuple[onnx.ModelProto, Graph]:
    """The model and its graph, with every axis open, or else those of its first input."""

    def read(count: int) -> tuple[onnx.ModelProto, Graph]:
        opened = deepcopy(model)
        for info in opened.graph.input[:count]:
            for dim in info.type.tensor_type.shape.dim:
                dim.Clear()
        return opened, read_model(opened, Binding(is_open=True))

    try:
        return read(len(model.graph.input))
    except OpenSizeError:
        return read(1)


def run_in_numpy(model: onnx.ModelProto, graph: Graph, feeds: dict[str, Any]) -> list[Any]:
    is_plain = not any(declared_structure(info, "value") for info in (*model.graph.input, *model.graph.output))
    if graph.sizes.decided or not is_plain or not all(node.op.is_task for node in graph.nodes):
        return run_saved(model, graph, feeds)  # NumPy has no host function, and no signature
    feeds = {name: np.asarray(value) for name, value in feeds.items()}
    sizes = [feeds[axis.input].shape[axis.axis] for axis in graph.sizes.axes]
    unmet = graph.sizes.unmet(sizes)
    if unmet:
        raise strop.ShapeError(f"{unmet.origin} needs {unmet.condition}")
    arrays: dict[Value, Any] = {value: feeds[value.name] for value in graph.inputs}

    def array(value: Value) -> Any:
        return value.array if isinstance(value, Constant) else arrays[value]

    for node in graph.nodes:
        arrays[node] = at_sizes(node.op, sizes).evaluate(*map(array, node.inputs))
        if arrays[node].shape != at_sizes(node.shape, sizes):
            raise ValueError(f"a {node.op.kind} node of shape {list(node.shape)} gives {list(arrays[node].shape)}")
    return [array(value) for value in graph.outputs.values()]


def run_saved(model: onnx.ModelProto, graph: Graph, feeds: dict[str, Any]) -> list[Any]:
    program, _ = compile_model(model, Options.of(None, None, 1), None, strict=False)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "case.strop")
        strop.Model(program, 1).save(path)
        return strop.load(path, threads=1).run(None, feeds)


OPEN_RUNNERS = {"saved": run_saved, "numpy": run_in_numpy}


def judge(name: str, target: str | None = None, open_runner: str | None = None) -> tuple[str, str]:
    """A verdict, and its reason."""
    case = cases()[name]
    assert case.model and case.data_sets
    if expects_random_draws(case.model, case.data_sets[0][0]):
        return "left out", "its answer holds NumPy's random draws"
    try:
        with warnings.catch_warnings(action="ignore"):
            model = strop.backend.prepare(case.model, threads=1, target=target)
            runs = []
            for inputs, expected in case.data_sets:
                feeds = named(case.model, inputs)
                if open_runner:
                    runs.append((OPEN_RUNNERS[open_runner](*read_open(case.model), feeds), expected))
                else:
                    runs.append((list(model.run(feeds)), expected))
    except OpenSizeError as error:
        return "fixed", str(error)
    except strop.StropError as error:
        return "crashed" if isinstance(error, DriverError) else "refused", str(error)
    except Exception as error:
        return "crashed", repr(error)
    for roundings, remark in enumerate(("", ROUNDED)):
        try:
            for outputs, expected in runs:
                for got, want in zip(outputs, expected, strict=True):
                    _compare(got, _array(want), case, roundings)
            return "right", remark
        except (AssertionError, ValueError) as error:
            fault = str(error)
    return "wrong", fault


def judge_all(names: Sequence[str], jobs: int, **settings: Any) -> Iterator[tuple[str, str]]:
    """In other processes, which are forked so that they need not build the cases again."""
    done, workers = 0, jobs
    while done < len(names):
        try:
            with ProcessPoolExecutor(workers, multiprocessing.get_context("fork")) as pool:
                for verdict in pool.map(partial(judge, **settings), names[done:]):
                    done += 1
                    yield verdict
        except BrokenProcessPool:
            if workers == 1:  # only then is it known which case it was
                done += 1
                yield "crashed", "the process died"
            workers = jobs if workers == 1 else 1


def first_of_each_operator(names: Sequence[str], count: int) -> list[str]:
    """Those that expand a function count as their first operator."""
    groups: dict[str, list[str]] = {}
    for name in names:
        model = cases()[name].model
        assert model
        groups.setdefault(model.graph.node[0].op_type, []).append(name)
    return [name for group in groups.values() for name in group[:count]]


def is_gpu(target: str) -> bool:
    """Asked in another process, as a driver does not survive a fork."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(resolve_target, target).result().gpu is not None


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("patterns", nargs="*", metavar="GLOB", help="of names, without test_")
    parser.add_argument("-v", "--verbose", action="store_true")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--save", action="store_true")
    parser.add_argument("--target", help="such as opencl or vulkan; by default this processor")
    parser.add_argument("--each", type=int, metavar="N", help="only the first N cases of each operator")
    parser.add_argument("--open", nargs="?", const="saved", choices=OPEN_RUNNERS, help="leave every axis open")
    args = parser.parse_args()
    if args.save and (args.patterns or args.each or args.target or args.open):
        parser.error("--save needs all the cases, with their own shapes, on this processor")
    if args.open and args.target:
        parser.error("--open runs on this processor. Leave out --target")
    try:
        has_list = not args.save and not (args.target and is_gpu(args.target))
    except strop.StropError as error:
        parser.error(str(error))
    names = [name for name in cases() if any(fnmatchcase(name, glob) for glob in args.patterns or ["*"])]
    names = first_of_each_operator(names, args.each) if args.each else names
    if not names:
        parser.error("no case has such a name")
    listed, verdicts = set(RIGHT_CASES.read_text().split()) if has_list else set(), {}
    judged = judge_all(names, args.jobs, target=args.target, open_runner=args.open)
    strictly_right = 0
    for name, (verdict, reason) in zip(names, judged, strict=True):
        verdicts[name] = verdict
        if verdict == "right" and reason != ROUNDED:
            strictly_right += 1
        is_fault = verdict in ("wrong", "crashed") or (verdict != "right" and name in listed)
        if is_fault or reason == ROUNDED or (args.verbose and reason):
            print(f"{verdict}: {name}: {' '.join(reason.split())[:300]}", flush=True)
    counts = Counter(verdicts.values())
    shown = [verdict for verdict in VERDICTS if args.open or verdict != "fixed"]
    print(f"{len(names)} cases of onnx {onnx.__version__}: " + ", ".join(f"{counts[v]} {v}" for v in shown))
    print(f"{strictly_right} are right within ONNX's own tolerances")
    if args.save:
        RIGHT_CASES.write_text("".join(f"{name}\n" for name in sorted(names) if verdicts[name] == "right"))
    if lost := [name for name in names if name in listed and verdicts[name] not in ("right", "fixed")]:
        print(f"No longer right: {', '.join(lost)}")
    return 1 if lost or counts["wrong"] or counts["crashed"] else 0


if __name__ == "__main__":
    sys.exit(main())
