"""A transformers model without weights. Its `generate` is transformers' own, and its forward asks the ranks."""

import copy
import inspect
from collections.abc import Mapping
from typing import Any, Self

import torch
from transformers import GenerationConfig, GenerationMixin, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutput
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from shardwise.errors import InvalidArgument
from shardwise.frontend.as_transformers.embedding import RemoteEmbedding
from shardwise.frontend.as_transformers.rows import Generation, RemoteDecoder
from shardwise.frontend.llm_engine import LLMEngine

_SPECULATION = "Give draft= to LLM, and use its own generate."
_CACHE = "The ranks keep the cache, and reuse it for any ids that start the same. Pass all the ids."
_ELSEWHERE = "Open the model with sw.load for that."
_REFUSED = {
    **dict.fromkeys(["assistant_model", "assistant_early_exit", "prompt_lookup_num_tokens", "use_mtp"], _SPECULATION),
    **dict.fromkeys(["past_key_values", "cache", "cache_implementation", "prefill_chunk_size"], _CACHE),
    **dict.fromkeys(["output_attentions", "output_hidden_states", "position_ids", "guidance_scale"], _ELSEWHERE),
    **dict.fromkeys(["penalty_alpha", "dola_layers", "num_beam_groups", "constraints", "force_words_ids"], _ELSEWHERE),
    "custom_generate": _ELSEWHERE,
}
_NEUTRAL = {"guidance_scale": 1, "num_beam_groups": 1, "penalty_alpha": 0}
_POSITIONAL = list(inspect.signature(GenerationMixin.generate).parameters)[3:-1]  # after generation_config
# generate passes these on to the forward, and none changes a row's logits.
_NOT_FOR_THE_RANKS = ("use_cache", "next_sequence_length", "is_first_iteration", "cache_position", "tokenizer")
_NO_GRADIENTS = "as_transformers() gives no gradients"


def _refuse(options: Mapping[str, Any]) -> None:
    for name, value in options.items():
        is_neutral = isinstance(value, int | float) and value == _NEUTRAL.get(name)
        if value is not None and value is not False and not is_neutral:
            advice = _CACHE if name == "use_cache" else _REFUSED.get(name, _ELSEWHERE)
            raise InvalidArgument(f"as_transformers() does not support {name}. {advice}")


class _Model(PreTrainedModel, GenerationMixin):
    def __init__(self, config: Any, engine: LLMEngine) -> None:
        super().__init__(config)
        self._engine, self._embedding = engine, RemoteEmbedding(engine)
        self._decoder, dtype = RemoteDecoder(engine.client, engine.prompts), engine.info.dtype
        # transformers takes a model's device and dtype from its parameters.
        self._placeholder = torch.nn.Parameter(torch.empty(0, dtype=getattr(torch, dtype)), requires_grad=False)
        self.train(False)

    def generate(self, inputs: Any = None, generation_config: Any = None, *others: Any, **options: Any) -> Any:
        given = dict(zip(_POSITIONAL, others, strict=False)) | options

        def setting(name: str) -> Any:
            stated = (getattr(each, name, None) for each in (generation_config, self.generation_config))
            return given[name] if name in given else next((each for each in stated if each is not None), None)

        _refuse({name: setting(name) for name in _REFUSED})
        # A finished row's logits matter if the caller sees them, and the caller's own criterion may replace the ids.
        needs_all = any(map(setting, ("output_scores", "output_logits", "logits_processor")))
        needs_all = needs_all or (setting("num_beams") or 1) > 1
        needs_all = needs_all or any(hasattr(each, "eos_token_id") for each in given.get("stopping_criteria") or ())
        eos = None if needs_all else setting("eos_token_id")
        generation = Generation(self._decoder, () if eos is None else torch.as_tensor(eos).flatten().tolist())
        return GenerationMixin.generate(self, inputs, generation_config, *others, _generation=generation, **options)

    def prepare_inputs_for_generation(
        self, input_ids: torch.Tensor, inputs_embeds: torch.Tensor | None = None, **kwargs: Any
    ) -> dict[str, Any]:
        for name in _NOT_FOR_THE_RANKS:
            kwargs.pop(name, None)
        return {"input_ids": input_ids, "inputs_embeds": inputs_embeds, **kwargs}

    def forward(
        self,
        input_ids: torch.Tensor | None = None,
        attention_mask: torch.Tensor | None = None,
        *,
        inputs_embeds: torch.Tensor | None = None,
        return_dict: bool | None = None,
        _generation: Generation | None = None,
        **unsupported: Any,
    ) -> Any:
        """Float32 logits: [rows, tokens, vocabulary]."""
        _refuse(unsupported)
        given: Any = input_ids if inputs_embeds is None else inputs_embeds
        if _generation and input_ids is not None:
            logits: Any = _generation.step(input_ids, inputs_embeds, attention_mask)
        elif (input_ids is None) == (inputs_embeds is None):
            raise InvalidArgument("Give input_ids or inputs_embeds, and not both.")
        elif torch.is_grad_enabled() and getattr(given, "requires_grad", False):
            raise InvalidArgument(f"inputs_embeds requires grad, but {_NO_GRADIENTS}. Call it under torch.no_grad().")
        else:
            rows = self._decoder.read(given, attention_mask, inputs_embeds is None)
            logits = self._decoder.logits(rows, given.shape[1])
        logits = logits.to(given.device)
        return (logits,) if return_dict is False else CausalLMOutput(logits=logits)

    def get_input_embeddings(self) -> torch.nn.Module:
        return self._embedding

    def train(self, mode: bool = True) -> Self:
        if mode:
            raise InvalidArgument(f"{_NO_GRADIENTS}, so it cannot be trained. Use sw.load with a mesh.")
        super().train(False)
        return self

    def save_pretrained(self, save_directory: Any, **unsupported: Any) -> None:  # type: ignore[override]
        _refuse(unsupported)
        self._engine.save(save_directory)

    @classmethod
    def can_generate(cls) -> bool:
        return True

    @classmethod
    def _supports_default_dynamic_cache(cls) -> bool:
        return False  # or generate would make a cache, and return it empty


def transformers_model(engine: LLMEngine) -> PreTrainedModel:
    config, generation = copy.deepcopy(engine.files.config), engine.files.generation
    config._attn_implementation = config._experts_implementation = "eager"  # never run, but always available
    # Pipelines know the models that they support by the names of their classes.
    name = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(config.model_type) or (config.architectures or ["Model"])[0]
    model: PreTrainedModel = type(name, (_Model,), {})(config, engine)
    known = vars(GenerationConfig()).keys() - {"cache_implementation", "_from_model_config"}
    # generate fails on an empty list of end-of-sequence ids, which a GGUF file may give.
    stated = {name: value for name, value in generation.items() if name in known and value != []}
    model.generation_config = GenerationConfig(**copy.deepcopy(stated))
    return model
