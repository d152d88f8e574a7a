"""Show that a change leaves generated code as it was.

    python scripts/compare_code.py COMMIT [MODEL...] [--targets avx2,neon,opencl]

It compiles the models to text, under that commit and under the working tree, and lists the kernels that differ: each
with its default schedule and with a few others, drawn by seed. With no model it takes some built-in ones.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from random import Random

ROOT = Path(__file__).parent.parent
MODELS = ["zoo:resnet18", "zoo:mobilenet_v2", "zoo:unet", "zoo:spectrogram"]


def digests(models: list[str], targets: list[str], draws: int) -> Iterator[tuple[str, str]]:
    from strop.compiler.build import code_digest
    from strop.compiler.options import Options
    from strop.compiler.prepare import prepare
    from strop.extend import Space
    from strop.graph.catalog import ModelTraits

    default_schedule = sys.modules[Space.__module__].default_schedule  # whichever module holds them in that commit

    for target in targets:
        options = Options.of(target=target, threads=2)
        for source in models:
            graph = prepare(source, options).graph
            kernels = {k.variant: k.name for k in (*graph.kernels, *(joint.kernel for joint in graph.joints))}
            # An open kernel needs the sizes to expect. Commits from before open sizes have one set of traits for all.
            if hasattr(ModelTraits, "by_variant"):
                traits = ModelTraits.by_variant(graph)
            else:
                traits = dict.fromkeys(kernels, ModelTraits.of(graph))
            for variant, name in kernels.items():
                workload = options.workload(variant, traits[variant])
                space, random = Space(workload), Random(variant.id)
                for number, schedule in enumerate([default_schedule(workload), *map(space.draw, [random] * draws)]):
                    digest = code_digest(variant, schedule, options.target)
                    yield f"{target} {source} {name} #{number}", f"{variant.id} {digest} {schedule}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("commit")
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--targets", default="avx2,neon")
    parser.add_argument("--draws", type=int, default=1, help="schedules of each kernel besides its default")
    parser.add_argument("--list", action="store_true", help=argparse.SUPPRESS)  # what each side runs
    args = parser.parse_args()
    if args.list:
        json.dump(dict(digests(args.models, args.targets.split(","), args.draws)), sys.stdout)
        return 0
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.check_output(["git", "archive", "--end-of-options", args.commit, "src"], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        command = [sys.executable, __file__, *sys.argv[1:], "--list"]
        sides = [
            subprocess.Popen(command, env=os.environ | {"PYTHONPATH": str(Path(tree, "src"))}, stdout=subprocess.PIPE)
            for tree in (folder, ROOT)
        ]
        outputs = [side.communicate()[0] for side in sides]
    if any(side.returncode for side in sides):
        return 2
    old, new = map(json.loads, outputs)
    changed = [key for key in old | new if old.get(key) != new.get(key)]
    for key in changed:
        print(f"{key}\n  was {old.get(key)}\n  now {new.get(key)}")
    print(f"{len(changed)} of {len(old | new)} kernels differ.")
    return int(bool(changed))


if __name__ == "__main__":
    sys.exit(main())
