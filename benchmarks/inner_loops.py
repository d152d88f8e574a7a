"""Read the assembly of the kernels' inner loops, for processors that may not be at hand.

For typical layers and every tile that their templates offer, this finds the loops that multiply, counts the vectors
that they move to and from the stack, and asks llvm-mca for their multiply-adds a cycle. That is a static model of a
core with every load in its first-level cache, and no measurement.
"""

import argparse
import re
import shutil
import subprocess
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import median
from typing import Any

from markdown_tables import heading, row

from strop.codegen.back_ends import back_end_of
from strop.codegen.space import Space
from strop.graph.layout.blocks import blocked
from strop.graph.standard import make_task, standard_variant
from strop.graph.task import Variant
from strop.ir.tensor import TensorType
from strop.targets import TARGETS, Target
from strop.templates import Schedule, Template, Workload
from strop.templates.auto import Auto
from strop.templates.cpu.attention import BlockedAttention
from strop.templates.cpu.direct import DirectConv
from strop.templates.cpu.matmul import TiledMatMul
from strop.templates.cpu.sliding import DepthwiseConv
from strop.templates.cpu.strassen import Strassen
from strop.templates.cpu.winograd import Winograd

CORES = {"neon": ("cortex-a55", "cortex-a72", "apple-m1"), "avx512": ("skylake-avx512",), "avx2": ("skylake", "znver3")}
MCA = next(filter(None, map(shutil.which, ["llvm-mca", *(f"llvm-mca-{n}" for n in range(30, 13, -1))])), None)

_TILE_KNOBS = ("tile", "score_tile", "value_tile", "run")
_MULTIPLY_ADD = re.compile(r"fmla|vfmadd\d+ps")
_STACK_VECTOR = re.compile(r"\b[qdsv]\d+\b.*\[sp\b|%[xyz]mm.*\(%rsp\)|\(%rsp\).*%[xyz]mm")
_TURNS = 50


def _variant(kind: str, *shapes: tuple[int, ...], **attributes: int) -> Variant:
    return standard_variant(make_task(kind, [TensorType(shape) for shape in shapes], attributes))


def _in_blocks(variant: Variant) -> Variant:
    x, *others = variant.inputs
    return replace(variant, inputs=(blocked(x.type), *others))


_CONV = _variant("conv", (1, 128, 28, 28), (128, 128, 3, 3), pads=1)
_PRODUCT = _variant("matmul", (128, 384), (384, 1536))
LAYERS: dict[str, tuple[type[Template], Variant]] = {
    "direct 3x3": (DirectConv, _CONV),
    "direct 1x1": (DirectConv, _variant("conv", (1, 256, 14, 14), (1024, 256, 1, 1))),
    "direct 3x3, blocked": (DirectConv, _in_blocks(_CONV)),
    "direct 7x7, 3 channels": (DirectConv, _variant("conv", (1, 3, 224, 224), (64, 3, 7, 7), pads=3, strides=2)),
    "direct 3x3, 3 channels": (DirectConv, _variant("conv", (1, 3, 224, 224), (32, 3, 3, 3), pads=1, strides=2)),
    "winograd": (Winograd, _CONV),
    "matmul": (TiledMatMul, _PRODUCT),
    "strassen": (Strassen, _PRODUCT),
    "attention": (BlockedAttention, _variant("attention", (12, 128, 64), (12, 64, 128), (12, 128, 64))),
    "depthwise 3x3": (DepthwiseConv, _variant("conv", (1, 144, 56, 56), (144, 1, 3, 3), pads=1, groups=144)),
    "depthwise 5x5": (DepthwiseConv, _variant("conv", (1, 240, 28, 28), (240, 1, 5, 5), pads=2, groups=240)),
    "depthwise 5x5, stride 2": (
        DepthwiseConv,
        _variant("conv", (1, 96, 56, 56), (96, 1, 5, 5), pads=2, strides=2, groups=96),
    ),
    "groups of 4": (DepthwiseConv, _variant("conv", (1, 128, 56, 56), (128, 4, 3, 3), pads=1, groups=32)),
    "auto": (Auto, _PRODUCT),
}


@dataclass(frozen=True)
class Loop:
    instructions: tuple[str, ...]

    @property
    def multiply_adds(self) -> list[str]:
        return list(filter(_MULTIPLY_ADD.match, self.instructions))

    @property
    def spills(self) -> list[str]:
        return list(filter(_STACK_VECTOR.search, self.instructions))

    @property
    def is_product(self) -> bool:
        """Transforms and activations multiply too, but they store what they make."""
        stores = (line for line in self.instructions if re.match(r"st[rpu1]|vmov\w+ %[xyz]mm\d+, .*\(", line))
        return bool(self.multiply_adds) and all(map(_STACK_VECTOR.search, stores))


def product_loops(variant: Variant, schedule: Schedule, target: Target) -> list[Loop]:
    """The innermost loops that sum products, the longest first. Narrow tiles at the edges have their own."""
    text = back_end_of(target).listings(schedule.lower(variant, target)).asm
    loops = (loop for loop in _innermost_loops(text) if loop.is_product)
    return sorted(loops, key=lambda loop: -len(loop.multiply_adds))


def _innermost_loops(assembly: str) -> Iterator[Loop]:
    """A loop runs from a label to the first jump back to it, and may have branches inside."""
    instructions: list[str] = []
    starts: dict[str, int] = {}  # of the labels since the last loop
    for line in assembly.splitlines():
        if label := re.match(r"(\.LBB\w+):", line):
            starts[label[1]] = len(instructions)
        elif line.startswith("\t") and not line.startswith("\t."):
            words = line.split()
            if words and words[-1] in starts:
                yield Loop(tuple(instructions[starts[words[-1]] :]))
                starts.clear()
            instructions.append(" ".join(words))


def schedules(layer: str, target: Target) -> list[Schedule]:
    """The template's best estimate, then the same with each other tile that it offers."""
    template, variant = LAYERS[layer]
    workload = Workload(variant, target)
    choices = template.choices(workload)
    best = Space(workload, choices={template: choices}).promising[0]
    changes: list[dict[str, Any]] = [{knob: value} for knob in _TILE_KNOBS for value in choices.get(knob, ())]
    others = (replace(best, **change) for change in changes)
    return list(dict.fromkeys([best, *others]))


def shares_of_peak(loops: Sequence[Loop], target: Target, core: str) -> list[float]:
    """For each loop, the cycles that its multiply-adds keep their units busy, over the cycles of the whole."""
    assert MCA
    regions = [region for loop in loops for region in (loop.multiply_adds, loop.instructions)]
    text = "".join("\n".join(["# LLVM-MCA-BEGIN", *region, "# LLVM-MCA-END\n"]) for region in regions)
    options = [f"-mtriple={target.triple}", f"-mcpu={core}", f"-iterations={_TURNS}", "-all-views=0", "-summary-view"]
    report = subprocess.run([MCA, *options], input=text, capture_output=True, text=True, check=True).stdout
    least = re.findall(r"Block RThroughput: +([\d.]+)", report)[::2]
    taken = re.findall(r"Total Cycles: +(\d+)", report)[1::2]
    return [float(busy) * _TURNS / int(cycles) for busy, cycles in zip(least, taken, strict=True)]


def table(target: Target, layers: Sequence[str], cores: Sequence[str]) -> Iterator[str]:
    yield from heading(f"`{target.name}`", "Default tile", "Tiles", "That spill", *cores)
    for layer in layers:
        offered = schedules(layer, target)
        loops = [product_loops(LAYERS[layer][1], schedule, target) for schedule in offered]
        tiles = re.findall(rf"\b(?:{'|'.join(_TILE_KNOBS)})=(\w+)", str(offered[0]))
        spilling = sum(any(loop.spills for loop in own) for own in loops)
        shares = (shares_of_peak([own[0] for own in loops], target, core) for core in cores)
        cells = (f"{own[0]:.0%} ({min(own):.0%}, {median(own):.0%}, {max(own):.0%})" for own in shares)
        yield row(layer, ", ".join(tiles), str(len(offered)), str(spilling), *cells)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", action="append", choices=CORES, help="repeatable; by default, all")
    parser.add_argument("--layer", action="append", choices=LAYERS, help="repeatable; by default, all")
    arguments = parser.parse_args()
    if MCA:
        print("Share of the modelled peak: the default tile's, then the worst, median and best of all tiles.")
    else:
        print("llvm-mca is not installed, so only spills are counted.")
    for name in arguments.target or CORES:
        print()
        for line in table(TARGETS[name], arguments.layer or list(LAYERS), CORES[name] if MCA else ()):
            print(line, flush=True)


if __name__ == "__main__":
    main()
