"""The fast path of `nn.TransformerEncoderLayer` is one operator, which exported models lack. This takes it apart."""

from torch import Tensor
from torch.nn import functional

_PADDING_MASK = 1  # the `mask_type` of one with a row for each sequence; the others broadcast as they are


def encoder_layer(
    x: Tensor,
    width: int,
    heads: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    projection_weight: Tensor,
    projection_bias: Tensor,
    uses_gelu: bool,
    is_norm_first: bool,
    epsilon: float,
    first_scale: Tensor,
    first_shift: Tensor,
    second_scale: Tensor,
    second_shift: Tensor,
    up_weight: Tensor,
    up_bias: Tensor,
    down_weight: Tensor,
    down_bias: Tensor,
    mask: Tensor | None = None,
    mask_type: int | None = None,
) -> Tensor:
    """As in PyTorch, a mask of any type hides the keys where it is not 0."""
    visible = None if mask is None else mask == 0
    if visible is not None and mask_type == _PADDING_MASK:
        visible = visible[:, None, None]

    def attention(x: Tensor) -> Tensor:
        projected = functional.linear(x, qkv_weight, qkv_bias).chunk(3, -1)
        query, key, value = (part.unflatten(-1, (heads, width // heads)).transpose(1, 2) for part in projected)
        attended = functional.scaled_dot_product_attention(query, key, value, visible)
        return functional.linear(attended.transpose(1, 2).flatten(2), projection_weight, projection_bias)

    def feed_forward(x: Tensor) -> Tensor:
        activation = functional.gelu if uses_gelu else functional.relu
        return functional.linear(activation(functional.linear(x, up_weight, up_bias)), down_weight, down_bias)

    for block, scale, shift in ((attention, first_scale, first_shift), (feed_forward, second_scale, second_shift)):
        if is_norm_first:
            x = x + block(functional.layer_norm(x, (width,), scale, shift, epsilon))
        else:
            x = functional.layer_norm(x + block(x), (width,), scale, shift, epsilon)
    return x.contiguous()
