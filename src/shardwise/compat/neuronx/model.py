"""What the ...ForSampling classes share."""

import copy
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, ClassVar, Self

import torch

from shardwise.backends.registry import platform_of
from shardwise.checkpoint.source import ModelSource
from shardwise.compat.ignored_options import mention_unused
from shardwise.compat.neuronx import options
from shardwise.compat.neuronx.configs import GenerationConfig, NeuronConfig
from shardwise.compat.neuronx.running_model import RunningModel
from shardwise.compat.neuronx.sample_loop import SampleLoop
from shardwise.compat.neuronx.slots import Slots
from shardwise.compat.neuronx.token_choice import TokenChoice
from shardwise.errors import InvalidArgument, ShardwiseError, check_integer
from shardwise.frontend.llm import LLM
from shardwise.logger import warn

Sizes = int | list[int]
DEFAULT_TOP_K = 50


def read_config(model: object) -> Any:
    return ModelSource(ModelSource.resolve(model)).read_config({})


class ModelForSampling(torch.nn.Module):
    _model_types: ClassVar[tuple[str, ...]]
    _default_positions: ClassVar[int | None] = 2048  # None for all that the model has
    _repeats_prompts: ClassVar[bool] = False

    def __init__(
        self,
        pretrained_model_path: str | os.PathLike[str],
        *,
        tp_degree: int = 2,
        amp: str = "f32",
        batch_size: Sizes = 1,
        n_positions: Sizes | None = None,
        context_length_estimate: Sizes | None = None,
        neuron_config: NeuronConfig | None = None,
        devices: Any = "auto",
        **others: Any,
    ) -> None:
        super().__init__()
        self._unused = options.unused_keywords(others)
        self.neuron_config = settings = copy.deepcopy(NeuronConfig() if neuron_config is None else neuron_config)
        options.check_neuron_config(settings)
        self._unused += options.unused_settings(settings, amp)
        self._path, self.config = ModelSource.resolve(pretrained_model_path), read_config(pretrained_model_path)
        if self.config.model_type not in self._model_types:
            raise InvalidArgument(
                f"{self._path} is a {self.config.model_type} model, which {type(self).__name__} does not run. "
                "Use NeuronAutoModelForCausalLM."
            )
        if n_positions is None:
            stated = (self._default_positions, getattr(self.config, "max_position_embeddings", None))
            n_positions = min(filter(None, stated))
        contexts = options.read_sizes("n_positions", n_positions)
        self._batches = options.read_sizes("batch_size", batch_size)
        prompts = (
            options.read_sizes("context_length_estimate", context_length_estimate) if context_length_estimate else []
        )
        self._options: dict[str, Any] = options.precision_options(amp, settings.quant) | {
            "tp": check_integer("tp_degree", tp_degree, 1),
            "devices": devices,
            "max_context": contexts[-1],
            "attention": settings.sparse_attn and options.attention_pattern(settings.sparse_attn),
        }
        if platform_of(devices).compiles_ahead:
            self._options |= {"buckets": options.buckets(contexts, prompts, self._batches), "warmup": True}
        else:
            self._unused += ["context_length_estimate"] * bool(prompts)
            self._unused += ["batch_size"] * (self._batches != [1] and not self._repeats_prompts)
        self.config.update({"tp_degree": tp_degree, "amp": amp, "batch_size": batch_size, "n_positions": contexts[-1]})
        if settings.continuous_batching or settings.use_2d_cache_ids or settings.lhs_aligned:
            settings.padding_side = "right"
        self._slots = Slots(pads_right=settings.padding_side == "right")
        self._started: RunningModel | None = None
        self._has_overruled = False

    @classmethod
    def from_pretrained(cls, pretrained_model_path: str | os.PathLike[str], **keywords: Any) -> Self:
        """Checks the options and reads the config. `to_neuron` loads the weights."""
        return cls(pretrained_model_path, **keywords)

    def to_neuron(self) -> None:
        """Starts the ranks, which end when the last reference to the model is dropped."""
        if self._started is None:
            mention_unused("transformers-neuronx", self._unused)
            self._started = RunningModel(LLM(self._path, **self._options))

    def save(self, directory: str | os.PathLike[str], sharded_weights: bool = False) -> None:
        """Writes the weights, whatever `sharded_weights` is. `from_pretrained` opens them at any `tp_degree`."""
        is_path = isinstance(directory, str | os.PathLike)
        if is_path and Path(directory).expanduser().resolve() == Path(self._path).resolve():
            raise InvalidArgument(f"{directory} is the model's own folder, which a save would replace. Give another.")
        self.running.llm.save(directory)

    def load(self, directory: str | os.PathLike[str]) -> None:
        """Takes no weights: the old folders held only programs, so one may have been saved from another checkpoint."""
        if not isinstance(directory, str | os.PathLike) or not Path(directory).expanduser().is_dir():
            raise InvalidArgument(
                f"The folder {directory} does not exist. Give one that save wrote, or leave load out."
            )
        warn("load has no effect here: the weights are those given to from_pretrained.")

    def reset(self) -> None:
        self._slots.clear()

    def update_generation_config(self, generation_config: GenerationConfig) -> None:
        options.check_kind("generation_config", generation_config, GenerationConfig)
        options.check_supported(generation_config)
        if self.neuron_config.on_device_generation is None:
            raise InvalidArgument("The model has no generation config to update. Give it on_device_generation.")
        self.neuron_config.on_device_generation = copy.deepcopy(generation_config)

    def forward(
        self, input_ids: torch.Tensor, cache_ids: torch.Tensor | None = None, start_ids: torch.Tensor | None = None
    ) -> torch.Tensor:
        """The next token's logits, [rows, vocabulary]. With `on_device_generation`, that token, [rows, 1]."""
        model, settings, rows = self.running, self.neuron_config, self._slots.read(input_ids, cache_ids, start_ids)
        prompts, dtype = [row.prompt for row in rows], getattr(torch, settings.cast_logits_dtype)
        if generation := settings.on_device_generation:
            choices = [TokenChoice.on_device(generation, row.slot) for row in rows]
            result = torch.tensor([[token] for token, _ in map(TokenChoice.draw, choices, model.next_logits(prompts))])
        elif settings.output_all_logits and input_ids.shape[1] > 1:
            result = model.all_logits(rows, input_ids.shape[1]).to(dtype)
        else:
            result = model.next_logits(prompts).to(dtype)
        self._slots.keep(rows)
        return result.to(input_ids.device)

    @property
    def running(self) -> RunningModel:
        if self._started is None:
            raise ShardwiseError("The model's weights are not loaded yet. Call to_neuron() first.")
        return self._started

    def _token_ids(self, given: Any) -> tuple[int, ...]:
        listed = () if given is None else given if isinstance(given, list | tuple) else [given]
        return tuple(check_integer("An end-of-sequence id", each, 0, self.config.vocab_size - 1) for each in listed)

    def _sample(
        self,
        inputs: tuple[Any, Any, Any],
        sequence_length: int,
        choice: TokenChoice,
        eos: Any = None,
        streamer: Any = None,
        criteria: Iterable[Callable[..., Any]] | None = None,
        scores: list[torch.Tensor] | None = None,
    ) -> torch.Tensor:
        """`inputs` are those of `forward`."""
        rows = self._slots.read(*inputs)
        choices, width = [choice] * len(rows), inputs[0].shape[1]
        if generation := self.neuron_config.on_device_generation:
            self._mention_overruled(choice, eos)
            choices, eos = [TokenChoice.on_device(generation, row.slot) for row in rows], generation.eos_token_id
        count = check_integer("sequence_length", sequence_length, 1) - max(width, *(len(row.ids) for row in rows))
        sampling = SampleLoop(self.running, [row.prompt for row in rows], choices, count, self._token_ids(eos))
        ids = sampling.run(inputs[0], streamer, list(criteria or ()), scores)
        new = ids[:, width:].tolist()
        self._slots.keep([row._replace(ids=row.ids + own) for row, own in zip(rows, new, strict=True)])
        return ids

    def _mention_overruled(self, choice: TokenChoice, eos: Any) -> None:
        has_usual_end = eos in (None, self.config.eos_token_id)
        is_default = has_usual_end and choice == TokenChoice(DEFAULT_TOP_K, banned=choice.banned)
        if not is_default and not self._has_overruled:
            self._has_overruled = True
            warn("on_device_generation says how tokens are chosen, so the options of sample for that have no effect.")
