"""A handle has no backward pass. One that would need it raises, since it would leave out the model's part."""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from shardwise.errors import ShardwiseError


def depending_on(inputs: Sequence[Tensor], result: Tensor) -> Tensor:
    """`inputs` are those that require gradients."""
    if not inputs or not (result.is_floating_point() or result.is_complex()):
        return result
    tied: Tensor = _NoBackward.apply([result], *inputs)  # type: ignore[no-untyped-call]
    return tied


class _NoBackward(torch.autograd.Function):
    @staticmethod
    def forward(_ctx: Any, result: list[Tensor], *_inputs: Tensor) -> Tensor:
        return result[0].detach()  # in a list, or autograd would forbid writing to it, as to a view of an input

    @staticmethod
    def backward(_ctx: Any, *_gradients: Tensor) -> NoReturn:
        raise ShardwiseError(
            "Gradients cannot flow through a handle to its inputs. Detach the input or the result if you don't need "
            "them. Otherwise run the model on every rank, with shardwise.launch and mesh=."
        )
