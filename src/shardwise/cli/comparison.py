"""Comparing hidden states and logits with those of transformers."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import transformers

from shardwise import debug
from shardwise.autoshard.api import load
from shardwise.autoshard.handle.handle import client_of
from shardwise.autoshard.modules.capture import capturing
from shardwise.autoshard.modules.outputs import CACHE_FIELDS, tensors_in
from shardwise.autoshard.modules.quiet import quiet_transformers
from shardwise.autoshard.probe.calls import Call
from shardwise.autoshard.probe.subject import Subject
from shardwise.checkpoint.wrapped import wrapped_name
from shardwise.cli.flags import Keywords
from shardwise.errors import InvalidArgument, explained
from shardwise.frontend.llm import LLM, engine_of
from shardwise.planning.model_config import ModelConfig
from shardwise.tensors.dtypes import dtype_name
from shardwise.tensors.module_tree import repeated_layers

_TOLERANCE = 1e-4
_TOKENS = 48
_TEXT = (
    "Lighthouses were once lit by open fires, and later by oil lamps set behind rings of glass. A keeper trimmed "
    "the wick, wound the clockwork that turned the beam, and wrote down the weather every four hours."
)
States = dict[str, torch.Tensor]


@dataclass(frozen=True)
class Comparison:
    """Differences are the largest for any token, as a share of that token's largest value (or of 1)."""

    name: str
    difference: float
    allowed: float

    @property
    def agrees(self) -> bool:
        return self.difference <= self.allowed


def of_decoder(model_config: ModelConfig, options: Keywords, prompt: str | None) -> tuple[str, list[Comparison]]:
    with LLM(model_config.name, **{**options, "task": "generate"}) as llm:
        info = engine_of(llm).info
        if prompt is not None:
            ids = engine_of(llm).prompts.read(prompt, "The prompt", new_tokens=0)
        elif llm.tokenizer:
            ids = llm.tokenizer.encode(_TEXT)[: llm.max_context]
        else:
            ids = [(7 + 37 * index) % info.vocabulary for index in range(min(_TOKENS, llm.max_context))]
        ours = debug.capture(llm, ids)
    config, model_class = model_config.config, getattr(transformers, model_config.language_model_class)
    names = {wrapped_name(config, name) if model_config.has_tower else name: name for name in info.states[1:]}
    layers = list(names)

    def run(dtype: str) -> States:
        # The default attention of transformers 5.17 drops Gemma 2's soft cap.
        model = _from_pretrained(model_config, model_class, dtype, attn_implementation="eager")
        states: States = {}
        model.get_submodule(layers[0]).register_forward_pre_hook(
            lambda _, args, kwargs: states.update(embeddings=next(tensors_in([args, kwargs]))), with_kwargs=True
        )
        with capturing(model, layers) as captured:
            states["logits"] = model(torch.tensor([ids]), use_cache=False).logits
        return states | {names[name]: each for name, each in captured.items()}

    return info.dtype, _compare(model_config, info.dtype, ours, run)


def of_module(
    model_config: ModelConfig, options: Keywords, prompt: str | None, model_class: str | None
) -> tuple[str, list[Comparison]]:
    with load(model_config.name, model_class=model_class, **options) as handle:
        skeleton, dtype = client_of(handle).skeleton, dtype_name(handle.dtype)
        with quiet_transformers():
            calls = [call for call in Subject(skeleton, None).calls_to_trace if not call.module]
        if prompt is not None:
            calls[0] = _with_prompt(model_config, calls[0], prompt)
        layers = list(repeated_layers(skeleton))
        ours: States = {}
        for call in calls:
            torch.manual_seed(0)
            ours |= client_of(handle).call("", call.method, (), _cast(call.kwargs, dtype), layers)
            torch.manual_seed(0)
            ours |= _outputs(call, getattr(handle, call.method)(**_cast(call.kwargs, dtype)))

    def run(dtype: str) -> States:
        model = _from_pretrained(model_config, type(skeleton), dtype)
        states: States = {}
        for call in calls:
            torch.manual_seed(0)
            with capturing(model, layers) as captured:
                output = getattr(model, call.method)(**_cast(call.kwargs, dtype))
            states |= captured | _outputs(call, output)
        return states

    return dtype, _compare(model_config, dtype, ours, run)


def _with_prompt(model_config: ModelConfig, call: Call, prompt: str) -> Call:
    tokenizer = model_config.source.read_tokenizer(model_config.config)
    if tokenizer is None or "input_ids" not in call.kwargs:
        raise InvalidArgument("--prompt needs a model that takes text and has a tokenizer.")
    ids = torch.tensor([tokenizer.encode(prompt)] * len(call.kwargs["input_ids"]))
    return Call({name: each for name, each in call.kwargs.items() if name != "attention_mask"} | {"input_ids": ids})


def _cast(inputs: Keywords, dtype: str) -> Keywords:
    floats = (name for name, each in inputs.items() if torch.is_tensor(each) and each.is_floating_point())
    return inputs | {name: inputs[name].to(getattr(torch, dtype)) for name in floats}


def _outputs(call: Call, output: Any) -> States:
    prefix = "" if call.method == "__call__" else f"{call.method}: "
    fields = output if isinstance(output, Mapping) else {"output": output}
    firsts = {prefix + name: next(tensors_in(each), None) for name, each in fields.items()}
    return {name: each for name, each in firsts.items() if each is not None and name not in CACHE_FIELDS}


def _compare(model_config: ModelConfig, dtype: str, ours: States, run: Callable[[str], States]) -> list[Comparison]:
    def theirs_in(dtype: str) -> States:
        with explained(f"transformers cannot run {model_config.source.name} in {dtype}"), torch.no_grad():
            return run(dtype)

    theirs = theirs_in(dtype)
    comparisons = [Comparison(name, _difference(ours[name], theirs[name]), _TOLERANCE) for name in ours]
    if all(each.agrees for each in comparisons):
        return comparisons
    # Rounding alone can cause more than that. Then we may be three times as far from a more exact run as they are.
    exact = theirs_in("float64" if dtype == "float32" else "float32")
    allowed = {name: max(_TOLERANCE, 3 * _difference(theirs[name], exact[name])) for name in ours}
    return [Comparison(name, _difference(ours[name], exact[name]), allowed[name]) for name in ours]


def _difference(values: torch.Tensor, truth: torch.Tensor) -> float:
    truth = torch.atleast_1d(truth.double())
    values = values.double().reshape(truth.shape)
    apart = torch.where(values == truth, 0, values - truth)  # masked logits are infinite
    return float((apart.abs().amax(-1) / truth.nan_to_num(0, 0, 0).abs().amax(-1).clamp(min=1)).max())


def _from_pretrained(model_config: ModelConfig, model_class: Any, dtype: str, **options: str) -> Any:
    # Unless there are overrides, transformers reads the config itself, so that our reading is checked too.
    config = model_config.config if model_config.options.config_overrides else None
    options |= {"experts_implementation": "eager"}
    return model_config.source.from_pretrained(model_class, config=config, dtype=getattr(torch, dtype), **options)
