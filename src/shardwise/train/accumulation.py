"""Accumulating the gradient of one loss over micro-batches and replicas."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from shardwise.distributed.batch_split import count_rows
from shardwise.distributed.rank_mesh import RankMesh
from shardwise.errors import InvalidArgument, check_number
from shardwise.global_tensor import as_local, as_local_batch, batch_shard_in, checksum
from shardwise.global_tensor.loss_weights import Forms, forms_of, guessed_weights, terms_of, weighted, weights_of
from shardwise.global_tensor.partial_loss import Form, Term
from shardwise.global_tensor.scope import LocalBatch, scope
from shardwise.global_tensor.tensor import placement_of
from shardwise.nn.input_check import samples_of
from shardwise.nn.mesh_state import MeshState, mesh_state_of
from shardwise.train.boxes import local
from shardwise.train.pipeline import run_stages, sum_shared_gradients
from shardwise.train.replicas import replicas_of
from shardwise.train.step_hooks import given_counts, loss_in

Weights = list[list[float]]  # by micro-batch and term


def forward_backward(
    model: nn.Module,
    micro_batches: Iterable[Any],
    *,
    compute_loss: Callable[[Any, Any], Tensor] | None = None,
    weight: Callable[[Any], float] | None = None,
) -> Tensor:
    """Runs the forward and backward passes of several micro-batches, and accumulates their gradients.

    The gradient is that of one large batch with every replica's micro-batches, even if they differ in size. With
    pipeline stages, this is the only way to get gradients. Call `optimizer.step()` afterwards.

    Args:
        model: A model that `prepare` returned.
        micro_batches: Each is a dict of keywords, a tuple of arguments, or a tensor. They come from
            `mesh.split_batch`, or are this replica's own.
        compute_loss: A function that takes the model and a micro-batch, and returns the loss. By default, the loss in
            the model's output is used.
        weight: A function that takes a micro-batch and returns a number. The loss is then the weighted mean of the
            micro-batches' losses. Give it for a loss that is not a sum or a mean over rows, such as a contrastive one.

    Returns:
        The loss of the whole batch, on every rank.
    """
    state = mesh_state_of(model)
    mesh, replicas = state.mesh, replicas_of(state, to_train=True)
    if isinstance(micro_batches, Mapping | Tensor):
        raise InvalidArgument("micro_batches must be a list of batches. For a single one, give [batch].")
    batches = [_on_device(each, state.device) for each in micro_batches]
    run = _Run(model, state, *_equally_many(batches, mesh, state.device), compute_loss, weight)
    if state.stage:
        state.stage.check_alike(
            [samples_of(tuple(each) if type(each) in (list, tuple) else (each,), {}) for each in run.batches]
        )
    replicas.rest()
    replicas.average_the_rest()
    parameters = list(model.parameters())  # after a fault, FSDP's copies may stand in for them
    earlier = _set_aside(parameters)
    random_states = state.rng.all_states()
    buffers = [(local(each), local(each).clone()) for each in model.buffers()] if run.follows_loss else []
    try:
        loss, scale, exact = run.once()
        if scale is None:  # the terms' shares were not those of the first micro-batch, so now that they are known
            _finish(parameters, 0, {})
            state.rng.set_all_states(*random_states)
            for buffer, values in buffers:
                buffer.copy_(values)
            loss, scale, _ = run.once(exact)
    except Exception:
        _finish(parameters, 0, earlier)
        raise
    _finish(parameters, 1 if scale is None else scale, earlier)
    return torch.tensor(loss, device=state.device)


@dataclass
class _Run:
    """A count is known only after its forward pass, so the weights start as a guess from the first micro-batch."""

    model: nn.Module
    state: MeshState
    batches: list[Any]
    lengths: list[int]  # of each replica's real ones
    compute_loss: Callable[[Any, Any], Tensor] | None
    weight: Callable[[Any], float] | None
    _copies: list[int] = field(init=False)  # by micro-batch: the replicas that have it whole

    def __post_init__(self) -> None:
        mesh = self.state.mesh
        self._is_divided = all((rows := batch_shard_in(each)) and rows.group for each in self.batches)
        self._copies = [1] * len(self.batches)
        if mesh.dp > 1 and not self._is_divided and not self.weight and len(set(self.lengths)) == 1:
            by_replica = mesh.dp_group.gather_objects(list(map(checksum, self.batches)))
            self._copies = [
                mesh.dp if each[0] and each.count(each[0]) == mesh.dp else 1 for each in zip(*by_replica, strict=True)
            ]

    @property
    def follows_loss(self) -> bool:
        is_one_piece = len(self.batches) == 1 and (self._is_divided or self._copies[0] == self.state.mesh.dp)
        return not is_one_piece and not self.weight

    def once(self, exact: Weights | None = None) -> tuple[float, float | None, Weights]:
        """The loss, the factor that would set the gradient right if there is one, and this replica's exact weights."""
        mesh, real = self.state.mesh, self.lengths[self.state.mesh.dp_rank]
        found: list[tuple[Forms, list[float], list[float]]] = []  # with each term's value, and the weight that it got
        firsts: list[Forms] = []

        def scaled_loss(index: int) -> Tensor:
            loss, terms = self._terms(index)
            forms = forms_of(terms)
            if not firsts:
                firsts.extend(mesh.dp_group.gather_objects(forms))
            guess = exact[index] if exact and index < real else guessed_weights(forms, firsts, len(self.batches))
            used = [each * (index < real) for each in guess]
            if index < real:
                found.append((forms, [each.value.item() for each in terms or ()], used))
            return weighted(loss, terms or (), used) * mesh.dp

        _run_all(self.model, self.state, len(self.batches), scaled_loss)
        by_replica = mesh.pp_group.gather_objects(mesh.dp_group.gather_objects(found))[-1]
        pieces = [each for own in by_replica for each in own]
        if (weights := weights_of([forms for forms, _, _ in pieces])) is None:
            raise InvalidArgument(
                "The whole batch's loss cannot be made from those of the micro-batches. That needs terms that are "
                "plainly sums or means over the rows, which a contrastive or balancing term is not. Give one "
                "micro-batch, from mesh.split_batch. Or, for the mean of their losses, give weight=, such as "
                '`lambda batch: len(batch["input_ids"])`.'
            )
        terms = [
            each for (_, *piece), own in zip(pieces, weights, strict=True) for each in zip(*piece, own, strict=True)
        ]
        loss = sum(value * right for value, _, right in terms if right) if any(map(any, weights)) else math.nan
        scales = [right / used if used else math.inf for _, used, right in terms if used or right] or [1.0]
        is_uniform = all(math.isclose(each, scales[0], rel_tol=1e-9) for each in scales) and scales[0] != math.inf
        first = sum(self.lengths[: mesh.dp_rank])
        return loss, scales[0] if is_uniform else None, weights[first : first + real]

    def _terms(self, index: int) -> tuple[Tensor, list[Term] | None]:
        batch, mesh = self.batches[index], self.state.mesh
        if not self.follows_loss:
            loss = _loss(self.model, batch, self.compute_loss)
            count = check_number("A weight", float(self.weight(batch)), 0) if self.weight else 1
            return loss, [Term(loss, Form(count))]
        copies = self._copies[index]
        together = mesh.dp_group if mesh.dp > 1 and len(set(self.lengths)) == 1 else None
        piece = scope.batch = LocalBatch(count_rows(batch), together, is_micro_batch=True)

        def enter(_model: nn.Module, args: Any, kwargs: Any) -> Any:
            piece.open_calls += 1
            piece.constants |= given_counts(kwargs)
            if batch_shard_in((args, kwargs)):
                return None
            piece.rows = count_rows((*args, kwargs))  # as where compute_loss tokenizes texts
            return as_local_batch((args, kwargs), piece.rows, copies)

        def leave(*_: Any) -> None:
            piece.open_calls -= 1

        with (
            self.model.register_forward_pre_hook(enter, with_kwargs=True, prepend=True),
            self.model.register_forward_hook(leave, always_call=True),
        ):
            marked = batch if self._is_divided else as_local_batch(batch, piece.rows, copies)
            piece.is_marked = bool(batch_shard_in(marked))
            loss = _loss(self.model, marked, self.compute_loss)
        is_unseen = not piece.is_marked and placement_of(loss) is None  # as from a submodule, on a list of texts
        return loss, None if is_unseen else terms_of(loss)


def _run_all(model: nn.Module, state: MeshState, count: int, loss_of: Callable[[int], Tensor]) -> None:
    replicas = replicas_of(state)
    try:
        if not state.stage:
            for index in range(count):
                with replicas.accumulating(is_last=index == count - 1):
                    loss_of(index).backward()
            replicas.average_the_rest()
            return
        with replicas.accumulating(is_last=False):  # DDP would take the last forward pass for the next backward's
            run_stages(state, count, loss_of)
    finally:
        scope.batch = LocalBatch()
    replicas.settle_gradients()
    sum_shared_gradients(state.model, state, replicas)


def _equally_many(batches: list[Any], mesh: RankMesh, device: str) -> tuple[list[Any], list[int]]:
    """With each replica's number of real ones. The rest are repeats, since the replicas' collectives must pair up."""
    lengths = mesh.dp_group.gather_objects(len(batches))
    if not any(lengths):
        raise InvalidArgument("micro_batches is empty on every replica.")
    if len(set(lengths)) > 1 and any(
        mesh.dp_group.gather_objects(bool((rows := batch_shard_in(batches)) and rows.group))
    ):
        raise InvalidArgument(f"The replicas got {lengths} micro-batches. Give each all that mesh.split_batch made.")
    spare = batches[-1:]
    if not all(lengths):
        lender = lengths.index(max(lengths))
        spare = mesh.dp_group.gather_objects(_on_device(spare, "cpu") if mesh.dp_rank == lender else [])[lender]
    return batches + _on_device(spare, device) * (max(lengths) - len(batches)), lengths


def _on_device(batch: Any, device: str) -> Any:
    if isinstance(batch, Mapping):  # a tokenizer's result is no dict
        batch = dict(batch)
    return tree_map_only(Tensor, lambda each: each.to(device), batch)


def _loss(model: nn.Module, batch: Any, compute_loss: Callable[[Any, Any], Tensor] | None) -> Tensor:
    if compute_loss:
        output = compute_loss(model, batch)
    elif isinstance(batch, Mapping):
        output = model(**batch)
    else:
        output = model(*batch) if isinstance(batch, list | tuple) else model(batch)
    if (loss := loss_in(output)) is None:
        raise InvalidArgument(
            f"{'compute_loss' if compute_loss else 'The model'} returned no loss: a scalar, a tuple that starts with "
            'one, or a dict with "loss". Put labels in the batch, or give a compute_loss that returns a scalar.'
        )
    return loss


@as_local()
@torch.no_grad()
def _set_aside(parameters: list[nn.Parameter]) -> dict[nn.Parameter, Tensor]:
    """Gradients from before this call, which its last scaling must not touch."""
    earlier = {
        each: local(each.grad).clone() for each in parameters if each.grad is not None and local(each.grad).any()
    }
    for each in earlier:
        local(each.grad).zero_()
    return earlier


@as_local()
@torch.no_grad()
def _finish(parameters: list[nn.Parameter], scale: float, earlier: dict[nn.Parameter, Tensor]) -> None:
    gradients = [local(each.grad) for each in parameters if each.grad is not None]
    if not scale and gradients:  # a product would keep NaNs
        torch._foreach_zero_(gradients)
    elif scale != 1 and gradients:
        torch._foreach_mul_(gradients, scale)
    for parameter, gradient in earlier.items():
        local(parameter.grad).add_(gradient)
