"""What a module is once its linear layers and token table are int8, worked out apart from the library."""

import copy

import torch
from torch import nn
from torch.nn import functional
from transformers.pytorch_utils import Conv1D

from shardwise.autoshard.modules.held_matrices import _rounded
from shardwise.autoshard.modules.matrices import choose_formats
from shardwise.autoshard.modules.skeleton import InCaller
from shardwise.tensors.sources import whole


def rounded(matrix):
    blocks = functional.pad(matrix.float(), (0, -matrix.shape[1] % 32)).unflatten(1, (-1, 32))
    scales = (blocks.abs().amax(-1, keepdim=True) / 127).bfloat16().float()
    return ((blocks * (1 / scales)).nan_to_num().round().clamp(-128, 127) * scales).flatten(1)[:, : matrix.shape[1]]


@torch.no_grad()
def with_rounded_linears(model):
    model = copy.deepcopy(model)
    linears = {id(each.weight): each for each in model.modules() if isinstance(each, nn.Linear | Conv1D)}
    if hasattr(model, "config") and model.main_input_name == "input_ids":
        linears.setdefault(id(model.get_input_embeddings().weight), model.get_input_embeddings())
    for each in linears.values():
        matrix = each.weight.T if isinstance(each, Conv1D) else each.weight
        matrix.copy_(rounded(matrix))
    return model


@torch.no_grad()
def dequantized(model, scheme):
    """For any value of `quantize`, by the library's NumPy code, which the kernels don't use."""
    model = copy.deepcopy(model)
    chosen = choose_formats(model, scheme)
    for name, weight in model.named_parameters():
        stack = weight.mT if name in chosen and chosen[name].is_transposed else weight
        for matrix in (stack if weight.ndim == 3 else [stack]) if name in chosen else ():
            source = InCaller(tuple(matrix.shape), matrix.contiguous())
            matrix.copy_(torch.from_numpy(_rounded(source, chosen[name].kind).read(whole(matrix.shape))))
    return model
