"""Task files: tasks and their variants as JSON that people can read, merge and edit.

Variants name layouts and broadcast axes instead of repeating sizes, so a task's shapes can be changed
in one place. `docs/reference/formats.md` describes the format.
"""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, TypeAlias

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from strop.errors import InputError
from strop.graph.catalog import Catalog, Entry, ModelTraits, Use
from strop.graph.layout.blocks import BLOCK, blocked, has_whole_blocks
from strop.graph.layout.strides import channels_last
from strop.graph.narrow import NARROW_DTYPES
from strop.graph.open_sizes import SymbolValues
from strop.graph.standard import check_size, has_usable_type, make_task, standard_variant
from strop.graph.symbols import with_own_symbols
from strop.graph.task import Json, Operand, Task, Variant
from strop.ir.dtypes import FLOAT32, TENSOR_DTYPES, DType
from strop.ir.formulas import symbols_in
from strop.ir.loops import axis_order, dense_strides, unfolded
from strop.ir.sizes import LARGEST_SYMBOL, Dim, Size, maybe, value_of
from strop.ir.substitution import open_sizes_in
from strop.ir.tensor import TensorType
from strop.ops.base import broadcast_shapes
from strop.ops.epilogue import Argument, EpilogueStep, Scalar, StepResult
from strop.text import escaped_json, json_document, open_text

FORMAT = "strop-tasks"
VERSION = 2  # a file with no open sizes is written as version 1, which earlier releases read
_WIDTH = 110
_SIZES = re.compile(r"[\[(]?\s*(n?\d+(?:\s*[xX×*,]\s*n?\d+)*)\s*[\])]?")  # noqa: RUF001

Sizes: TypeAlias = tuple[int | Literal["*"], ...]  # "*" is the output's size on that axis
_Values: TypeAlias = tuple[Annotated[int, msgspec.Meta(ge=0, le=LARGEST_SYMBOL)], ...]  # of the symbols n0, n1...


class _WrittenOperand(Struct, omit_defaults=True, forbid_unknown_fields=True):
    shape: Sizes | None = None  # only for the inputs of the epilogue
    dtype: str | None = None
    layout: Literal["row_major", "channels_last", "blocked"] | tuple[int, ...] = "row_major"  # axes, outermost first
    strides: tuple[int | str, ...] | None = None  # for a view with gaps; a string is a formula
    constant: bool = False
    narrow: DType | None = None
    header: bool = False


class _WrittenVariant(Struct, omit_defaults=True, forbid_unknown_fields=True):
    inputs: list[_WrittenOperand]
    output: _WrittenOperand
    steps: tuple[tuple[str | int | float, ...], ...] = ()  # a function, then its arguments
    model_bytes: int = 0
    uses: tuple[Use, ...] = ()
    expected: tuple[_Values, ...] = ()
    shares: tuple[Annotated[float, msgspec.Meta(gt=0, le=1e12)], ...] = ()  # how often each is expected
    checked: tuple[_Values, ...] = ()
    calls: tuple[Annotated[float, msgspec.Meta(ge=0, le=1e15)], ...] = ()  # of each use, if they are not all 1


def to_text(catalog: Catalog) -> str:
    tasks = [
        {"id": task.id, **_spelt_task(task), "variants": [_spelt_variant(entry) for entry in entries]}
        for task, entries in catalog.by_task().items()
    ]
    version = VERSION if any(entry.variant.is_open for entry in catalog) else 1
    document = msgspec.to_builtins({"format": FORMAT, "version": version, "tasks": tasks})
    return escaped_json(_formatted(document, "")) + "\n"


def _formatted(value: object, indent: str) -> str:
    """Return indented JSON in which whatever fits on a line stays on one."""
    flat = json.dumps(value, ensure_ascii=False)
    inner = indent + "  "
    if len(flat) + len(indent) <= _WIDTH or not isinstance(value, dict | list | tuple):
        return flat
    if isinstance(value, dict):
        items = [f"{json.dumps(key)}: {_formatted(item, inner)}" for key, item in value.items()]
        marks = "{}"
    else:
        items = [_formatted(item, inner) for item in value]
        marks = "[]"
    return f"{marks[0]}\n{inner}" + f",\n{inner}".join(items) + f"\n{indent}{marks[1]}"


def _spelt_task(task: Task) -> Json:
    inputs = [msgspec.to_builtins(x) | {"shape": _spelt_dims(x.shape)} for x in task.inputs]
    return task.to_json() | {"inputs": inputs}


def _spelt_dims(dims: Sequence[Dim]) -> tuple[int | str, ...]:
    return tuple(dim.formula if isinstance(dim, Size) else dim for dim in dims)


def _spelt_variant(entry: Entry) -> _WrittenVariant:
    variant = entry.variant
    task = variant.task
    shape = variant.output.shape

    def spelt(operand: Operand, is_for_epilogue: bool) -> _WrittenOperand:
        rank = len(operand.shape)
        result = _WrittenOperand(constant=operand.constant, narrow=operand.narrow, header=operand.header)
        named: dict[Any, Sequence[int] | None] = {"row_major": None}
        if rank > 2:
            named["channels_last"] = channels_last(rank)
            if task.op.prefers_channels_last and not operand.constant:  # where both fit, as for a 1x1 image
                named = dict(reversed(named.items()))
        named[axis_order(operand.strides)] = axis_order(operand.strides)
        fitting = [name for name, order in named.items() if dense_strides(operand.shape, order) == operand.strides]
        if operand.block:
            result.layout = "blocked"
            result.strides = None if operand == blocked(operand.type) else _spelt_dims(operand.strides)
        elif fitting:
            result.layout = fitting[0]
        else:
            result.strides = _spelt_dims(operand.strides)
        if is_for_epilogue:
            spans_all = operand.shape == shape
            sizes = zip(operand.shape, shape[len(shape) - rank :])
            result.shape = tuple("*" if spans_all or (n == extent and maybe(n > 1)) else n for n, extent in sizes)
            result.dtype = None if operand.dtype == task.output.dtype else operand.dtype
        return result

    inputs = [spelt(operand, number >= len(task.inputs)) for number, operand in enumerate(variant.inputs)]
    output = spelt(variant.output, is_for_epilogue=False)
    output.dtype = None if variant.output.dtype == task.output.dtype else variant.output.dtype
    steps = tuple((step.function, *map(_spelt_argument, step.args)) for step in variant.steps)
    traits = entry.traits
    expected = tuple(values for values, _ in traits.expected)
    shares = tuple(share for _, share in traits.expected)
    uses = tuple(entry.uses)
    calls = tuple(entry.uses.values()) if set(entry.uses.values()) - {1} else ()
    return _WrittenVariant(inputs, output, steps, traits.weight_bytes, uses, expected, shares, traits.checked, calls)


def _spelt_argument(arg: StepResult | Argument | Scalar) -> str | float:
    if isinstance(arg, Scalar):
        return arg.value if arg.dtype == FLOAT32 else f"{arg.dtype} {arg.value}"
    return f"{'result' if isinstance(arg, StepResult) else 'input'} {arg.number}"


def read_task_file(path: Path) -> Catalog:
    with open_text(path) as file:
        document = json_document(file.read(), path)
    if isinstance(document, dict):
        document = _lower_keys(document)
    if isinstance(document, list) or (isinstance(document, dict) and "op" in document):
        document = {"tasks": document if isinstance(document, list) else [document]}
    is_ours = isinstance(document, dict) and ("tasks" in document or document.get("format") == FORMAT)
    version = document.get("version", VERSION) if is_ours else VERSION
    if str(version).removesuffix(".0") not in map(str, range(1, VERSION + 1)):
        raise InputError(f"{path} has format {version}, and this Strop reads up to {VERSION}. Upgrade Strop.")
    if not is_ours or not isinstance(document.get("tasks"), list):
        raise InputError(f'{path} is not a task file: it has no "tasks" list. `strop tasks MODEL -o FILE` writes one.')
    catalog = Catalog()
    for number, entry in enumerate(document["tasks"], 1):
        try:
            add_entry(catalog, entry)
        except InputError as error:
            raise InputError(f"{path}, task {number}: {error}") from None
    return catalog


def _lower_keys(entry: Mapping[str, Any]) -> Json:
    lowered = {key.strip().lower(): value for key, value in entry.items()}
    if len(lowered) < len(entry):
        raise InputError(f"a key is given twice among {', '.join(entry)}. Keep one.")
    return lowered


def add_entry(catalog: Catalog, entry: object) -> None:
    """Add one entry of a task file. Attributes may stand beside `op` or under `attributes`, and `id` is ignored."""
    fields = _lower_keys(entry) if isinstance(entry, dict) else {}
    kind = fields.pop("op", None)
    inputs = fields.pop("inputs", None)
    nested = fields.pop("attributes", {})
    if not isinstance(kind, str) or not isinstance(inputs, list | tuple) or not isinstance(nested, dict):
        raise InputError(
            'an entry needs "op" and "inputs", like {"op": "conv", "inputs": ["1x3x224x224", "512x3x1x1"]}.'
        )
    variants = fields.pop("variants", None)
    attributes = {key: value for key, value in fields.items() if key not in ("id", "comment")}
    if both := attributes.keys() & _lower_keys(nested).keys():
        raise InputError(f"{min(both)!r} is given twice. Keep one.")
    attributes |= nested
    expected = attributes.pop("expected", ())
    task = make_task(kind, [_tensor(spelling) for spelling in inputs], attributes)
    if not variants:
        _add_standard_variant(catalog, task, expected)
        return
    try:
        for spelling in msgspec.convert(variants, list[_WrittenVariant], strict=False):
            variant = _variant(task, spelling)
            uses = dict(zip(spelling.uses, spelling.calls or [1.0] * len(spelling.uses), strict=True))
            catalog.add(variant, uses, _traits(variant, spelling))
    except (InputError, LookupError, TypeError, ValueError, OverflowError) as error:
        raise InputError(f'a variant does not fit ({error}). Correct it, or remove "variants".') from None


def _add_standard_variant(catalog: Catalog, task: Task, expected: object) -> None:
    """Its symbols are numbered as in any model, so that models find its trials."""
    variant = standard_variant(task)
    traits = ModelTraits.guess(task)
    if variant.is_open:
        try:
            sizes = msgspec.convert(expected, tuple[_Values, ...], strict=False)
            _check_sizes(variant, sizes)
        except (InputError, ValueError) as error:
            raise InputError(
                f'the expected sizes do not fit ({error}). Write them like "expected": [[8], [64]].'
            ) from None
        variant, meanings = with_own_symbols(variant)
        own_sizes = (tuple(value_of(meaning, values) for meaning in meanings) for values in sizes)
        traits = replace(traits, expected=tuple((values, 1.0) for values in own_sizes))
    catalog.add(variant, [], traits)


def _traits(variant: Variant, spelling: _WrittenVariant) -> ModelTraits:
    traits = ModelTraits.guess(variant.task, spelling.model_bytes)
    if not variant.is_open:
        _check_layout(variant)
        return traits
    shares = spelling.shares or [1.0] * len(spelling.expected)
    if len(shares) != len(spelling.expected):
        raise ValueError('"shares" needs a number for each entry of "expected"')
    _check_sizes(variant, spelling.expected)
    if spelling.checked:
        _check_sizes(variant, spelling.checked)
    return replace(traits, expected=tuple(zip(spelling.expected, shares)), checked=spelling.checked)


def _check_sizes(variant: Variant, sizes: Sequence[SymbolValues]) -> None:
    """Raise unless a trial can run an open variant at each of these values of its symbols."""
    if not sizes:
        raise ValueError('open sizes need "expected" values')
    count = 1 + max(number for size in open_sizes_in(variant) for number in symbols_in(size))
    conditions = variant.task.op.conditions(*variant.task.inputs)
    for values in sizes:
        if len(values) < count:
            raise ValueError(f"{list(values)} needs a value for each of {count} symbols")
        fixed = variant.at(values)
        for operand in (*fixed.inputs, fixed.output):
            check_size(operand.type)
        if not all(condition.holds(values) for condition in conditions) or not fixed.output.type.size:
            raise ValueError(f"{variant.task} has no result at {list(values)}")
        _check_layout(fixed)


def _check_layout(variant: Variant) -> None:
    if _overlaps_itself(variant.output):
        raise ValueError("the output's strides are too small for its shape")


def _dims(spelling: Sequence[Any]) -> tuple[Any, ...]:
    """Read the strings that name a symbol as formulas."""
    return tuple(Size(dim) if isinstance(dim, str) and re.search(r"\bn\d", dim) else dim for dim in spelling)


def _tensor(spelling: object) -> TensorType:
    fields = _lower_keys(spelling) if isinstance(spelling, dict) else {"shape": spelling}
    shape = fields.get("shape")
    if isinstance(shape, str) and (match := _SIZES.fullmatch(shape.strip())):
        shape = re.findall(r"n?\d+", match[1])
    if "dtype" in fields:
        fields["dtype"] = DType.of(str(fields["dtype"]).strip().lower())
    try:
        if isinstance(shape, list | tuple):
            fields["shape"] = _dims(shape)
        return msgspec.convert(fields, TensorType, strict=False)
    except ValueError:
        raise InputError(f'{spelling!r} is not a shape. Write it like [1, 3, 224, 224] or "1x3x224x224".') from None


def _variant(task: Task, spelling: _WrittenVariant) -> Variant:
    def operand(spelt: _WrittenOperand, tensor: TensorType | None) -> Operand:
        if tensor is None:
            sizes = spelt.shape or ()
            extents = task.output.shape[len(task.output.shape) - len(sizes) :]
            shape = tuple(extent if size == "*" else size for size, extent in zip(sizes, extents, strict=True))
            tensor = TensorType(shape, task.output.dtype)
            if broadcast_shapes(shape, task.output.shape) != task.output.shape:
                raise ValueError(f"shape {list(shape)} is larger than the output")
        rank = len(tensor.shape)
        given_strides = msgspec.convert(_dims(spelt.strides or ()), tuple[Dim, ...], strict=False)
        dtype = DType.of(spelt.dtype or tensor.dtype)
        named = channels_last(rank) if spelt.layout == "channels_last" else tuple(range(rank))
        order = named if isinstance(spelt.layout, str) else spelt.layout
        has_layout = sorted(order) == list(range(rank)) and len(spelt.strides or order) == rank
        if not has_layout or not has_usable_type(TensorType(tensor.shape, dtype)):
            raise ValueError(f"its layout or type is not one for {tensor}")
        if spelt.layout == "blocked":
            if spelt.constant or not has_whole_blocks(TensorType(tensor.shape, dtype)):
                raise ValueError(
                    f"only a float32 activation with {2 * BLOCK}, {3 * BLOCK}... channels can be blocked, not {tensor}"
                )
            return Operand(tensor.shape, dtype, given_strides or blocked(tensor).strides, block=BLOCK)
        strides = given_strides or dense_strides(tensor.shape, order)
        if spelt.narrow and not (spelt.narrow in NARROW_DTYPES and spelt.constant and dtype == FLOAT32):
            raise ValueError(f"only a float32 constant can be narrow, and only as {' or '.join(NARROW_DTYPES)}")
        return Operand(tensor.shape, dtype, strides, spelt.constant, narrow=spelt.narrow)

    tensors = [*task.inputs, *[None] * (len(spelling.inputs) - len(task.inputs))]
    inputs = tuple(operand(spelt, tensor) for spelt, tensor in zip(spelling.inputs, tensors, strict=True))
    steps = tuple(
        EpilogueStep(str(function).lower(), tuple(map(_argument, args))) for function, *args in spelling.steps
    )
    written = replace(operand(spelling.output, task.output), header=spelling.output.header)
    if written.header and not written.can_have_header:
        raise ValueError("a header needs float32 or an unblocked image of bytes, with no negative stride")
    variant = Variant(task, inputs, written, steps)
    if any(isinstance(arg, Argument) and arg.number < len(task.inputs) for step in steps for arg in step.args):
        raise ValueError("a step reads one of the operator's own inputs")
    _, _, output = variant.define()
    if output.type != variant.output.type or tuple(x.type for x in inputs[: len(task.inputs)]) != task.inputs:
        raise ValueError("its types do not agree")
    return variant


def _overlaps_itself(operand: Operand) -> bool:
    span = 1
    shape, strides = unfolded(operand.shape, operand.strides, operand.block)
    for stride, size in sorted(zip(map(abs, strides), shape)):
        if size > 1 and stride < span:
            return True
        span += stride * (size - 1)
    return False


def _argument(spelling: str | float) -> StepResult | Argument | Scalar:
    if not isinstance(spelling, str):
        return Scalar(float(spelling), FLOAT32)
    kind, number = spelling.lower().split()
    if kind in TENSOR_DTYPES:
        dtype = DType.of(kind)
        return Scalar(float(number) if dtype.is_float else int(number), dtype)
    return StepResult(int(number)) if kind == "result" else {"input": Argument}[kind](int(number))
