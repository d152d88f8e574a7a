"""The page on operators, from the converters, ONNX's schemas and the list of right conformance cases."""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

import onnx

from references.text import paragraph
from strop.frontends.onnx.converters import CONVERTERS
from strop.frontends.onnx.converters.registry import LIMITS
from strop.frontends.onnx.functions import is_function

ROOT = Path(__file__).parents[2]
MICROSOFT = "com.microsoft."
CASE_NAMES = {"NegativeLogLikelihoodLoss": "nllloss", "SoftmaxCrossEntropyLoss": "sce"}  # where ONNX abbreviates

HEAD = """\
# Operators

<!-- `make references` writes this page from the converters. Edit those, not this file. -->

This page lists the ONNX operators that Strop runs, with the limits of each. [Which models run](models.md) has the
rules that hold for all of them.

Some operators need an input to be *constant*. That means that its value follows from the weights and the fixed shapes
alone. Any other input, such as a shape or a count, may also depend on [open sizes](../explanation/sizes.md) or
[on data](../explanation/control-flow.md#sizes-from-data).
"""

OPEN_SIZES = """\
## Open sizes

An open size is one that is known only when the model runs. Every operator takes open sizes, except in the cases below.
A model with one of these cases is compiled again for each new shape, and a warning names the node. You cannot save such
a model until `dims` or `shapes` fixes that size.

| Operator | Needs as a number |
|---|---|
| Any with an input of sizes or axes, such as a shape | the length of that input |
| CausalConvWithState | the shape of its weights |
| DeformConv | the size of its window, unless `kernel_shape` gives it |
| GatherND | the last axis of its indices, which decides the output's rank |
| Squeeze without axes | its sizes, if more than five of them could be 1 |
| [Custom operators](../extending/operators.md#open-sizes) | every size, unless they declare `handles_open_sizes` |

Two cases work, but slowly. A DFT or STFT whose length is open computes its table again on each run. A convolution whose
weights have an open shape gets an automatic schedule instead of a fast template.
"""


def has_pinned_onnx() -> bool:
    return f"onnx=={onnx.__version__}" in (ROOT / "constraints.txt").read_text().split()


def _listed(names: Iterable[str]) -> str:
    return ", ".join(sorted((name.removeprefix(MICROSOFT) for name in names), key=str.lower))


def _section(title: str, names: Iterable[str]) -> str:
    by_limit = defaultdict(list)
    for name in names:
        by_limit[LIMITS.get(name, "")].append(name)
    free = paragraph(f"These have no limits of their own: {_listed(by_limit.pop(''))}.")
    rows = sorted((f"| {_listed(group)} | {limit} |\n" for limit, group in by_limit.items()), key=str.lower)
    return f"## {title}\n\n{free}\n| Operator | Limits |\n|---|---|\n{''.join(rows)}"


def converted() -> str:
    """The part of the page that does not depend on the installed onnx."""
    standard = _section("Standard operators", (name for name in CONVERTERS if not name.startswith(MICROSOFT)))
    return standard + "\n" + _section("`com.microsoft`", (name for name in CONVERTERS if name.startswith(MICROSOFT)))


def _unconverted() -> str:
    """A function counts as working only if a case of its own is right, since its body may need what Strop lacks."""
    right = [name.replace("_", "") for name in (ROOT / "tests/data/conformance.txt").read_text().split()]
    expanded, refused, domains = [], [], set()
    for schema in onnx.defs.get_all_schemas():
        name = f"{schema.domain}.{schema.name}".lstrip(".")
        prefix = CASE_NAMES.get(schema.name, schema.name.lower())
        if name in CONVERTERS:
            continue
        if is_function(schema) and any(case.startswith(prefix) for case in right):
            expanded.append(name)
        elif schema.domain:
            domains.add(f"`{schema.domain}`")
        else:
            refused.append(name)
    parts = [
        "## Standard functions\n",
        paragraph(f"These expand into the operators above, and have their limits: {_listed(expanded)}."),
        "## Refused\n",
        paragraph(f"{_listed(refused)}; and the domains {_listed(domains)}."),
    ]
    return "\n".join(parts)


def page() -> str:
    return "\n".join([HEAD, converted(), OPEN_SIZES, _unconverted()])
