"""Making a module on a mesh, and its optimizer, ready to train."""

from collections.abc import Callable
from typing import Any, Literal, TypeVar

import torch
from torch import nn
from torch.optim import Optimizer

from shardwise.distributed.lockstep import copy_from_first
from shardwise.distributed.seeds import share_other_seeds
from shardwise.errors import InvalidArgument, check_choice, check_integer, check_keywords
from shardwise.nn.float32_matmul import widen_products
from shardwise.nn.gradients import has_users_hooks, is_corrected
from shardwise.nn.mesh_state import MeshState, placement_of
from shardwise.nn.on_mesh import refuse_copying
from shardwise.parts import as_local
from shardwise.tensors.module_tree import refuse_layer_drop
from shardwise.train.activations import checkpoint_layers, split_sequence
from shardwise.train.layout import check_shapes
from shardwise.train.lora import check_adapter_is_all
from shardwise.train.optimizers import adopt_optimizer
from shardwise.train.replicas import FullySharded, Replicas, Replicated
from shardwise.train.step_hooks import wrap_forward

M = TypeVar("M", bound=nn.Module)


@as_local()
def prepare(
    model: M,
    make_optimizer: Callable[[list[nn.Parameter]], Optimizer],
    *,
    zero: int = 0,
    mixed_precision: Literal["bf16"] | None = None,
    activation_checkpointing: bool = False,
    sequence_parallel: bool = False,
    split_loss: bool = True,
    **unknown: Any,
) -> tuple[M, Optimizer]:
    """Changes the model in place, and returns it with its optimizer. It stays in training or eval mode, as it was.

    Args:
        make_optimizer: Takes the trainable parameters, and returns an optimizer.
        zero: What the replicas divide among them: 1 the optimizer's state, 2 also the gradients and the weights
            between steps, 3 also the weights during a step.
        mixed_precision: "bf16" computes in bfloat16, and keeps trainable weights in float32.
        activation_checkpointing: Keeps only each layer's input, and runs the layer again in the backward pass.
        sequence_parallel: Divides the norms and the residual stream among the ranks, by position.
        split_loss: Computes cross-entropy on each rank's part of the vocabulary. `.logits` is then None.
    """
    check_keywords(unknown, ["zero", "mixed_precision", "activation_checkpointing", "sequence_parallel", "split_loss"])
    check_integer("zero", zero, 0, 3)
    check_choice("mixed_precision", mixed_precision, (None, "bf16"))
    placed = placement_of(model)
    _check(model, make_optimizer, placed)
    if placed.mesh.dp > 1 and zero > 1:
        refuse_layer_drop(
            model, "replicas skip different layers, and zero=2 or 3 needs them all to run each. Use zero=1"
        )
        if hooked := next((name for name, each in model.named_parameters() if has_users_hooks(each)), None):
            raise InvalidArgument(
                f"With zero={zero}, the hook on the gradient of {hooked} would never run. Use zero=1."
            )
    dtypes = sorted({str(each.dtype) for each in model.parameters() if each.requires_grad})
    if placed.mesh.dp > 1 and zero and len(dtypes) > 1 and not mixed_precision:
        raise InvalidArgument(
            f"zero={zero} needs trainable weights of one dtype, not {' and '.join(dtypes)}. Give "
            'mixed_precision="bf16", or load the model with dtype="float32".'
        )
    if sequence_parallel:
        split_sequence(model, placed)
    if activation_checkpointing:
        checkpoint_layers(model)
    placed.is_half_prepared = True
    if not placed.mesh.context.is_seeded:
        share_other_seeds(placed.mesh.world.cpu_group)
        placed.mesh.context.is_seeded = True
    _settle_parameters(model, placed, widen=mixed_precision is not None)
    if mixed_precision and placed.device == "cpu":
        widen_products(torch.bfloat16)
    placed.splits_loss = split_loss
    wrap_forward(model, placed, autocast=mixed_precision is not None)
    refuse_copying(model)
    if placed.mesh.dp == 1:
        placed.replicas = Replicas()
    else:
        placed.replicas = (FullySharded if zero > 1 else Replicated)(model, placed, zero)
    made = make_optimizer([each for each in model.parameters() if each.requires_grad])
    optimizer = adopt_optimizer(made, model, placed)
    placed.is_half_prepared = False
    return model, optimizer


def _check(model: nn.Module, make_optimizer: object, placed: MeshState) -> None:
    if placed.is_half_prepared:
        raise InvalidArgument("An earlier prepare failed part-way, and left this model changed. Load the model again.")
    if placed.replicas:
        raise InvalidArgument("prepare was called for this model before. Load the model again.")
    if not callable(make_optimizer):
        raise InvalidArgument(
            "make_optimizer must be a function, such as `lambda parameters: torch.optim.AdamW(parameters)`, "
            f"not a {type(make_optimizer).__name__}."
        )
    trains = placed.mesh.pp_group.gather_objects(any(each.requires_grad for each in model.parameters()))
    if not all(trains):
        where, advice = (f"stage {trains.index(False)}", ", or lower pp") if any(trains) else ("the model", "")
        raise InvalidArgument(f"No parameter of {where} requires a gradient. Call requires_grad_() on some{advice}.")
    check_shapes(model, placed)
    check_adapter_is_all(model, placed)


@torch.no_grad()
def _settle_parameters(model: nn.Module, placed: MeshState, widen: bool) -> None:
    for name, parameter in model.named_parameters():
        if name not in placed.splits and not is_corrected(parameter):  # the user's own, made on each rank
            parameter.data = copy_from_first(parameter).to(placed.device)
        placed.correct_gradient(name, parameter)
        if widen and parameter.requires_grad and parameter.itemsize < 4:
            parameter.data = parameter.data.float()
