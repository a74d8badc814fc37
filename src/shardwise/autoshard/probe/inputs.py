"""Inputs to probe with: the user's, or made up from a transformers config."""

import inspect
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.autoshard.modules.outputs import CACHE_FIELDS, tensors_in
from shardwise.autoshard.probe.calls import Call
from shardwise.autoshard.probe.stand_in import noise
from shardwise.errors import InvalidArgument, explained
from shardwise.sharding.regions import join
from shardwise.tensors.module_tree import is_transformers

_BATCH, _TOKENS, _TARGET_TOKENS = 2, 7, 5
_LONG_TOKENS, _LONG_ITEMS, _LONG_INPUT_ITEMS = 128, 1 << 25, 1 << 21
Inputs = dict[str, Any]


class _Recorder:
    """Stands for the model, or a part of it, in a function among example_inputs."""

    def __init__(self, module: nn.Module, path: str = "") -> None:
        self._module, self._path = module, path

    def __call__(self, *args: Any, **kwargs: Any) -> Call:
        return Call(_without_cache(self._module) | kwargs, args, module=self._path)

    def __getattr__(self, name: str) -> Any:
        if isinstance(part := getattr(self._module, name), nn.Module):
            return _Recorder(part, join(self._path, name))
        return lambda *args, **kwargs: Call(kwargs, args, name, self._path)


def given_calls(model: nn.Module, example_inputs: Any) -> list[Call]:
    def on_cpu(tensor: Tensor) -> Tensor:
        return tensor.detach().to("cpu", torch.float32 if tensor.is_floating_point() else tensor.dtype)

    def call(example: Any) -> Call:
        if callable(example):
            with explained("A function among example_inputs must return one call of the model", InvalidArgument):
                example = Call(**vars(example(_Recorder(model))))
        if isinstance(example, Call):
            return example
        if isinstance(example, Mapping):
            return Call(_without_cache(model) | dict(example))
        if not isinstance(example, tuple | Tensor):
            raise InvalidArgument(
                "example_inputs must be a dict of keywords, a tuple of arguments, a tensor, a function that calls "
                f"the model, or a list of these for several calls, not {type(example_inputs).__name__}."
            )
        return Call(_without_cache(model), example if isinstance(example, tuple) else (example,))

    several = isinstance(example_inputs, list) and example_inputs and not isinstance(example_inputs[0], Tensor)
    return [call(each).with_tensors(on_cpu) for each in (example_inputs if several else [example_inputs])]


def made_up_calls(model: Any) -> list[list[Call]]:
    """Groups of guesses, of which the first that runs will do."""
    if not is_transformers(model):
        return [list(_guesses_from_first_layer(model))]
    text = _text(model.config, _parameters(model.forward))
    media = list(_media(model.config, _parameters(model.forward)))
    groups = []
    if text and model.can_generate() and not model.config.is_encoder_decoder:
        # An image needs placeholder tokens that only the processor can count. So its tower is called apart.
        guesses = [text, *(text | each for each in media)]
        for method in ("get_image_features", "get_audio_features"):
            if hasattr(model, method):
                groups.append(
                    [Call(each, method=method) for each in _media(model.config, _parameters(getattr(model, method)))]
                )
    else:
        targets = {name: value for name, value in text.items() if name.startswith("decoder_")}
        guesses = [each | extra for each in media for extra in (text, targets)] + [text]
        guesses.append({name: each[:1] for name, each in text.items()})  # a classifier with no pad token takes one row
    return [[Call(_without_cache(model) | each) for each in guesses if each], *groups]


def with_encoder_states(model: Any, call: Call) -> Call | None:
    """For a decoder that was taken out of an encoder-decoder, and still has its cross-attention."""
    if not is_transformers(model) or model.config.is_encoder_decoder:
        return None
    width = _setting(model.config, "cross_attention_hidden_size", "hidden_size", default=1)
    states = noise((_BATCH, _TARGET_TOKENS, width), "encoder")
    for name, value in {"encoder_hidden_states": states, "encoder_outputs": (states,)}.items():
        if name in _parameters(model.forward):
            return replace(call, kwargs=call.kwargs | {name: value})
    return None


def variations(model: Any, call: Call) -> Iterator[Call]:
    """Other shapes, and a cached step. The model may refuse any of them."""
    shapes = [tensor.shape for tensor in tensors_in([call.args, call.kwargs]) if tensor.ndim]
    if not shapes:
        return
    batch, length = shapes[0][0], shapes[0][1:2]

    def other_batch(tensor: Tensor) -> Tensor:
        if tensor.shape[:1] != (batch,):
            return tensor
        return tensor[:1] if batch > 1 else torch.cat([tensor, tensor])

    def shorter(tensor: Tensor) -> Tensor:
        return tensor[:, 1:] if tensor.shape[1:2] == length and tensor.shape[1] > 3 else tensor

    def longer(tensor: Tensor) -> Tensor:
        return tensor[:, torch.arange(long) % length[0]] if tensor.shape[1:2] == length != (0,) else tensor

    other = call.with_tensors(other_batch)
    if not is_transformers(model):
        yield other
    yield other.with_tensors(shorter) if length else other
    if length and (long := _long_length(model)) > 2 * length[0]:
        # The second axis may count images or frames, each of which is a long sequence by itself.
        tensors = (each for each in tensors_in([other.args, other.kwargs]) if each.shape[1:2] == length)
        items = sum(each[:, :1].numel() for each in tensors)
        long = min(long, max(2 * length[0] + 1, _LONG_INPUT_ITEMS // max(1, items)))
        yield other.with_tensors(longer)
    if is_transformers(model) and model.can_generate() and call.method == "__call__":
        prompt = {name: value for name, value in call.kwargs.items() if name not in ("labels", "use_cache")}
        steps = {"max_new_tokens": 2, "min_new_tokens": 2, "do_sample": False, "num_beams": 1}
        yield Call(prompt | steps, call.args, "generate")


def token_ids(config: Any, length: int) -> Tensor:
    """From all over the vocabulary, but none that has a special meaning."""
    configs = [config, *_sub_configs(config)]
    sizes = [each.vocab_size for each in configs if isinstance(getattr(each, "vocab_size", None), int)]
    special = {
        value for each in configs for name, value in vars(each).items() if "token_i" in name and type(value) is int
    }
    size = min((each for each in sizes if each > 1), default=100)
    spread = (size * (index * 37 % 101) // 101 for index in range(1, 102))
    ordinary = [token for token in spread if token not in special] or [0]
    return torch.tensor([ordinary[index % len(ordinary)] for index in range(_BATCH * length)]).view(_BATCH, length)


def _long_length(model: Any) -> int:
    """Windows and chunks may treat heads unequally, which a short input hides. Large models afford fewer tokens."""
    items_per_token = sum(max(each.shape) for each in model.parameters() if each.ndim > 1)
    positions = _setting(model.config, "max_position_embeddings", default=0) if is_transformers(model) else 0
    most = min(_LONG_ITEMS // max(1, items_per_token), positions - 2 if positions > 2 else _LONG_TOKENS, _LONG_TOKENS)
    return 1 << most.bit_length() >> 1


def _parameters(function: Any) -> set[str]:
    return set(inspect.signature(function).parameters)


def _without_cache(model: Any) -> Inputs:
    """The trace must see only what the user gets. A cache stays on the ranks."""
    if not is_transformers(model):
        return {}
    accepted = _parameters(model.forward)
    has_cache = "use_cache" in accepted or ("kwargs" in accepted and not accepted.isdisjoint(CACHE_FIELDS))
    return {"use_cache": False} if has_cache else {}


def _sub_configs(config: Any) -> list[Any]:
    direct = [each for name in getattr(config, "sub_configs", {}) if (each := getattr(config, name, None)) is not None]
    return direct + [deeper for each in direct for deeper in _sub_configs(each)]


def _setting(config: Any, *names: str, default: Any = None) -> Any:
    """From the config, or else a tower's."""
    found = (getattr(each, name, None) for each in [*_sub_configs(config), config] for name in names)
    return next((value for value in found if value is not None), default)


def _text(config: Any, accepted: set[str]) -> Inputs:
    inputs: Inputs = {}
    if "input_ids" in accepted:
        inputs["input_ids"] = token_ids(config, _TOKENS)
        if "attention_mask" in accepted:
            inputs["attention_mask"] = torch.ones(_BATCH, _TOKENS, dtype=torch.long)
            inputs["attention_mask"][1, :2] = 0
    if "decoder_input_ids" in accepted:
        inputs["decoder_input_ids"] = token_ids(config, _TARGET_TOKENS)
    return inputs


def _media(config: Any, accepted: set[str]) -> Iterator[Inputs]:
    for name in sorted(accepted & {"pixel_values", "pixel_values_videos"})[:1]:
        yield from _images(config, accepted, name)
    if "input_values" in accepted:
        if bins := _setting(config, "num_mel_bins"):
            yield {"input_values": noise((_BATCH, _setting(config, "max_length", default=100), bins), "sound")}
        yield {"input_values": noise((_BATCH, 4000), "sound")}
    if "input_features" in accepted:
        bins = _setting(config, "num_mel_bins", "input_feat_per_channel", "feature_projection_input_dim", default=80)
        frames = 2 * _setting(config, "max_source_positions", default=32)
        for shape in [(bins, frames), (64, bins)]:
            yield {"input_features": noise((_BATCH, *shape), "sound")}


def _images(config: Any, accepted: set[str], name: str) -> Iterator[Inputs]:
    channels = _setting(config, "num_channels", "in_channels", default=3)
    size = _setting(config, "image_size", default=224)
    height, width = (size, size) if isinstance(size, int) else size[-2:]
    if grid := next(iter(accepted & {"image_grid_thw", "grid_thw"}), None):  # patches come flattened
        side = 2 * _setting(config, "spatial_merge_size", default=2)
        items = channels * _setting(config, "temporal_patch_size", default=1) * _setting(config, "patch_size") ** 2
        yield {name: noise((side * side, items), "image"), grid: torch.tensor([[1, side, side]])}
    sizes = {"image_sizes": torch.tensor([[height, width]] * _BATCH)}
    for frames in [(), (_setting(config, "num_frames", "frames_per_clip", default=1),)]:
        images = {name: noise((_BATCH, *frames, channels, height, width), "image")}
        yield images
        if "image_sizes" in accepted:
            yield images | sizes


def _guesses_from_first_layer(model: nn.Module) -> Iterator[Call]:
    first = next((each for each in model.modules() if any(True for _ in each.parameters(recurse=False))), None)
    if isinstance(first, nn.Embedding):
        yield Call(args=(torch.arange(_BATCH * _TOKENS).view(_BATCH, -1) * 37 % first.num_embeddings,))
    elif isinstance(first, nn.Linear | nn.MultiheadAttention | nn.LayerNorm | nn.RMSNorm):
        width = next(first.parameters()).shape[-1]
        for shape in [(_BATCH, _TOKENS, width), (_TOKENS, width)]:
            yield Call(args=(noise(shape, "input"),))
