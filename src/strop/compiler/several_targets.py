"""The programs that a model needs for several targets."""

from collections.abc import Sequence
from dataclasses import replace

import msgspec
import numpy as np

from strop.codegen.back_ends import target_of
from strop.codegen.program import Program
from strop.targets import Target
from strop.targets.lists import preference


def distinct_programs(targets: Sequence[Target], programs: Sequence[Program]) -> dict[Target, Program]:
    """Return the programs to keep, by the targets that they were compiled for, the best first.

    Of programs with the same code, only that of the least capable target is kept, since it serves the others.
    """
    kept: dict[Target, Program] = {}
    for target, program in sorted(zip(targets, programs), key=lambda pair: -preference(pair[0])):
        if any(_are_alike(program, other) for other in kept.values()):
            continue
        needed = target_of(program.manifest)
        if any(lesser.covers(needed) and lesser.system == needed.system for lesser in kept):
            # Only its records differ. If it asked for no more than it uses, it would take the lesser one's machines.
            manifest = msgspec.structs.replace(program.manifest, extensions=tuple(sorted(target.extensions)))
            program = replace(program, manifest=manifest)
        kept[target] = program
    return {target: kept[target] for target in sorted(kept, key=preference)}


def _are_alike(first: Program, second: Program) -> bool:
    if first.objects != second.objects or first.manifest.threads != second.manifest.threads:
        return False
    return np.array_equal(first.weights, second.weights)
