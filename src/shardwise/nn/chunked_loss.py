"""Each token's cross-entropy under a causal language model, from a few tokens' logits at a time.

The model's forward runs until its backbone has returned. It then runs again for each chunk of the labelled tokens, with
a backbone that only returns their hidden states. So the head, and whatever the model does to its logits, are its own.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from shardwise.tensors.module_tree import is_transformers

IGNORED = -100  # transformers' label for a token outside the loss
TARGETS = "shardwise_targets"
_LEAST_TOKENS = 64  # with fewer, reading the head takes longer than multiplying by it
_LOGITS, _LOGITS_IF_TRAINED = 1 << 23, 1 << 25  # on a rank; each chunk adds a whole gradient to a trained head's


class _BackboneDone(BaseException):
    """No `except Exception` of the model's stops it."""


def offer_token_losses(model: Any, ranks: int) -> None:
    """Given each position's next token or IGNORED under the keyword TARGETS, the model returns each position's loss."""
    if backbones(model):  # a partial, so that a copy of the model calls the copy
        model.forward = functools.update_wrapper(
            functools.partial(_forward, model, model.forward, ranks), model.forward
        )


def _forward(model: Any, forward: Callable[..., Any], ranks: int, /, *args: Any, **kwargs: Any) -> Any:
    if (targets := kwargs.pop(TARGETS, None)) is None:
        return forward(*args, **kwargs)
    return _token_losses(model, functools.partial(forward, *args, **kwargs), targets, ranks)


def backbones(model: Any) -> list[nn.Module]:
    """The parts that may feed the head of a causal language model. Other models have none."""
    is_causal = is_transformers(model) and model.can_generate() and not model.config.is_encoder_decoder
    if not is_causal or (head := model.get_output_embeddings()) is None:
        return []
    return [each for each in model.modules() if is_transformers(each) and head not in each.modules()]


def tokens_in_a_chunk(vocabulary: int, ranks: int, is_head_trained: bool) -> int:
    return max(_LEAST_TOKENS, (_LOGITS_IF_TRAINED if is_head_trained else _LOGITS) * ranks // vocabulary)


def _token_losses(model: Any, call: Callable[[], Any], targets: Tensor, ranks: int) -> Tensor:
    backbone, output = _run_backbone(model, call)
    is_labelled = targets != IGNORED
    hidden, labels = output.last_hidden_state[is_labelled], targets[is_labelled]  # [tokens, width], [tokens]
    if not len(labels):  # the head still has to run, since other replicas sum its gradient with this one's
        hidden, labels = output.last_hidden_state[0][:1], targets[0, :1]

    def losses_of(hidden: Tensor, labels: Tensor) -> Tensor:
        given = dataclasses.replace(output, last_hidden_state=hidden[None])
        with _standing_in([backbone], lambda *_, **__: given):
            return functional.cross_entropy(call().logits.flatten(0, 1).float(), labels, reduction="none")

    is_trained = torch.is_grad_enabled() and any(each.requires_grad for each in _parameters_outside(model, backbone))
    size = tokens_in_a_chunk(model.config.get_text_config().vocab_size, ranks, is_trained)
    *chunks, last = zip(hidden.split(size), labels.split(size), strict=True)
    run = functools.partial(checkpoint, use_reentrant=False) if is_trained else _differentiated_now
    losses = torch.cat([*(run(losses_of, *each) for each in chunks), losses_of(*last)])
    return losses.new_zeros(targets.shape).masked_scatter(is_labelled, losses)


def _run_backbone(model: Any, call: Callable[[], Any]) -> tuple[nn.Module, Any]:
    def run(backbone: nn.Module, *args: Any, **kwargs: Any) -> None:
        patches.close()
        raise _BackboneDone(backbone, backbone.forward(*args, **kwargs))

    try:
        with contextlib.ExitStack() as patches:
            patches.enter_context(_standing_in(backbones(model), run))
            call()
    except _BackboneDone as done:
        backbone, output = done.args
        return backbone, output
    raise TypeError(f"{type(model).__name__} calls none of its submodels")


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
