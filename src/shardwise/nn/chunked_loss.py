"""Each token's cross-entropy under a causal language model, from a few tokens' logits at a time.

The model's forward runs until its backbone has returned. It then runs again for each chunk of the labelled tokens, with
a backbone that only returns their hidden states. So the head, and whatever the model does to its logits, are its own.
"""

import contextlib
import dataclasses
import functools
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from shardwise.global_tensor import batch_shard_in
from shardwise.global_tensor.collectives import local_map
from shardwise.global_tensor.tensor import to_local
from shardwise.nn.mesh_state import MeshState
from shardwise.tensors.module_tree import is_transformers

IGNORED = -100  # transformers' label for a token outside the loss
TARGETS = "shardwise_targets"
_LEAST_TOKENS = 64  # with fewer, reading the head takes longer than multiplying by it
_LOGITS, _LOGITS_IF_TRAINED = 1 << 23, 1 << 25  # on a rank; each chunk adds a whole gradient to a trained head's


class _BackboneDone(BaseException):
    """No `except Exception` of the model's stops it."""


def chunk_losses(model: Any, state: MeshState) -> None:
    """Given each position's next token or IGNORED under the keyword TARGETS, the model returns each position's loss.

    Its own loss is computed in chunks too, where `split_loss` allows that and the logits would be large.
    """
    if parts := backbones(model):  # a partial, so that a copy of the model calls the copy
        forward = functools.partial(_forward, model, model.forward, parts, state)
        model.forward = functools.update_wrapper(forward, model.forward)


def _forward(model: Any, forward: Any, parts: list[nn.Module], state: MeshState, /, *args: Any, **kwargs: Any) -> Any:
    targets, ranks = kwargs.pop(TARGETS, None), state.mesh.head_group.size
    call = functools.partial(forward, *args, **kwargs)
    if targets is not None:
        backbone, output = _run_backbone(parts, call)
        return _token_losses(_Tail(model, call, backbone, output), output.last_hidden_state, targets, ranks)
    if state.splits_loss and torch.is_grad_enabled() and _is_worth_chunking(model, parts, kwargs, ranks):
        return _with_own_loss(_Tail(model, call, *_run_backbone(parts, call)), ranks)
    return call()


@dataclasses.dataclass
class _Tail:
    """What a call of the model does once its backbone has given `output`."""

    model: Any
    call: Callable[..., Any]
    backbone: nn.Module
    output: Any

    def run(self, hidden: Tensor | None = None, **changes: Any) -> Any:
        given = self.output if hidden is None else dataclasses.replace(self.output, last_hidden_state=hidden)
        with _standing_in([self.backbone], lambda *_, **__: given):
            return self.call(**changes)


def backbones(model: Any) -> list[nn.Module]:
    """The parts that may feed the head of a causal language model. Other models have none."""
    is_causal = is_transformers(model) and model.can_generate() and not model.config.is_encoder_decoder
    if not is_causal or (head := model.get_output_embeddings()) is None:
        return []
    return [each for each in model.modules() if is_transformers(each) and head not in each.modules()]


def tokens_in_a_chunk(vocabulary: int, ranks: int, is_head_trained: bool) -> int:
    return max(_LEAST_TOKENS, (_LOGITS_IF_TRAINED if is_head_trained else _LOGITS) * ranks // vocabulary)


def _token_losses(tail: _Tail, hidden: Tensor, targets: Tensor, ranks: int) -> Tensor:
    """`hidden` is [rows, positions, width], and `targets` and the result are [rows, positions]."""

    def losses_of(hidden: Tensor, labels: Tensor) -> Tensor:
        logits = tail.run(hidden[None], labels=None).logits.flatten(0, 1)
        return functional.cross_entropy(logits.float(), labels, reduction="none")

    is_labelled = targets != IGNORED
    # With no label the head still has to run, since other replicas sum its gradient with this one's.
    hidden, labels = (
        (hidden[is_labelled], targets[is_labelled]) if is_labelled.any() else (hidden[0][:1], targets[0, :1])
    )
    parameters = _parameters_outside(tail.model, tail.backbone)
    is_trained = torch.is_grad_enabled() and any(each.requires_grad for each in parameters)
    size = tokens_in_a_chunk(tail.model.config.get_text_config().vocab_size, ranks, is_trained)
    *chunks, last = zip(hidden.split(size), labels.split(size), strict=True)
    run = functools.partial(checkpoint, use_reentrant=False) if is_trained else _differentiated_now
    losses = torch.cat([*(run(losses_of, *each) for each in chunks), losses_of(*last)])
    return losses.new_zeros(targets.shape).masked_scatter(is_labelled, losses)


def _is_worth_chunking(model: Any, parts: list[nn.Module], kwargs: Mapping[str, Any], ranks: int) -> bool:
    """And safe: a user's hook on the head or the backbone would see each chunk."""
    if not isinstance(labels := kwargs.get("labels"), Tensor) or "logits_to_keep" in kwargs:
        return False
    tokens, rows = to_local(labels).numel(), batch_shard_in(labels)
    if rows and rows.group:  # the replicas have to decide alike
        tokens = math.prod(rows.whole_shape(to_local(labels).shape)) // rows.group.size
    if tokens <= tokens_in_a_chunk(model.config.get_text_config().vocab_size, ranks, is_head_trained=True):
        return False
    from transformers.loss.loss_utils import ForCausalLMLoss

    modules = [model.get_output_embeddings(), *parts]
    hooks = [hook for each in modules for hook in (*each._forward_pre_hooks.values(), *each._forward_hooks.values())]
    homes = {getattr(each, "func", each).__module__.partition(".")[0] for each in hooks}
    is_known = type(model).forward.__module__.startswith("transformers.") and homes <= {"shardwise"}
    return is_known and model.loss_function is ForCausalLMLoss


def _with_own_loss(tail: _Tail, ranks: int) -> Any:
    """The model gets one position of NaN as its logits, which shows if more than its loss function reads them."""
    hidden, given = getattr(tail.output, "last_hidden_state", None), []
    if hidden is None or getattr(tail.output, "router_logits", None):  # a balancing loss would run for each chunk
        return tail.run()

    def loss_function(logits: Tensor, labels: Tensor, vocab_size: int, **options: Any) -> Tensor:
        given.append(logits)
        ignored, items = options.get("ignore_index", IGNORED), options.get("num_items_in_batch")
        if (targets := options.get("shift_labels")) is None:
            targets = functional.pad(labels, (0, 1), value=ignored)[..., 1:]
        targets = targets.where(targets != ignored, IGNORED)
        losses = local_map(lambda own: _token_losses(tail, own, to_local(targets), ranks), hidden)
        # As one class's log-probability, so that the replicas and micro-batches weigh it as they do the usual loss.
        scores, classes = -losses.view(-1, 1), torch.zeros_like(targets).where(targets != IGNORED, IGNORED).view(-1)
        loss = functional.nll_loss(scores, classes, reduction="mean" if items is None else "sum")
        return loss if items is None else loss / items

    usual, tail.model.loss_function = tail.model.loss_function, loss_function
    try:
        result = tail.run(hidden[:, :1].detach() * torch.nan)
        is_right = len(given) == 1 and given[0] is result.logits and not to_local(result.loss).isnan()
    except (ValueError, IndexError, RuntimeError) as error:  # its own loss expects a logit for each label
        if re.search("out of memory|allocate memory", str(error)):  # all the logits would need more still
            raise
        is_right = False
    finally:
        tail.model.loss_function = usual
    return dataclasses.replace(result, logits=None) if is_right else tail.run()


def _run_backbone(parts: list[nn.Module], call: Callable[[], Any]) -> tuple[nn.Module, Any]:
    def run(backbone: nn.Module, *args: Any, **kwargs: Any) -> None:
        patches.close()
        raise _BackboneDone(backbone, backbone.forward(*args, **kwargs))

    try:
        with contextlib.ExitStack() as patches:
            patches.enter_context(_standing_in(parts, run))
            call()
    except _BackboneDone as done:
        backbone, output = done.args
        return backbone, output
    raise TypeError(f"The model calls none of its submodels, such as {type(parts[0]).__name__}")


@contextlib.contextmanager
def _standing_in(modules: Iterable[nn.Module], forward: Callable[..., Any]) -> Iterator[None]:
    former = {each: each.forward for each in modules}
    for each in former:
        each.forward = functools.partial(forward, each)
    try:
        yield
    finally:
        for each, own in former.items():
            each.forward = own


def _parameters_outside(module: nn.Module, backbone: nn.Module) -> Iterator[Tensor]:
    yield from filter(lambda each: each is not None, module._parameters.values())
    for child in module.children():
        yield from () if child is backbone else _parameters_outside(child, backbone)


def _differentiated_now(losses_of: Callable[[Tensor, Tensor], Tensor], hidden: Tensor, labels: Tensor) -> Tensor:
    """With a frozen head, a token's loss depends on its hidden state alone, so only that gradient is kept."""
    if not torch.is_grad_enabled() or not hidden.requires_grad:
        return losses_of(hidden, labels)
    losses = losses_of(leaf := hidden.detach().requires_grad_(), labels)
    [slopes] = torch.autograd.grad(losses.sum(), leaf)
    return losses.detach() + ((hidden - hidden.detach()) * slopes).sum(-1)
