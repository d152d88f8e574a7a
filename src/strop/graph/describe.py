"""Variants in words."""

from strop.graph.layout.strides import channels_last
from strop.graph.task import Operand, Variant
from strop.ir.loops import dense_strides
from strop.ops.epilogue import Argument, EpilogueStep


def layout_name(operand: Operand) -> str:
    if operand.block:
        return "channel-blocked"
    if operand.strides == dense_strides(operand.shape):
        return "row-major"
    rank = len(operand.shape)
    if rank > 2 and operand.strides == dense_strides(operand.shape, channels_last(rank)):
        return "channels-last"
    return f"strides {','.join(map(str, operand.strides))}"


def _epilogue_names(variant: Variant) -> list[str]:
    def name(step: EpilogueStep) -> str:
        added = [variant.inputs[arg.number] for arg in step.args if isinstance(arg, Argument)]
        if step.function == "add" and added:
            return "bias" if added[0].constant else "residual"
        return step.function

    return list(map(name, variant.steps))


def describe(variant: Variant) -> str:
    """Return a variant's layouts and epilogue, such as "row-major to channels-last + bias + relu"."""
    layouts = dict.fromkeys((layout_name(variant.inputs[0]), layout_name(variant.output)))
    return " + ".join([" to ".join(layouts), *_epilogue_names(variant)])
