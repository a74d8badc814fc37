"""A causal language model's losses on sequences of mixed lengths, without padding and without all the logits."""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from shardwise.nn.chunked_loss import IGNORED, TARGETS, backbones
from shardwise.nn.mesh_state import mesh_state_of
from shardwise.train.packed_attention import Packing

Batch = dict[str, Any]
# Llama 4 counts a row's positions itself from 8,192 on, and transformers makes a mask of the row's length squared.
_LONGEST_ROW = 4096
_TRIAL_LENGTHS = (7, 12)


class Example(NamedTuple):
    ids: Tensor
    labels: Tensor  # as transformers takes them: the ids, with IGNORED for those outside the loss


class SequenceLosses:
    """Makes batches for a prepared model, and gives their losses. Every rank makes it, and makes the same calls.

    Packing and chunking are tried first, since each is wrong for some models, such as packing for recurrent ones.
    """

    def __init__(self, model: Any) -> None:
        self._model, self._state = model, mesh_state_of(model)
        self._keywords = {"use_cache": False}
        if getattr(model.config.get_text_config(), "output_router_logits", False):
            self._keywords["output_router_logits"] = False  # the balancing loss would depend on the micro-batches
        self.chunks = self.packs = False
        generator, classes = torch.Generator().manual_seed(0), model.config.get_text_config().vocab_size
        ids = [torch.randint(classes // 4, classes // 2, (size,), generator=generator) for size in _TRIAL_LENGTHS]
        first, second = (Example(each, each) for each in ids)
        with evaluating(model):
            expected = self._of_last([second])
            self.chunks = bool(backbones(model))
            self.chunks = self.chunks and agrees(model, lambda: self._of_last([second]), expected)
            self.packs = "position_ids" in inspect.signature(model.forward).parameters and not self._state.mesh.is_grid
            with self._poisoning(len(first.ids)):
                self.packs = self.packs and agrees(model, lambda: self._of_last([first, second]), expected)

    def batch(self, examples: Sequence[Example]) -> Batch:
        """One row if the model allows that, or else a padded row for each."""
        lengths = [len(each.ids) for each in examples]
        if self.packs and sum(lengths) <= _LONGEST_ROW and len(examples) > 1:
            return {
                "input_ids": torch.cat([each.ids for each in examples])[None],
                "position_ids": torch.cat([torch.arange(size) for size in lengths])[None],
                TARGETS: torch.cat([_next(each.labels) for each in examples])[None],
                "lengths": lengths,
            }
        # A grid's rows must divide. One untrained token changes nothing.
        rows = [*examples, *[Example(*torch.tensor([[0], [IGNORED]]))] * (-len(examples) % self._state.mesh.grid.rows)]
        return {
            "input_ids": pad_sequence([each.ids for each in rows], batch_first=True),
            "attention_mask": pad_sequence([torch.ones_like(each.ids) for each in rows], batch_first=True),
            TARGETS: pad_sequence([_next(each.labels) for each in rows], batch_first=True, padding_value=IGNORED),
            "lengths": lengths,
        }

    def by_sequence(self, batch: Batch) -> Tensor:
        """Each example's summed cross-entropy, which is minus the log-probability of its labels."""
        return torch.stack([each.sum() for each in self._by_token(batch)])

    def _by_token(self, batch: Batch) -> Sequence[Tensor]:
        inputs = {name: each.to(self._state.device) for name, each in batch.items() if isinstance(each, Tensor)}
        is_packed, lengths = "position_ids" in batch, batch["lengths"]
        keywords = self._keywords | ({"packing": Packing(lengths)} if is_packed else {})
        if self.chunks:
            losses = self._model(**inputs, **keywords)
        else:
            targets = inputs.pop(TARGETS)
            logits = self._model(**inputs, **keywords).logits.flatten(0, 1).float()
            losses = functional.cross_entropy(logits, targets.flatten(), reduction="none").view_as(targets)
        return (
            losses[0].split(lengths) if is_packed else [row[:size] for row, size in zip(losses, lengths, strict=False)]
        )

    def _of_last(self, examples: list[Example]) -> Tensor:
        return self._by_token(self.batch(examples))[-1][:-1]

    def _poisoning(self, tokens: int) -> contextlib.AbstractContextManager[Any]:
        """NaN shows even the faintest influence of the first tokens on a later sequence."""

        def poison(_table: Any, _args: Any, vectors: Tensor) -> Tensor:
            return vectors.masked_fill(
                torch.arange(vectors.shape[1], device=vectors.device)[:, None] < tokens, torch.nan
            )

        hook: contextlib.AbstractContextManager[Any] = self._model.get_input_embeddings().register_forward_hook(poison)
        return hook


def labelled_tokens(batch: Batch) -> int:
    return int((batch[TARGETS] != IGNORED).sum())


def _next(labels: Tensor) -> Tensor:
    return functional.pad(labels[1:], (0, 1), value=IGNORED)


def agrees(
    model: Any, compute: Callable[[], Tensor], expected: Tensor, tolerance: float = 1e-3, autocast: bool = False
) -> bool:
    """On every rank. The tolerance is for float32."""
    state = mesh_state_of(model)
    is_rounded = autocast or state.is_autocast or any(each.itemsize < 4 for each in model.parameters())
    try:
        is_close = bool((compute() - expected).abs().mean() <= (3e-2 if is_rounded else tolerance) * expected.std())
    except Exception:  # the model's code does not take such a call
        is_close = False
    return all(state.mesh.world.gather_objects(is_close))


@contextlib.contextmanager
def evaluating(model: Any) -> Iterator[None]:
    training = [each for each in model.modules() if each.training]
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for each in training:
            each.training = True
