"""What templates must leave to `DType`, the dot table and `fitted`, so that they serve other types and machines."""

import ast
import re
from pathlib import Path

import pytest

import strop.templates
from strop.templates import fitted

ROOT = Path(strop.templates.__file__).parent
# These hold the public interface, in which float32 is the default. Strips pass float32 between their layers.
INTERFACE = {"template.py", "operands.py", "register_tile", "strips.py"}
# These convert between types that an operator's definition names, as quantising does, or count in integers.
CONVERSIONS = {"quantizing.py", "quantized_epilogue.py", "value_range.py", "channel_totals.py", "integer_winograd.py"}
CONVERSIONS |= {"recurrent.py", "recurrent_kernel.py", "scalars.py", "visible_keys.py", "packed"}
# These round float32 to the precisions that they name.
CONVERSIONS |= {"rounding", "rounded_direct.py", "rounded_bands.py", "winograd_rounded.py"}
CONVERSIONS |= {"rounded_attention.py", "rounded_attention_kernel.py", "rounded_direct_estimate.py", "rounded_heads.py"}
CONVERSIONS |= {"paired"}  # it scales rows with the same code, which knows only float32
SOURCES = sorted(path for path in ROOT.rglob("*.py") if not {path.name, path.parent.name} & (INTERFACE | CONVERSIONS))

TYPE_NAME = re.compile(r"(^|_)(b?float|u?int)\d+$", re.IGNORECASE)
BYTE_COUNT = re.compile(r"bytes|_in_l\d")


def words_of(node):
    for part in ast.walk(node):
        match part:
            case ast.Name(word) | ast.Attribute(attr=word) | ast.alias(word) | ast.Constant(str(word)):
                yield word


def type_names(tree):
    return [word for word in words_of(tree) if TYPE_NAME.search(word)]


def element_sizes(tree):
    """Products with a literal 4 or 8, in a statement that is about bytes."""
    simple = ast.Assign | ast.AugAssign | ast.AnnAssign | ast.Return | ast.Expr | ast.Compare
    for statement in ast.walk(tree):
        if isinstance(statement, simple) and any(map(BYTE_COUNT.search, words_of(statement))):
            for node in ast.walk(statement):
                sides = (node.left, node.right) if isinstance(node, ast.BinOp) else ()
                if any(isinstance(side, ast.Constant) and side.value in (4, 8) for side in sides):
                    yield ast.unparse(node)


def calls_that_default_to_float32(tree):
    arguments_with_type = {"scratch": 4, "local": 3, "zeros": 2, "Packing": 4, "stacked_matrices": 7, "Panels": 6}
    for call in ast.walk(tree):
        if isinstance(call, ast.Call) and not any(keyword.arg in ("dtype", "dot") for keyword in call.keywords):
            name = ast.unparse(call.func).rpartition(".")[2]
            if len(call.args) < arguments_with_type.get(name, 0):
                yield ast.unparse(call)


def offences(source):
    tree = ast.parse(source)
    return [*type_names(tree), *element_sizes(tree), *calls_that_default_to_float32(tree)]


def test_no_template_spells_a_type_or_its_size():
    found = {str(path.relative_to(ROOT)): offences(path.read_text()) for path in SOURCES}
    assert "cpu/direct.py" in found
    assert {name: spelt for name, spelt in found.items() if spelt} == {}


@pytest.mark.parametrize(
    "source",
    [
        "zero = constant(0, FLOAT32)",
        "np.zeros(3, np.float32)",
        "ok = x.dtype == 'int8'",
        "ok = is_float32(variant)",
        "share = 4 * depth / target.l1_bytes",
        "k.scratch('panel', size, 'private')",
    ],
)
def test_each_way_of_spelling_one_is_noticed(source):
    assert offences(source)


def test_every_fitted_constant_is_read_where_fitting_can_change_it():
    text = "".join(path.read_text() for path in ROOT.rglob("*.py") if path.name != "fitted.py")
    assert set(re.findall(r"\bfitted\.([A-Z0-9_]+)\b", text)) == {name for name in vars(fitted) if name.isupper()}
    assert "fitted import" not in text
