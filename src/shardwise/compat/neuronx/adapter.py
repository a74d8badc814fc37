"""transformers' `generate` for a ...ForSampling model."""

import copy
from typing import Any

import torch
import transformers
from transformers.modeling_outputs import CausalLMOutput

from shardwise.compat.neuronx.model import ModelForSampling
from shardwise.errors import InvalidArgument, check_keywords


class HuggingFaceGenerationModelAdapter(torch.nn.Module):
    """As in transformers-neuronx, the defaults of `generate` come from `config`, not from generation_config.json."""

    def __init__(self, config: Any, model: ModelForSampling) -> None:
        super().__init__()
        if not isinstance(config, transformers.PreTrainedConfig) or not isinstance(model, ModelForSampling):
            kinds = f"{type(config).__name__} and {type(model).__name__}"
            raise InvalidArgument(f"The adapter takes a transformers config and a ...ForSampling model, not {kinds}.")
        if model.neuron_config.on_device_generation or model.neuron_config.output_all_logits:
            raise InvalidArgument(
                "The adapter needs the last token's logits. Leave out on_device_generation and output_all_logits."
            )
        self.config, self.model = config, model
        self._follow_config()

    @property
    def device(self) -> torch.device:
        return torch.device("cpu")

    def reset_generation(self) -> None:
        self.model.reset()

    def generate(self, *arguments: Any, **options: Any) -> Any:
        self.reset_generation()
        if self.generation_config == self._from_config:  # scripts of that time set their defaults in config
            self._follow_config()
        generator: Any = self.model.running.llm.as_transformers()
        generator.generation_config = self.generation_config
        return generator.generate(*arguments, **options)

    def forward(
        self,
        input_ids: torch.Tensor,
        cache_ids: torch.Tensor | None = None,
        start_ids: torch.Tensor | None = None,
        *,
        return_dict: bool = False,
        **unknown: Any,
    ) -> Any:
        """The next token's logits, [rows, 1, vocabulary]."""
        check_keywords(unknown, ("cache_ids", "start_ids", "return_dict"))
        logits = self.model(input_ids, cache_ids, start_ids)[:, None]
        return CausalLMOutput(logits=logits) if return_dict else (logits,)

    def _follow_config(self) -> None:
        self.generation_config = transformers.GenerationConfig.from_model_config(self.config)
        self._from_config = copy.deepcopy(self.generation_config)
