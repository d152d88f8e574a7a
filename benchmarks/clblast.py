#!/usr/bin/env python3
"""Strop's tuned matrix product on an OpenCL device, beside CLBlast's SGEMM on the same device and queue.

Both sides are timed from the call to its completion, in alternating turns, with their operands already on the device.
CLBlast runs with the parameters that it ships. It is given the right operand both plain and transposed, and a buffer
for its temporary matrices; its faster form counts. Exits with status 1 if an answer is wrong.
"""

import argparse
import ctypes
import ctypes.util
import statistics
import sys
import tempfile
import time
from collections import deque
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
from arguments import duration
from markdown_tables import heading, row
from onnx import helper, numpy_helper

import strop
from strop.codegen.gpu.drivers.driver import Dispatch, Memory
from strop.codegen.gpu.drivers.opencl import OpenCl
from strop.codegen.gpu.drivers.opening import driver_of
from strop.codegen.gpu.regions import uploaded
from strop.compiler.accuracy import BUDGET, relative_error
from strop.compiler.build import build
from strop.compiler.options import Options
from strop.compiler.plan import choose_plan
from strop.compiler.prepare import prepare
from strop.errors import InputError, StropError
from strop.ir.loops import Array
from strop.records.exchange import open_records
from strop.report.peers.comparison import speedup
from strop.report.peers.rotation import MIN_ROUNDS

SHAPES = ("128x384x1536", "197x192x768", "784x512x128")  # from minilm, vit_tiny and resnet50
_ROW_MAJOR, _PLAIN, _TRANSPOSED = 101, 111, 112
_CALLS_A_TURN = 5


class Product(NamedTuple):
    start: Callable[[], object]
    output: Memory


def sizes(text: str) -> tuple[int, int, int]:
    rows, depth, columns = map(int, text.split("x"))
    if min(rows, depth, columns) < 1:
        raise ValueError(text)
    return rows, depth, columns


def product_model(a: Array, b: Array, is_constant: bool) -> onnx.ModelProto:
    shapes = {"a": a.shape, "b": b.shape, "c": (len(a), b.shape[1])}
    *inputs, output = (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, x) for name, x in shapes.items())
    weights, node = [numpy_helper.from_array(b, "b")] * is_constant, helper.make_node("MatMul", ["a", "b"], ["c"])
    graph = helper.make_graph([node], "product", inputs[: 2 - is_constant], [output], weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)])


def strop_product(driver: OpenCl, a: Array, b: Array, is_constant: bool, settings: argparse.Namespace) -> Product:
    model, options = product_model(a, b, is_constant), Options.of(None, settings.target, None)
    with tempfile.TemporaryDirectory(prefix="strop-bench-") as folder:
        (database := Path(folder) / "tuning.db").touch()
        if settings.time:
            strop.tune(model, target=settings.target, time=settings.time, db=database)
        with open_records(database) as store:
            ((variant, choice),) = choose_plan(prepare(model, options), options, store).choices.items()
    print(f"  {choice.schedule}", file=sys.stderr)
    built = build(variant, choice.schedule, options.target)
    operands = [uploaded(driver, built.packings[at](x) if at in built.packings else x) for at, x in enumerate((a, b))]
    output = driver.allocate(variant.output.type.nbytes)
    arguments = [(memory, 0) for memory in (*operands, output, driver.allocate(built.shared_bytes))]
    return Product(
        driver.batch([Dispatch(kernel, arguments) for kernel in driver.compile(built.code.decode())]).submit, output
    )


def clblast_product(library: ctypes.CDLL, driver: OpenCl, a: Array, b: Array, form: int) -> Product:
    size, handle = ctypes.c_size_t, ctypes.c_void_p
    stored, (rows, depth), columns = np.ascontiguousarray(b.T) if form == _TRANSPOSED else b, a.shape, b.shape[1]
    memories = [uploaded(driver, x) for x in (a, stored, np.zeros((rows, columns), np.float32))]
    problem = (_ROW_MAJOR, _PLAIN, form, size(rows), size(columns), size(depth))
    places = [(size(0), size(pitch)) for pitch in (depth, stored.shape[1], columns)]
    queue, needed = ctypes.pointer(handle(driver.queue.int_ptr)), size()

    def checked(status: int) -> None:
        if status:
            raise StropError(f"CLBlast failed with status {status}")

    checked(
        library.CLBlastSGemmTempBufferSize(*problem, *places[0], *places[1], *places[2], queue, ctypes.byref(needed))
    )
    memories.append(driver.allocate(needed.value))

    def start() -> None:
        x, y, z, spare = (handle(memory.int_ptr) for memory in memories)
        operands = (ctypes.c_float(1), x, *places[0], y, *places[1], ctypes.c_float(0), z, *places[2])
        checked(library.CLBlastSgemmWithTempBuffer(*problem, *operands, queue, None, spare))

    return Product(start, memories[2])


def interleaved(driver: OpenCl, products: Mapping[str, Product], seconds: float) -> dict[str, list[list[float]]]:
    """For each, the times of its calls in every round."""

    def timed(product: Product) -> float:
        start = time.perf_counter()
        product.start()
        driver.queue.finish()
        return time.perf_counter() - start

    order, deadline = deque(products), time.monotonic() + seconds
    rounds: dict[str, list[list[float]]] = {name: [] for name in products}
    while len(rounds[order[0]]) < MIN_ROUNDS or time.monotonic() < deadline:
        for name in order:
            rounds[name].append([timed(products[name]) for _ in range(_CALLS_A_TURN)])
        order.rotate()
    return rounds


def compare(library: ctypes.CDLL, driver: OpenCl, shape: tuple[int, int, int], settings: argparse.Namespace) -> bool:
    """Print a shape's rows of the table, and return whether every answer was right."""
    a, b = (np.random.default_rng(at).standard_normal(shape[at : at + 2], np.float32) for at in range(2))
    ours = {name: strop_product(driver, a, b, name == "constant", settings) for name in ("constant", "run-time")}
    theirs = {str(form): clblast_product(library, driver, a, b, form) for form in (_PLAIN, _TRANSPOSED)}
    errors, want = {}, a.astype(np.float64) @ b
    for name, product in (ours | theirs).items():
        product.start()
        driver.read(product.output, 0, got := np.empty(want.shape, np.float32))
        errors[name] = relative_error([got], [want])
    rounds = interleaved(driver, ours | theirs, settings.seconds)
    medians = {name: statistics.median(map(statistics.median, times)) for name, times in rounds.items()}
    peer = min(theirs, key=medians.__getitem__)
    for name in ours:
        times = (f"{1e3 * medians[side]:.2f}" for side in (name, peer))
        ratio, error = f"{speedup(rounds[name], rounds[peer]):.2f}x", f"{max(errors[name], errors[peer]):.0e}"
        print(row("x".join(map(str, shape)), name, *times, ratio, error), flush=True)
    return max(errors.values()) <= BUDGET


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("shapes", nargs="*", type=sizes, default=list(map(sizes, SHAPES)), metavar="ROWSxDEPTHxCOLUMNS")
    add("--target", default="opencl", help="an OpenCL device (%(default)s)")
    add("--time", type=duration, default="30", help="seconds of tuning each product; 0 skips it (%(default)s)")
    add("--seconds", type=duration, default="5", help="seconds for each shape's comparison (%(default)s)")
    settings = parser.parse_args()
    try:
        if not (path := ctypes.util.find_library("clblast")):
            raise InputError("CLBlast is not installed. On Debian: apt install libclblast1")
        target = Options.of(None, settings.target, None).target
        if not target.gpu or not isinstance(driver := driver_of(target), OpenCl):
            raise InputError("CLBlast needs an OpenCL device. Give --target opencl, or opencl:NUMBER")
        print(f"{target.gpu.name}, {target.gpu.units} units; {settings.time:g} s of tuning each\n")
        print(*heading("Product", "Right operand", "Strop, ms", "CLBlast, ms", "Speed-up", "Error"), sep="\n")
        verdicts = [compare(ctypes.CDLL(path), driver, shape, settings) for shape in settings.shapes]
    except StropError as error:
        parser.error(str(error))
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
