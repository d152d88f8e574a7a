"""Run ONNX's node cases through `strop.backend`, and count those that are right, refused and wrong.

python benchmarks/conformance.py                 all of them
python benchmarks/conformance.py -v 'gather*'    some, with the reason for each refusal
python benchmarks/conformance.py --save          also write the list of right cases
python benchmarks/conformance.py --target vulkan --each 2    on a GPU, the first two of each operator

A case is refused if it raises a StropError. Any other exception, a failure of a GPU's driver, or the death of the
process counts as a crash.
Some stored answers carry more rounding noise than their own tolerance allows, so a case also counts as right
within one rounding of its largest value. Those cases are listed.

The status is 1 if a case is wrong or crashes, or if one in tests/data/conformance.txt is no longer right.
That list is the processor's, since a GPU may lack a type.
"""

import argparse
import multiprocessing
import sys
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from fnmatch import fnmatchcase
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx.backend.test.case.test_case import TestCase
from onnx.backend.test.loader import load_model_tests

import strop.backend
from strop.codegen.interface import DriverError
from strop.targets import resolve_target

RIGHT_CASES = Path(__file__).parents[1] / "tests" / "data" / "conformance.txt"
VERDICTS = ("right", "refused", "wrong", "crashed")
ROUNDED = "only within one rounding of the largest value"


@cache
def cases() -> dict[str, TestCase]:
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        return {case.name.removeprefix("test_"): case for case in load_model_tests(kind="node")}


def _array(value: Any) -> Any:
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def _compare(got: Any, want: Any, case: TestCase, roundings: int) -> None:
    """By the case's own tolerance, plus some roundings of the largest value."""
    want = np.asarray(want)
    if want.dtype.kind != "f":
        return np.testing.assert_array_equal(got, want, strict=True)
    slack = roundings * float(np.finfo(want.dtype).eps) * float(np.abs(want[np.isfinite(want)]).max(initial=0))
    return np.testing.assert_allclose(got, want, rtol=case.rtol, atol=case.atol + slack, strict=True)


def judge(name: str, target: str | None = None) -> tuple[str, str]:
    """A verdict, and its reason."""
    case = cases()[name]
    assert case.model and case.data_sets
    try:
        with warnings.catch_warnings(action="ignore"):
            model = strop.backend.prepare(case.model, threads=1, target=target)
            runs = [(model.run(list(map(_array, inputs))), expected) for inputs, expected in case.data_sets]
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


def judge_all(names: Sequence[str], jobs: int, target: str | None = None) -> Iterator[tuple[str, str]]:
    """In other processes, which are forked so that they need not build the cases again."""
    done, workers = 0, jobs
    while done < len(names):
        try:
            with ProcessPoolExecutor(workers, multiprocessing.get_context("fork")) as pool:
                for verdict in pool.map(partial(judge, target=target), names[done:]):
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
    args = parser.parse_args()
    if args.save and (args.patterns or args.each or args.target):
        parser.error("--save needs all the cases, on this processor")
    try:
        has_list = not args.save and not (args.target and is_gpu(args.target))
    except strop.StropError as error:
        parser.error(str(error))
    names = [name for name in cases() if any(fnmatchcase(name, glob) for glob in args.patterns or ["*"])]
    names = first_of_each_operator(names, args.each) if args.each else names
    if not names:
        parser.error("no case has such a name")
    listed, verdicts = set(RIGHT_CASES.read_text().split()) if has_list else set(), {}
    for name, (verdict, reason) in zip(names, judge_all(names, args.jobs, args.target), strict=True):
        verdicts[name] = verdict
        is_fault = verdict in ("wrong", "crashed") or (verdict != "right" and name in listed)
        if is_fault or reason == ROUNDED or (args.verbose and reason):
            print(f"{verdict}: {name}: {' '.join(reason.split())[:300]}", flush=True)
    counts = Counter(verdicts.values())
    print(f"{len(names)} cases of onnx {onnx.__version__}: " + ", ".join(f"{counts[v]} {v}" for v in VERDICTS))
    if args.save:
        RIGHT_CASES.write_text("".join(f"{name}\n" for name in sorted(names) if verdicts[name] == "right"))
    if lost := [name for name in names if name in listed and verdicts[name] != "right"]:
        print(f"No longer right: {', '.join(lost)}")
    return 1 if lost or counts["wrong"] or counts["crashed"] else 0


if __name__ == "__main__":
    sys.exit(main())
