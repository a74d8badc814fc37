"""An adapter on the fast decoder."""

from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from typing import Any

from shardwise.checkpoint.adapters.base_model import Adaptable, ExpertPart, Kind
from shardwise.checkpoint.adapters.files import Adapter
from shardwise.checkpoint.adapters.merged import Zeros
from shardwise.checkpoint.adapters.overlay import changed_tensors
from shardwise.checkpoint.names import some_of
from shardwise.errors import ShardwiseError
from shardwise.models.shard_plan import plan_decoder
from shardwise.models.spec import LayerSpec, LinearSpec, MlpSpec, ModelSpec
from shardwise.models.weight_map import expert_parts, our_name
from shardwise.tensors.sources import ListedTensor
from shardwise.tensors.views import ListedView


def adapted(
    description: ModelSpec,
    tensors: dict[str, ListedTensor],
    adapter: Adapter,
    dtype: str,
    build_module: Callable[[], Any],
) -> tuple[ModelSpec, dict[str, ListedTensor]]:
    """An adapter may add tokens and biases. If it changes a tied table in only one of its uses, it unties it."""
    embedding, head = description.embedding, description.head.weight
    tensors = tensors | {head: tensors[description.head_weight]}
    kinds: dict[str, Kind] = {name: "linear" for name, each in tensors.items() if len(each.shape) == 2}
    kinds |= dict.fromkeys(description.transposed_weights, "transposed")
    kinds |= {name: "table" for name in (embedding, description.position_table) if name}
    ties = [(embedding, head)] if description.tied else []
    by_token = list(filter(None, (embedding, head, description.head.bias)))
    names, stacks = partial(our_name, description), _stacks(description)
    changed = changed_tensors(adapter, Adaptable(tensors, kinds, ties, names, by_token, build_module, dtype, stacks))
    biases, tensors = changed.keys() - tensors.keys(), tensors | changed
    is_tied = description.tied and tensors[head] is tensors[embedding] and _bias_of(description.head) not in biases
    description = replace(
        description,
        vocabulary=tensors[embedding].shape[0],
        tied=is_tied,
        head=_with_biases([description.head], biases)[0],
        layers=tuple(_layer_with_biases(layer, biases) for layer in description.layers),
    )
    planned = plan_decoder(description, [1]).tensors
    if lost := sorted(biases - planned.keys()):
        raise ShardwiseError(f"The adapter {adapter.name} adds {some_of(lost)} by lora_bias, which has no place.")
    zeros = {name: ListedView(Zeros(planned[name].shape), adapter.path, dtype) for name in planned.keys() - tensors}
    return description, {name: tensors.get(name) or zeros[name] for name in planned}


def _stacks(description: ModelSpec) -> dict[str, list[ExpertPart]]:
    stacks = {}
    for layer in (each for each in description.layers if each.router):
        experts = layer.mlps[0].down.weight.rsplit(".", 3)[0]
        for kind, rows in [("gate_up_proj", 2 * (layer.inner or description.inner)), ("down_proj", description.hidden)]:
            stacks[f"{experts}.{kind}"] = list(expert_parts(description, f"{experts}.{kind}", len(layer.mlps), rows))
    return stacks


def _layer_with_biases(layer: LayerSpec, biases: Collection[str]) -> LayerSpec:
    def with_biases(mlp: MlpSpec) -> MlpSpec:
        up, *gate = _with_biases(list(filter(None, (mlp.up, mlp.gate))), biases)
        return MlpSpec(up, _with_biases([mlp.down], biases)[0], *gate)

    qkv, [output] = _with_biases(layer.attention.qkv, biases), _with_biases([layer.attention.output], biases)
    mlps = layer.mlps if layer.router else tuple(map(with_biases, layer.mlps))
    return replace(layer, attention=replace(layer.attention, qkv=qkv, output=output), mlps=mlps)


def _with_biases(linears: Collection[LinearSpec], biases: Collection[str]) -> tuple[LinearSpec, ...]:
    """Linears that run as one all get a bias if any does."""
    gains = any(_bias_of(each) in biases for each in linears)
    return tuple(replace(each, bias=_bias_of(each)) if gains else each for each in linears)


def _bias_of(linear: LinearSpec) -> str:
    return linear.weight.removesuffix("weight") + "bias"
