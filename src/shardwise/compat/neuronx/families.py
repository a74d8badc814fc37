"""A class for each model type. As in transformers-neuronx, their `sample` methods differ."""

import inspect
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

import torch

from shardwise.compat.neuronx.model import DEFAULT_TOP_K, ModelForSampling, read_config
from shardwise.compat.neuronx.slots import read_integers
from shardwise.compat.neuronx.token_choice import TokenChoice
from shardwise.errors import InvalidArgument, check_keywords


def _keywords_of(sample: Callable[..., Any]) -> list[str]:
    return [name for name, each in inspect.signature(sample).parameters.items() if each.default is not each.empty]


@contextmanager
def _ending(streamer: Any) -> Iterator[None]:
    try:
        yield
    finally:
        if streamer is not None:  # even after an error, or a thread that reads it would wait for ever
            streamer.end()


class LlamaForSampling(ModelForSampling):
    # Scripts often ran one of these with the other's class.
    _model_types: ClassVar[tuple[str, ...]] = ("llama", "mistral", "ministral")

    def sample(
        self,
        input_ids: torch.Tensor,
        sequence_length: int,
        cache_ids: torch.Tensor | None = None,
        start_ids: torch.Tensor | None = None,
        top_k: int | None = DEFAULT_TOP_K,
        top_p: float | None = 1.0,
        eos_token_override: int | list[int] | None = None,
        temperature: float = 1.0,
        streamer: Any = None,
        stopping_criteria_list: Iterable[Callable[..., Any]] | None = None,
        no_repeat_ngram_size: int | None = None,
        **unknown: Any,
    ) -> torch.Tensor:
        """The prompts and their new tokens. A row that has ended is filled with the end-of-sequence id."""
        with _ending(streamer):
            check_keywords(unknown, _keywords_of(LlamaForSampling.sample))
            choice = TokenChoice(top_k, top_p, temperature, no_repeat_ngram_size=no_repeat_ngram_size)
            eos = self.config.eos_token_id if eos_token_override is None else eos_token_override
            inputs = input_ids, cache_ids, start_ids
            return self._sample(inputs, sequence_length, choice, eos, streamer, stopping_criteria_list)


class _NeverEnding(ModelForSampling):
    def sample(
        self,
        input_ids: torch.Tensor,
        sequence_length: int,
        cache_ids: torch.Tensor | None = None,
        start_ids: torch.Tensor | None = None,
        top_k: int | None = DEFAULT_TOP_K,
        streamer: Any = None,
        output_scores: bool = False,
        **unknown: Any,
    ) -> Any:
        """[rows, sequence_length], since the end-of-sequence id is banned. `output_scores` adds each step's logits."""
        with _ending(streamer):
            check_keywords(unknown, _keywords_of(_NeverEnding.sample))
            inputs = input_ids, cache_ids, start_ids
            if self._repeats_prompts and not self.neuron_config.on_device_generation:
                inputs = self._repeated(*inputs)
            choice = TokenChoice(top_k, banned=self._token_ids(self.config.eos_token_id))
            scores: list[torch.Tensor] | None = [] if output_scores else None
            ids = self._sample(inputs, sequence_length, choice, streamer=streamer, scores=scores)
        return (ids, scores) if output_scores else ids

    def _repeated(self, input_ids: Any, cache_ids: Any, start_ids: Any) -> tuple[Any, Any, Any]:
        """Fills the batch with copies of each prompt, side by side."""
        rows, batch = len(read_integers("input_ids", input_ids)), self._batches[-1]
        if rows >= batch:
            return input_ids, cache_ids, start_ids
        if batch % rows:
            raise InvalidArgument(f"{rows} prompts cannot share a batch_size of {batch} equally. Give a divisor of it.")
        if start_ids is not None:
            start_ids = read_integers("start_ids", start_ids, {"[rows]": (rows,)}).repeat_interleave(batch // rows)
        return input_ids.repeat_interleave(batch // rows, dim=0), cache_ids, start_ids


class _StartIdsThird:
    def sample(self, input_ids: torch.Tensor, sequence_length: int, *others: Any, **keywords: Any) -> Any:
        """`start_ids` is the third argument, and `cache_ids` only a keyword."""
        if others:
            others = keywords.pop("cache_ids", None), *others
        return super().sample(input_ids, sequence_length, *others, **keywords)  # type: ignore[misc]


class MistralForSampling(_StartIdsThird, LlamaForSampling):
    pass


class MixtralForSampling(_StartIdsThird, LlamaForSampling):
    _model_types = ("mixtral",)


class BloomForSampling(_StartIdsThird, _NeverEnding):
    _model_types = ("bloom",)


class OPTForSampling(_StartIdsThird, _NeverEnding):
    _model_types = ("opt",)


class GPTJForSampling(_StartIdsThird, _NeverEnding):
    _model_types, _default_positions = ("gptj",), None


class GPTNeoXForSampling(_StartIdsThird, _NeverEnding):
    _model_types, _default_positions = ("gpt_neox",), None


class GPT2ForSamplingWithContextBroadcasting(_NeverEnding):
    _model_types, _default_positions, _repeats_prompts = ("gpt2",), None, True


_CLASSES: dict[str, type[ModelForSampling]] = {
    "bloom": BloomForSampling,
    "gpt2": GPT2ForSamplingWithContextBroadcasting,
    "gpt_neox": GPTNeoXForSampling,
    "gptj": GPTJForSampling,
    "llama": LlamaForSampling,
    "ministral": MistralForSampling,
    "mistral": MistralForSampling,
    "mixtral": MixtralForSampling,
    "opt": OPTForSampling,
}


class NeuronAutoModelForCausalLM:
    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: str | os.PathLike[str], **keywords: Any) -> Any:
        model_type = read_config(pretrained_model_name_or_path).model_type
        if model_type not in _CLASSES:
            raise InvalidArgument(f"transformers-neuronx has no class for {model_type} models. Open it with sw.LLM.")
        return _CLASSES[model_type].from_pretrained(pretrained_model_name_or_path, **keywords)
