"""A rank of `LLM` for a family with no optimized implementation: transformers' forward, one sequence at a time."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import numpy as np
import torch

from shardwise.autoshard.modules import capture
from shardwise.autoshard.worker.image_sequence import ImageSequence
from shardwise.autoshard.worker.loader import load_shard
from shardwise.autoshard.worker.weight_reader import WeightReader
from shardwise.backends.interface import Chunk
from shardwise.backends.model_runner import Logits, ModelRunner
from shardwise.backends.sampling import Pick
from shardwise.distributed.collectives.process_group import ProcessGroup, gather
from shardwise.distributed.worker.groups import join
from shardwise.distributed.worker.process import RankProcess
from shardwise.engine.executor import Executor
from shardwise.engine.sampled_model import SampledModel
from shardwise.engine.scheduler import Scheduler
from shardwise.errors import InvalidArgument
from shardwise.tensors.dtypes import Array
from shardwise.tensors.module_tree import repeated_layers


def serve(process: RankProcess) -> NoReturn:
    setup, group = join(process)
    np.seterr(all="ignore")  # the sampler reports logits that are not finite
    module, job = load_shard(process, setup, group)
    _forget_earlier_lengths(module)
    vocab_range = job.vocab_ranges[setup.index]
    model = SampledModel(ModuleRunner(module, setup.device, job.cache_field, vocab_range, group), group, vocab_range)
    executor = Executor(model, group, WeightReader(module, setup.index).answer)
    if setup.index == 0:
        executor.lead(Scheduler(job.capacity), process.inbox, process.send)
    executor.follow()


class ModuleRunner(ModelRunner):
    def __init__(
        self, model: Any, device: str, cache_field: str | None, vocab_range: range, group: ProcessGroup
    ) -> None:
        self._with_images: dict[int, tuple[list[int], Mapping[str, Array]]] = {}  # by request: its prompt and inputs
        self._errors: dict[int, InvalidArgument] = {}
        self._group = group
        self._model, self._device, self._cache_field, self._vocab_range = model, device, cache_field, vocab_range
        self._keeps_logits = "logits_to_keep" in inspect.signature(model.forward).parameters
        self._layers = list(repeated_layers(model))
        self._past: dict[int, Any] = {}  # by request: the model's cache, an ImageSequence, or else the tokens so far

    def open_request(self, request: int, prompt: list[int], inputs: Mapping[str, Array] | None) -> None:
        if inputs:
            self._with_images[request] = prompt, inputs

    def close_request(self, request: int) -> None:
        self._past.pop(request, None)
        self._with_images.pop(request, None)

    def take_errors(self) -> dict[int, InvalidArgument]:
        errors, self._errors = self._errors, {}
        return errors

    def run(self, chunks: Sequence[Chunk], capturing: bool = False, picks: Sequence[Pick] = ()) -> Logits:
        logits, states = [], []
        for chunk in chunks:
            with capture.capturing(self._model, self._layers if capturing else []) as captured:
                own = slice(self._vocab_range.start, self._vocab_range.stop)
                logits.append(self._logits_or_nans(chunk)[0, -chunk.outputs :, own].clone())
            rows = (captured.get(name, torch.zeros(chunk.outputs, 0)) for name in self._layers if capturing)
            states.append(
                [each.reshape(len(each) if each.ndim == 2 else -1, each.shape[-1])[-chunk.outputs :] for each in rows]
            )
        return Logits(_joined(logits), [_joined(layer) for layer in zip(*states, strict=True)])

    def _logits_or_nans(self, chunk: Chunk) -> Any:
        """Images that the model doesn't take, or a branch that it cannot run split, end only their request."""
        try:
            return self._logits(chunk)
        except InvalidArgument as error:
            if set(gather(self._group, str(error))) != {str(error)}:
                raise
            self._errors[chunk.request] = error
            return torch.full((1, chunk.outputs, self._vocab_range.stop), torch.nan, device=self._device)

    def _logits(self, chunk: Chunk) -> Any:
        past = self._past.get(chunk.request) if chunk.start else None  # a preempted request starts again
        options: dict[str, Any] = {"logits_to_keep": chunk.outputs} if self._keeps_logits else {}
        if chunk.request in self._with_images:
            return self._logits_with_images(chunk, past, options)
        if self._cache_field is None:
            tokens = self._past[chunk.request] = (past or []) + chunk.tokens
            return self._forward(tokens, use_cache=False, **options).logits
        output = self._forward(chunk.tokens, use_cache=True, **options | {self._cache_field: past})
        self._past[chunk.request] = output[self._cache_field]
        return output.logits

    def _logits_with_images(self, chunk: Chunk, sequence: ImageSequence | None, options: dict[str, Any]) -> Any:
        tokens = chunk.tokens
        if sequence is None:
            prompt, inputs = self._with_images[chunk.request]
            sequence = self._past[chunk.request] = ImageSequence(self._model, self._device, inputs)
            try:
                logits = sequence.extend(prompt, options)
            except (ValueError, IndexError, TypeError, RuntimeError) as error:
                if isinstance(error, torch.OutOfMemoryError | torch.AcceleratorError):
                    raise
                cause = f"{type(error).__name__}: {error}"
                raise InvalidArgument(f"The model cannot run on these images: {cause}") from error
            tokens = tokens[len(prompt) :]
        for token in tokens:  # after a preemption they run as they first did, since one may look like a placeholder
            logits = sequence.extend([token], options)
            if len(tokens) > 1:
                self._group.all_gather(b"")  # shows the caller progress
        return logits

    def _forward(self, tokens: list[int], **options: Any) -> Any:
        return self._model(input_ids=torch.tensor([tokens], device=self._device), return_dict=True, **options)


def _joined(tensors: Sequence[torch.Tensor]) -> Array:
    return torch.cat(list(tensors)).float().cpu().numpy()


def _forget_earlier_lengths(model: Any) -> None:
    """transformers keeps the rotary frequencies of the longest sequence so far, which would change later ones."""
    for module in model.modules():
        if hasattr(module, "max_seq_len_cached") and "dynamic" in str(getattr(module, "rope_type", "")):
            module.register_forward_pre_hook(_compute_anew)


def _compute_anew(module: Any, _args: Any) -> None:
    """Any length then counts as a new longest one. Below the original length, that gives the original frequencies."""
    for name in [name for name in vars(module) if name.endswith("max_seq_len_cached")]:
        setattr(module, name, 0)
