"""AutoTVM logs as sources of tasks. Their schedules cannot run here, but their workloads say what to tune."""

import json
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from strop.errors import InputError
from strop.graph.catalog import Catalog, ModelTraits
from strop.graph.standard import make_task, standard_variant
from strop.graph.task import Task
from strop.ir.loops import ceil_div
from strop.ir.tensor import Shape, TensorType
from strop.text import json_records

GIVE_THE_MODEL = "Give Strop the ONNX model instead."


class _Unusable(Exception):
    """A valid workload that Strop has no task for. The text is the reason."""


def read_log(path: Path) -> tuple[Catalog, Counter[str]]:
    """Return the log's tasks, and by reason the number of distinct workloads that cannot be used."""
    catalog = Catalog()
    unusable = dict[str, str]()
    seen = set()
    for place, record in json_records(path):
        name, args = _workload(record, f"{path}, {place}")
        key = json.dumps([name, args])
        if key in seen:
            continue
        seen.add(key)
        try:
            task = _task(name, args)
            catalog.add(standard_variant(task), [], ModelTraits.guess(task))
            continue
        except _Unusable as error:
            reason = str(error)
        except InputError as error:
            reason = f"{str(error).split('. ')[0].rstrip('.')} ({path.name}, {place})"
        except (LookupError, TypeError, ValueError, ArithmeticError):
            reason = f"the arguments of {name} are not in a known form ({path.name}, {place})"
        # The platforms and algorithms of one operator differ in their names and their trailing strings.
        family = re.sub(r"(\.|_n[ch]{2}w|_nhwc|_(no)?pack|_(small|large)_batch|_int8).*", "", name)
        unusable.setdefault(json.dumps([family, [arg for arg in args if not isinstance(arg, str)]]), reason)
    return catalog, Counter(unusable.values())


def _workload(record: Any, place: str) -> tuple[str, list[Any]]:
    match record:
        case {"i": _, "v": str()}:
            raise InputError(
                f"{place}: this is an Ansor (auto_scheduler) log, which hides its operators. {GIVE_THE_MODEL}"
            )
        case {"input": [_, str(name), list(args), *_]}:
            return name.strip().lower(), args
        case {"i": [_, _, _, _, [str(name), *args], *_]}:
            return name.strip().lower(), args
        case {"i": [_, str(name), list(args), *_]}:
            return name.strip().lower().removeprefix("topi_nn_"), args
    raise InputError(
        f'{place}: not an AutoTVM record, which has an "input" or "i" list. Correct or remove that record.'
    )


def _shape(tensor: Any) -> Shape:
    shape, dtype = tensor[1:3] if str(tensor[0]).upper() == "TENSOR" else (tensor[:-1], tensor[-1])
    if not isinstance(dtype, str):
        raise TypeError(dtype)
    if dtype.lower() != "float32":
        raise _Unusable(f"its tensors are {dtype}, and only float32 is tuned")
    if not all(isinstance(size, int | float) and size == int(size) for size in shape):
        raise _Unusable("it has an open dimension")
    return tuple(map(int, shape))


def _task(name: str, args: Sequence[Any]) -> Task:
    operator = name.partition(".")[0]
    if "without_weight_transform" in operator:
        raise _Unusable("its weights are already in Winograd form, which hides the kernel's size")
    if operator.startswith("dense"):
        x = _shape(args[0])
        w = _shape(args[1])
        outputs, depth = (w[0] * w[2], w[1]) if len(w) == 3 else w  # packed: outputs are blocked
        return make_task("matmul", [TensorType(x), TensorType((depth, outputs))], {})
    if operator.startswith("batch_matmul"):
        flags = [arg for arg in args[2:] if isinstance(arg, bool | int)] or [False, True]
        shapes = [(*s[:-2], s[-1], s[-2]) if flip else s for s, flip in zip(map(_shape, args[:2]), flags, strict=True)]
        return make_task("matmul", list(map(TensorType, shapes)), {})
    if operator.removeprefix("depthwise_").removeprefix("group_").startswith("conv2d"):
        return _convolution(operator, args)
    raise _Unusable(f"Strop has no task for {operator}")


def _convolution(operator: str, args: Sequence[Any]) -> Task:
    x = _shape(args[0])
    w = _shape(args[1])
    strides = _pair(args[2])
    padding, *rest = args[3:]
    numbers = [arg for arg in rest if isinstance(arg, int | float | list)]
    layouts = [arg.upper() for arg in rest if isinstance(arg, str) and arg.isalpha() and len(arg) == 4]
    layout = (layouts or [name.upper() for name in ("nhwc", "hwcn", "hwnc") if name in operator] or ["NCHW"])[0]
    is_depthwise = operator.startswith("depthwise")
    if len(x) == 5 and len(w) == 6:  # channels in blocks
        x = (x[0], x[1] * x[4], x[2], x[3])
        w = (w[0] * w[5], w[1] * w[4], w[2], w[3])
    elif layout == "NHWC" and "transpose" not in operator:
        x = (x[0], x[3], x[1], x[2])
        w = (w[2], w[3], w[0], w[1]) if is_depthwise else (w[3], w[2], w[0], w[1])
    elif layout != "NCHW" or len(x) != 4 or len(w) != 4:
        raise _Unusable(f"its layout ({layout}, rank {len(x)} by rank {len(w)}) is not known")

    if "transpose" in operator:
        pads = _pads(padding, w[2:])
        extra = _pair(numbers[0]) if numbers else (0, 0)
        attributes = {"strides": strides, "pads": (*pads[:2], pads[2] - extra[0], pads[3] - extra[1])}
        groups = numbers[1] if len(numbers) > 1 else 1
        return make_task("conv_transpose", [TensorType(x), TensorType(w)], attributes | {"groups": groups})
    dilations = _pair(numbers[0]) if numbers else (1, 1)
    if is_depthwise:
        w = (w[0] * w[1], 1, *w[2:])
    reach = [(size - 1) * dilation + 1 for size, dilation in zip(w[2:], dilations)]
    attributes = {"strides": strides, "dilations": dilations, "pads": _pads(padding, reach)}
    return make_task("conv", [TensorType(x), TensorType(w)], attributes | {"groups": x[1] // w[1]})


def _pair(value: Any) -> tuple[int, int]:
    first, second = value * (2 // len(value)) if isinstance(value, list) else (value, value)
    return int(first), int(second)


def _pads(padding: Any, reach: Sequence[int]) -> Shape:
    """Return the pads at the top, left, bottom and right. TVM's SAME puts the odd pad first."""
    if isinstance(padding, str):
        totals = [(size - 1) * {"SAME": 1, "VALID": 0}[padding.upper()] for size in reach]
        return (*(ceil_div(total, 2) for total in totals), *(total // 2 for total in totals))
    return tuple(map(int, padding)) if isinstance(padding, list) and len(padding) == 4 else _pair(padding) * 2
