"""An adapter on the decoder."""

from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from typing import Any, cast

from shardwise.checkpoint.adapters.base_model import Adaptable, Kind
from shardwise.checkpoint.adapters.files import Adapter
from shardwise.checkpoint.adapters.merged import Zeros
from shardwise.checkpoint.adapters.overlay import changed_tensors
from shardwise.checkpoint.latent_halves import halved, listed_whole
from shardwise.checkpoint.names import some_of
from shardwise.checkpoint.wrapped import is_of_tower
from shardwise.errors import ShardwiseError
from shardwise.models.shard_plan import plan_decoder
from shardwise.models.spec import LayerSpec, ModelSpec
from shardwise.models.weight_map import our_name
from shardwise.models.weight_specs import with_biases
from shardwise.quantization.tensors import QuantizedTensor
from shardwise.tensors.sources import ListedTensor
from shardwise.tensors.views import ListedView, Transposed


def adaptable(
    spec: ModelSpec,
    tensors: dict[str, ListedTensor],
    dtype: str,
    build_module: Callable[[], Any],
    wrapped_name: Callable[[str], str] | None = None,
) -> Adaptable:
    """With `wrapped_name`, the model is the text half of the one that the adapter is for."""
    embedding, head = spec.embedding, spec.head.weight
    tensors = listed_whole(tensors) | {head: tensors[spec.head_weight]}
    kinds: dict[str, Kind] = {name: "linear" for name, each in tensors.items() if len(each.shape) == 2}
    kinds |= dict.fromkeys(spec.transposed_weights, "transposed")
    kinds |= {name: "table" for name in (*spec.token_tables, spec.position_table) if name}
    ties = [(embedding, head)] if spec.tied else []
    by_token = list(filter(None, (*spec.token_tables, head, spec.head.bias)))
    names = partial(our_name, spec)
    stacks = {
        name: list(stack.parts(sum(tensors[each].shape[0] for each in stack.names[0]), stack.layout.transposed))
        for name, stack in spec.stacks.items()
    }
    model = Adaptable(tensors, kinds, ties, names, by_token, build_module, dtype, stacks)
    return replace(model, their_name=wrapped_name, is_elsewhere=is_of_tower) if wrapped_name else model


def as_stored(model: Adaptable) -> Adaptable:
    """A quantized matrix is always [outputs, inputs], even where an adapter expects the reverse."""
    reversed_ones = {
        name: Transposed(each, 0, 1)
        for name, each in model.tensors.items()
        if model.kinds.get(name) == "transposed" and isinstance(each, QuantizedTensor)
    }
    return replace(model, tensors={**model.tensors, **reversed_ones})


def adapted(
    spec: ModelSpec,
    tensors: dict[str, ListedTensor],
    adapter: Adapter,
    dtype: str,
    build_module: Callable[[], Any],
    wrapped_name: Callable[[str], str] | None = None,
) -> tuple[ModelSpec, dict[str, ListedTensor]]:
    """An adapter may add tokens and biases. If it changes a tied table in only one of its uses, it unties it."""
    embedding, head = spec.embedding, spec.head.weight
    model = adaptable(spec, tensors, dtype, build_module, wrapped_name)
    tensors = cast(dict[str, ListedTensor], model.tensors)
    changed = changed_tensors(adapter, as_stored(model))
    biases, tensors = changed.keys() - tensors.keys(), tensors | changed
    is_tied = spec.tied and tensors[head] is tensors[embedding] and spec.head.bias_name not in biases
    spec = replace(
        spec,
        vocabulary=tensors[embedding].shape[0],
        tied=is_tied,
        head=with_biases(biases, spec.head)[0],
        layers=tuple(_layer_with_biases(layer, biases) for layer in spec.layers),
    )
    planned = plan_decoder(spec, [1]).tensors
    if lost := sorted(biases - planned.keys()):
        raise ShardwiseError(f"The adapter {adapter.name} adds {some_of(lost)} by lora_bias, which has no place.")
    tensors = halved(tensors, planned)
    zeros = {name: ListedView(Zeros(planned[name].shape), adapter.path, dtype) for name in planned.keys() - tensors}
    return spec, {name: tensors.get(name) or zeros[name] for name in planned}


def _layer_with_biases(layer: LayerSpec, biases: Collection[str]) -> LayerSpec:
    return replace(
        layer,
        mixer=layer.mixer and layer.mixer.with_biases(biases),
        feed_forward=layer.feed_forward and layer.feed_forward.with_biases(biases),
    )
