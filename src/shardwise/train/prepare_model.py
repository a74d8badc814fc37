"""Making a module on a mesh, and its optimizer, ready to train."""

from collections.abc import Callable
from typing import Any, Literal, TypeVar

import torch
from torch import nn
from torch.optim import Optimizer

from shardwise.autoshard.modules.frozen_weight import frozen_weights
from shardwise.distributed.lockstep import copy_from_first
from shardwise.distributed.seeds import share_other_seeds
from shardwise.errors import InvalidArgument, check_choice, check_integer, check_keywords
from shardwise.global_tensor import as_local
from shardwise.global_tensor.dispatch import OF_MODEL
from shardwise.nn.float32_matmul import widen_products
from shardwise.nn.gradients import has_users_hooks
from shardwise.nn.mesh_hooks import refuse_copying
from shardwise.nn.mesh_state import MeshState, mesh_state_of
from shardwise.tensors.module_tree import refuse_layer_drop
from shardwise.train.activations import checkpoint_layers, split_sequence
from shardwise.train.boxes import check_shapes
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
    """Sets up a sharded model and its optimizer for an ordinary PyTorch training loop.

    The model is changed in place, and stays in training or eval mode as it was.

    Args:
        model: A model from `shardwise.load` or `shardwise.parallelize` with `mesh=`.
        make_optimizer: A function that takes the trainable parameters and returns an optimizer.
        zero: The ZeRO stage, which says what the data-parallel replicas shard among themselves: 0 nothing, 1 the
            optimizer's state, 2 also the gradients and the weights between steps, 3 also the weights during a step.
        mixed_precision: `"bf16"` computes in bfloat16, and keeps the trainable weights in float32.
        activation_checkpointing: Saves memory by keeping only each layer's input, and running the layer again in the
            backward pass.
        sequence_parallel: Saves memory by sharding the norms and the residual stream along the sequence.
        split_loss: Computes cross-entropy on each rank's shard of the vocabulary, and a large batch's in chunks of
            tokens. An output that has a loss then has None for `.logits`.

    Returns:
        The model and the optimizer.

    Example:
        ```python
        model, optimizer = prepare(model.train(), lambda parameters: torch.optim.AdamW(parameters, lr=1e-5))
        for batch in batches:
            model(**mesh.split_batch(batch)).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        ```
    """
    check_keywords(unknown, ["zero", "mixed_precision", "activation_checkpointing", "sequence_parallel", "split_loss"])
    check_integer("zero", zero, 0, 3)
    check_choice("mixed_precision", mixed_precision, (None, "bf16"))
    state = mesh_state_of(model)
    given, model = model, state.model  # a PeftModel only passes calls on to the module on the mesh
    _check(model, make_optimizer, state)
    if state.mesh.dp > 1 and zero > 1:
        refuse_layer_drop(
            model, "replicas skip different layers, and zero=2 or 3 needs them all to run each. Use zero=1"
        )
        if hooked := next((name for name, each in model.named_parameters() if has_users_hooks(each)), None):
            raise InvalidArgument(
                f"With zero={zero}, the hook on the gradient of {hooked} would never run. Use zero=1."
            )
    dtypes = sorted({str(each.dtype) for each in model.parameters() if each.requires_grad})
    if state.mesh.dp > 1 and zero and len(dtypes) > 1 and not mixed_precision:
        raise InvalidArgument(
            f"zero={zero} needs trainable weights of one dtype, not {' and '.join(dtypes)}. Give "
            'mixed_precision="bf16", or load the model with dtype="float32".'
        )
    if sequence_parallel and not state.splits_sequence:
        split_sequence(model, state)
    if activation_checkpointing and not state.checkpoints_layers:
        checkpoint_layers(model)
    state.splits_sequence |= sequence_parallel
    state.checkpoints_layers |= activation_checkpointing
    state.is_half_prepared = True
    if not state.mesh.context.is_seeded:
        share_other_seeds(state.mesh.world.cpu_group)
        state.mesh.context.is_seeded = True
    _settle_parameters(model, state, widen=mixed_precision is not None)
    if mixed_precision and state.device == "cpu":
        widen_products(torch.bfloat16)
    state.splits_loss, state.is_autocast = split_loss, mixed_precision is not None
    if not state.replicas:
        wrap_forward(model, state)
    refuse_copying(model)
    if state.mesh.dp == 1:
        state.replicas = Replicas()
    else:
        state.replicas = (FullySharded if zero > 1 else Replicated)(model, state, zero)
    made = make_optimizer([each for each in model.parameters() if each.requires_grad])
    optimizer = adopt_optimizer(made, model, state)
    state.is_half_prepared = False
    return given, optimizer


def _check(model: nn.Module, make_optimizer: object, state: MeshState) -> None:
    if state.is_half_prepared:
        raise InvalidArgument("An earlier prepare failed part-way, and left this model changed. Load the model again.")
    if state.replicas and state.mesh.dp > 1:
        raise InvalidArgument(
            f"prepare was called for this model before, perhaps by another Trainer, and with dp={state.mesh.dp} that "
            "works only once. Save the model, and load it again."
        )
    if not callable(make_optimizer):
        raise InvalidArgument(
            "make_optimizer must be a function, such as `lambda parameters: torch.optim.AdamW(parameters)`, "
            f"not a {type(make_optimizer).__name__}."
        )
    trains = state.mesh.pp_group.gather_objects(any(each.requires_grad for each in model.parameters()))
    for weight in () if any(trains) else frozen_weights(model):
        weight.refuse("trained")
    if not all(trains):
        where, advice = (f"stage {trains.index(False)}", ", or lower pp") if any(trains) else ("the model", "")
        raise InvalidArgument(f"No parameter of {where} requires a gradient. Call requires_grad_() on some{advice}.")
    check_shapes(model, state)
    check_adapter_is_all(state)


@torch.no_grad()
def _settle_parameters(model: nn.Module, state: MeshState, widen: bool) -> None:
    for name, parameter in model.named_parameters():
        if name not in state.splits and OF_MODEL not in vars(parameter):  # the user's own, made on each rank
            parameter.data = copy_from_first(parameter).to(state.device)
        state.correct_gradient(name, parameter)
        if widen and parameter.requires_grad and parameter.itemsize < 4:
            parameter.data = parameter.data.float()
