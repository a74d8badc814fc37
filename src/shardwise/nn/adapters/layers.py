"""Sharding one of PEFT's LoRA layers like the weight that it adapts.

A column-parallel layer shards B, and a row-parallel one A. The update joins the layer's own result before the ranks add
up or gather that, so it needs no collective of its own. The other matrix is whole on every rank.
"""

import contextlib
import functools
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from peft.tuners.lora import layer as lora
from peft.utils.other import transpose
from torch import Tensor, nn

from shardwise.global_tensor import as_local
from shardwise.global_tensor.scope import scope
from shardwise.global_tensor.slicing import take
from shardwise.nn.adapters.settings import refusal
from shardwise.nn.mesh_hooks import as_entry
from shardwise.nn.mesh_state import MeshState
from shardwise.nn.sharded import full_tensors
from shardwise.nn.watch import origin_of
from shardwise.sharding.regions import Split, join

_HOOKS = [name for name in vars(nn.Module()) if name.startswith(("_forward_hooks", "_forward_pre_hooks"))]
_PARTS = ("lora_A", "lora_B", "lora_embedding_A", "lora_embedding_B", "lora_magnitude_vector")


class AdaptedLayer:
    """One of PEFT's layers, with what the mesh knows of the weight under it."""

    def __init__(self, layer: Any, path: str, weight_name: str, state: MeshState) -> None:
        self._layer, self._path, self._state, self._name = layer, path, state, weight_name
        self._base, self._split = layer.get_base_layer(), state.splits.get(weight_name)
        self._is_sharded = bool(self._split) or weight_name in state.blocks
        self._is_held = state.mesh.pp_rank in state.stages_of(weight_name)

    def check(self, adapter: str) -> None:
        """Alike on every stage."""
        layer, plan, planned = self._layer, self._state.plan, self._state.planned(self._name)
        split = plan.splits.get(self._state.planned_name(self._name)) if plan else None
        what = None
        if isinstance(layer, lora.ParamWrapper):
            if planned and planned.quantization:
                what = "which is quantized"
            elif split and split.axis < layer._param_ndim - 2:
                what = "whose experts are on different ranks"
        elif type(layer) in (lora.Conv1d, lora.Conv2d, lora.Conv3d):
            if split and (layer.use_dora[adapter] or self._base.groups > 1 or split.axis > 1):
                what = "a sharded convolution with groups or DoRA"
        elif type(layer) not in (lora.Linear, lora.Embedding):
            what = f"a {type(self._base).__name__}"
        elif split and planned and sorted(planned.shape) != sorted([layer.in_features, layer.out_features]):
            what = "which has a rank's own sizes"
        if what:
            raise refusal(f"LoRA on {self._path}, {what}", "Leave it out of the targets.")

    def wire(self) -> None:
        """Once, whatever adapters the layer gets."""
        layer, base = self._layer, self._base
        if isinstance(layer, lora.ParamWrapper):  # its base layer adds the update itself
            vars(layer)["_activate_lora"] = functools.partial(_with_update, layer)
        elif self._is_sharded:
            for name in _HOOKS:
                vars(layer)[name], vars(base)[name] = vars(base)[name], OrderedDict()
            for name in ("_forward_hooks", "_forward_pre_hooks"):
                ours = ((key, hook) for key, hook in vars(layer)[name].items() if _is_ours(hook))
                vars(base)[name].update((key, functools.partial(_if_called_alone, hook)) for key, hook in ours)
        if self._is_sharded:
            layer.forward = as_entry(base, layer.forward, self._state)

    def unwire(self) -> None:
        if self._is_sharded and not isinstance(self._layer, lora.ParamWrapper):
            vars(self._base).update({name: vars(self._layer)[name] for name in _HOOKS})

    def shard(self, adapter: str) -> list[str]:
        """Cuts the whole matrices that PEFT has made. Returns the names of those that this stage holds."""
        layer, state, names = self._layer, self._state, []
        for name, parameter in list(layer.named_parameters()):
            part, _, rest = name.partition(".")
            if part not in _PARTS or rest.partition(".")[0] != adapter:
                continue
            state.holders[join(self._path, name)] = tuple(state.stages_of(self._name))
            if self._is_held and (split := self._split_of(part, name.endswith(".bias"))):
                state.splits[join(self._path, name)] = split
                parameter.data = _own_part(parameter.data, split, state.mesh.head_group.index)
            names.append(join(self._path, name))
        if not self._is_held:
            self.remove(adapter)
            return []
        if isinstance(dropout := layer.lora_dropout[adapter], nn.Dropout):
            vars(dropout)["forward"] = self._drawing(dropout.forward)
        if layer.use_dora.get(adapter):
            self._start_dora(adapter)
        return names

    def remove(self, adapter: str) -> None:
        for part in _PARTS:
            if adapter in getattr(self._layer, part):
                del getattr(self._layer, part)[adapter]

    @property
    def _splits_inputs(self) -> bool:
        layer = self._layer
        if isinstance(layer, lora.ParamWrapper) and layer._param_ndim == 3:
            axis = 2 if layer._did_swap_in_out_features else 1
        else:
            axis = 0 if isinstance(layer, lora.Embedding) or getattr(layer, "is_target_conv_1d_layer", False) else 1
        return self._split is not None and self._split.axis == axis

    def _split_of(self, part: str, is_bias: bool) -> Split | None:
        if self._split is None:
            return None
        if not self._splits_inputs:
            return None if part.endswith("A") else Split("sliced", 0, self._split.ranges)
        # An embedding's matrices stay whole, since its look-up has added up already.
        return Split("sliced", 1, self._split.ranges) if part == "lora_A" else Split("once") if is_bias else None

    def _drawing(self, dropout: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
        is_split = self._splits_inputs

        def run(x: Tensor) -> Tensor:
            with self._state.rng.drawing(is_split):
                return dropout(x)

        return run

    def _start_dora(self, adapter: str) -> None:
        """PEFT has measured a stand-in."""
        layer, dora = self._layer, self._layer.lora_magnitude_vector[adapter]
        if self._split and self._splits_inputs:
            dora.get_weight_norm = functools.partial(self._norm_over_ranks, dora, self._split)
        if isinstance(layer, lora.Embedding):
            a, b = layer.lora_embedding_A[adapter], layer.lora_embedding_B[adapter]
        else:
            a, b = layer.lora_A[adapter].weight, layer.lora_B[adapter].weight
        magnitude = dora.weight
        with torch.no_grad(), self._state.entered(False, {}), scope.inside(self._base):
            weight = full_tensors(self._base.weight.detach())
            update = (b.flatten(1) @ a.flatten(1)).view(len(b), *a.shape[1:])
            magnitude.data = dora.get_weight_norm(weight=weight, lora_weight=update, scaling=layer.scaling[adapter])

    def _norm_over_ranks(
        self, dora: Any, split: Split, weight: Tensor, lora_weight: Tensor, scaling: float, **others: Any
    ) -> Any:
        """Each output's norm runs over the inputs, of which a rank has only some."""
        if not scope.running:  # a merge sees whole tensors
            return type(dora).get_weight_norm(dora, weight, lora_weight, scaling, **others)
        heads = self._state.mesh.head_group
        own = split.ranges[heads.index]
        with torch.no_grad():
            weight = transpose(full_tensors(weight), dora.fan_in_fan_out)
            update = take(lora_weight, 1, own) if isinstance(self._layer, lora.Embedding) else lora_weight
            adapted = weight + scaling * update
            squares = adapted.to(torch.promote_types(adapted.dtype, torch.float32)).square().sum(1)
            with as_local():
                total = heads.all_reduce(squares * 0 if own in split.ranges[: heads.index] else squares)
            return total.sqrt().to(adapted.dtype)


def _own_part(whole: Tensor, split: Split, rank: int) -> Tensor:
    if split.style == "once":
        return torch.zeros_like(whole) if rank else whole
    return take(whole, split.axis, split.ranges[rank]).clone(memory_format=torch.contiguous_format)


def _is_ours(hook: Any) -> bool:
    function = hook.func if isinstance(hook, functools.partial) else hook
    return origin_of(getattr(function, "__module__", None) or "") == "shardwise"


def _if_called_alone(hook: Callable[..., Any], base: nn.Module, *args: Any) -> Any:
    """Otherwise the hook runs on PEFT's layer, with the update."""
    return None if scope.running[-1:] == [base] else hook(base, *args)


@contextlib.contextmanager
def _with_update(layer: Any, adapters: list[str]) -> Iterator[None]:
    """PEFT would register a parametrization, which moves the parameter from where FSDP and grids look for it."""
    base, name = layer.get_base_layer(), layer.parameter_name
    weight = getattr(base, name)
    for adapter in (each for each in adapters if each in layer.lora_A):
        if layer.num_experts == 1:
            weight = weight + layer.get_delta_weight(adapter)
            continue
        left, right, scale = layer.get_delta_factors(adapter)
        with torch.autocast(weight.device.type, enabled=False):
            weight = torch.baddbmm(full_tensors(weight), left, right, alpha=scale)
    vars(base)[name] = weight
    try:
        yield
    finally:
        del vars(base)[name]
