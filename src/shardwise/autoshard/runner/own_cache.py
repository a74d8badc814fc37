"""A model's forward for each sequence, on that sequence's own cache."""

import contextlib
import inspect
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from shardwise.autoshard.runner.image_sequence import ImageSequence
from shardwise.autoshard.runner.layer_outputs import LayerOutputs
from shardwise.autoshard.runner.mixers import RunAll, in_turn
from shardwise.autoshard.runner.route import Route
from shardwise.backends.interface import Chunk
from shardwise.backends.model_runner import Logits, ModelRunner
from shardwise.backends.sampling import Pick
from shardwise.distributed.collectives.process_group import ProcessGroup, gather
from shardwise.errors import InvalidArgument, ShardwiseError
from shardwise.tensors.dtypes import Array

_Rows = tuple[Tensor, dict[str, Tensor]]  # logits, and the outputs of layers


class TextSequence:
    """For an encoder-decoder, the prompt is the encoder's input."""

    def __init__(self, model: Any, route: Route, device: str, prompt_length: int) -> None:
        self._model, self._route, self._device, self._prompt_length = model, route, device, prompt_length
        self._tokens: list[int] = []  # the decoder's so far
        self._field = route.cache_field
        self._kept: dict[str, Any] = {}

    def extend(self, tokens: list[int], options: Mapping[str, Any]) -> Any:
        start = self._route.decoder_start
        if start is not None and not self._kept:
            prompt, tokens = tokens[: self._prompt_length], [start, *tokens[self._prompt_length :]]
            self._kept["encoder_outputs"] = self._model.get_encoder()(input_ids=self._ids(prompt), return_dict=True)
        if self._field and not set(tokens).isdisjoint(self._route.uncached_tokens):
            self._kept.pop(self._route.cache_argument, None)
            self._field = None
        self._tokens += tokens
        field = self._field
        ids = {"input_ids" if start is None else "decoder_input_ids": self._ids(tokens if field else self._tokens)}
        output = self._model(**ids, **self._kept, use_cache=field is not None, return_dict=True, **options)
        if field:
            self._kept[self._route.cache_argument] = output[field]
        return output.logits

    def _ids(self, tokens: list[int]) -> Tensor:
        return torch.tensor([tokens], device=self._device)


class OwnCacheRunner(ModelRunner):
    """A prompt runs whole and alone. The sequences that decode go through `run_all` together."""

    def __init__(
        self, model: Any, route: Route, vocab_range: range, device: str, group: ProcessGroup, run_all: RunAll
    ) -> None:
        self._model, self._route, self._vocab_range, self._device = model, route, vocab_range, device
        self._group, self._run_all = group, run_all if route.interleaves else in_turn
        self._keeps_logits = "logits_to_keep" in inspect.signature(model.forward).parameters
        self._requests: dict[int, tuple[list[int], Mapping[str, Array] | None]] = {}  # the prompt, and any images
        self._sequences: dict[int, TextSequence | ImageSequence] = {}
        self._errors: dict[int, InvalidArgument] = {}
        self._outputs = LayerOutputs()
        _forget_earlier_lengths(model)

    def open_request(self, request: int, prompt: list[int], inputs: Mapping[str, Array] | None) -> None:
        self._requests[request] = prompt, inputs

    def close_request(self, request: int) -> None:
        self._sequences.pop(request, None)
        self._requests.pop(request, None)

    def take_errors(self) -> dict[int, InvalidArgument]:
        errors, self._errors = self._errors, {}
        return errors

    def run(self, chunks: Sequence[Chunk], capturing: bool = False, picks: Sequence[Pick] = ()) -> Logits:
        decoding = [chunk for chunk in chunks if chunk.start and self._route.cache_field]
        with torch.inference_mode(), contextlib.ExitStack() as stack:
            names = stack.enter_context(self._outputs.watching(self._model)) if capturing else []
            results = self._run_all([partial(self._rows_or_nans, chunk) for chunk in decoding])
            found = {chunk.request: rows for chunk, rows in zip(decoding, results, strict=True)}
            rows = [found.get(chunk.request) or self._rows_or_nans(chunk) for chunk in chunks]
        self._agree_on_errors()
        states = [
            _joined([by_layer.get(name, logits[:, :0])[-len(logits) :] for logits, by_layer in rows]) for name in names
        ]
        return Logits(_joined([logits for logits, _ in rows]), states)

    def _rows_or_nans(self, chunk: Chunk) -> _Rows:
        """Inputs that the model doesn't take, or a branch that it cannot run split, end only their request."""
        own = self._vocab_range
        try:
            logits = self._logits(chunk)[0, -chunk.outputs :, own.start : own.stop].clone()
        except InvalidArgument as error:
            self._errors[chunk.request] = error
            logits = torch.full((chunk.outputs, len(own)), torch.nan, device=self._device)
        return logits, self._outputs.take()

    def _agree_on_errors(self) -> None:
        messages = {request: str(error) for request, error in self._errors.items()}
        if messages and any(each != messages for each in gather(self._group, messages)):
            raise next(iter(self._errors.values()))

    def _logits(self, chunk: Chunk) -> Any:
        options = {"logits_to_keep": chunk.outputs} if self._keeps_logits else {}
        prompt, inputs = self._requests[chunk.request]
        try:
            if chunk.start:  # or else it is new, or was preempted and starts again
                return self._sequences[chunk.request].extend(chunk.tokens, options)
            if inputs:
                return self._begin_with_images(chunk, prompt, inputs, options)
            text = self._sequences[chunk.request] = TextSequence(self._model, self._route, self._device, len(prompt))
            return text.extend(chunk.tokens, options)
        except (ValueError, IndexError, TypeError, RuntimeError) as error:
            if isinstance(error, ShardwiseError | torch.OutOfMemoryError | torch.AcceleratorError):
                raise
            what = "these images" if inputs else f"a text of {chunk.start + len(chunk.tokens)} tokens"
            raise InvalidArgument(f"The model cannot run on {what}: {type(error).__name__}: {error}") from error

    def _begin_with_images(
        self, chunk: Chunk, prompt: list[int], inputs: Mapping[str, Array], options: Mapping[str, Any]
    ) -> Any:
        sequence = self._sequences[chunk.request] = ImageSequence(self._model, self._device, inputs)
        logits = sequence.extend(prompt, options)
        for token in chunk.tokens[len(prompt) :]:  # as they first ran, since one may look like a placeholder
            logits = sequence.extend([token], options)
            self._group.all_gather(b"")  # shows the caller progress
        return logits


def _joined(tensors: Sequence[Tensor]) -> Array:
    return torch.cat(list(tensors)).float().cpu().numpy()


def _forget_earlier_lengths(model: Any) -> None:
    """Dynamic RoPE keeps the frequencies of the longest sequence so far, which would change later ones."""
    for module in model.modules():
        kind = f"{type(module).__name__} {getattr(module, 'rope_type', '')}".lower()
        if hasattr(module, "max_seq_len_cached") and ("dynamic" in kind or "ntk" in kind):
            lengths = {name: each for name, each in vars(module).items() if name.endswith("max_seq_len_cached")}
            module.register_forward_pre_hook(partial(_restore, lengths, dict(module._buffers)))


def _restore(lengths: Mapping[str, Any], buffers: Mapping[str, Any], module: Any, _args: Any) -> None:
    for name in [name for name in vars(module) if name.endswith("max_seq_len_cached")]:
        delattr(module, name)
    vars(module).update(lengths)
    module._buffers.update(buffers)
