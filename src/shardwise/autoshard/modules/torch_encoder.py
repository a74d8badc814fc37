"""torch's TransformerEncoder without its fused path, which ignores hooks, but with that path's results."""

import sys
import traceback
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn


def without_nested_tensors(encoder: nn.TransformerEncoder) -> None:
    if (
        getattr(encoder, "use_nested_tensor", False)
        and len(encoder.layers)
        and torch.backends.mha.get_fastpath_enabled()
    ):
        is_trainable = any(each.requires_grad for each in encoder.layers[0].parameters())  # a handle freezes them
        encoder.layers[-1].register_forward_hook(partial(_zero_padding, is_trainable), with_kwargs=True)
    encoder.use_nested_tensor = False


def _zero_padding(is_trainable: bool, layer: nn.Module, _args: Any, kwargs: dict[str, Any], output: Tensor) -> Tensor:
    """Under the conditions in which torch would leave the padding out."""
    padding = kwargs.get("src_key_padding_mask")
    if padding is None or kwargs.get("src_mask") is not None or layer.training or output.ndim != 3:
        return output
    has_gradients = torch.is_grad_enabled() and (is_trainable or output.requires_grad)
    if has_gradients or torch.is_autocast_enabled():
        return output
    codes = (frame.f_code for frame, _ in traceback.walk_stack(sys._getframe()))
    callers = (each for each in codes if each.co_name == "forward" and "self" in each.co_varnames)
    if next(callers, None) is not nn.TransformerEncoder.forward.__code__:  # a user's own loop over the layers
        return output
    padding = padding != 0
    is_on_the_right = (padding[:, 1:] >= padding[:, :-1]).all()
    return output.masked_fill((padding & is_on_the_right)[..., None], 0)
