"""Our paged attention, plugged into a model through transformers' attention interface."""

import contextlib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from shardwise.autoshard.runner.route import AttentionLayer
from shardwise.backends.cache_spec import CacheGroups
from shardwise.backends.interface import Attention, Backend, Rotary
from shardwise.backends.tensor_kernels import StepOperations
from shardwise.errors import ShardwiseError
from shardwise.nn.watch import as_part_of
from shardwise.nn.wiring import unviewed

_NAME = "shardwise_paged"  # transformers knows no mask for it, and so makes none
_ACTIVE: ContextVar["PagedAttention | None"] = ContextVar("paged_attention", default=None)


@contextlib.contextmanager
def implementation(configs: Iterable[Any], name: str) -> Iterator[None]:
    """Unlike the config's setter, it leaves those of the other parts alone, such as a vision tower's."""
    former = [(vars(each), each._attn_implementation) for each in configs]
    for fields, _ in former:
        fields["_attn_implementation_internal"] = name
    try:
        yield
    finally:
        for fields, value in former:
            fields["_attn_implementation_internal"] = value


def text_configs(model: Any) -> list[Any]:
    """A wrapper may give its text model a copy."""
    text = model.config.get_text_config()
    configs = (unviewed(vars(each).get("config")) for each in model.modules())
    return list({id(each): each for each in configs if type(each) is type(text)}.values())


class PagedAttention:
    """A first forward shows how many heads this rank has in each layer. `allocate` then makes their caches."""

    def __init__(self, model: nn.Module, layers: Mapping[int, AttentionLayer]) -> None:
        self._configs, self._layers = text_configs(model), layers
        self._numbers: dict[nn.Module, list[int]] = {}
        for number, layer in layers.items():
            self._numbers.setdefault(model.get_submodule(layer.module), []).append(number)
        self._attentions: dict[int, Attention] = {}
        self._visits = Counter[nn.Module]()
        self._ops: StepOperations | None = None
        self._has_caches = False

    @property
    def layers(self) -> list[Attention]:
        return list(self._attentions.values())

    def allocate(self, backend: Backend, groups: CacheGroups, dtype: str) -> list[tuple[int, int]]:
        """Returns each buffer's KV heads and their width."""
        shapes = []
        for numbers in groups.buffers(sorted(self._attentions)):
            sharing = [self._attentions[number] for number in numbers]
            shapes.append((max(each.new_kv_heads for each in sharing), sharing[0].head_dim))
            cache = backend.cache(*shapes[-1], dtype)
            for number, each in zip(numbers, sharing, strict=True):
                self._attentions[number] = replace(each, cache=cache, table=groups.group_of(number))
        self._has_caches = True
        return shapes

    @contextlib.contextmanager
    def on(self, ops: StepOperations) -> Iterator[None]:
        self._ops, self._visits, token = ops, Counter(), _ACTIVE.set(self)
        try:
            with implementation(self._configs, _NAME):
                yield
        finally:
            _ACTIVE.reset(token)

    def attend(
        self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: Mapping[str, Any]
    ) -> Tensor:
        """From [1, heads, tokens, dim] to [1, tokens, heads, dim]."""
        assert self._ops is not None
        number = self._numbers[module][self._visits[module]]
        self._visits[module] += 1
        (_, heads, tokens, key_dim), value_dim = query.shape, value.shape[-1]
        scale = key_dim**-0.5 if options.get("scaling") is None else options["scaling"]
        if not self._has_caches:
            self._attentions[number] = _describe(self._layers[number], heads, key.shape[1], scale, options)
            return query.new_zeros(1, tokens, heads, value_dim)
        attention = self._attentions[number]
        if scale != attention.scale:
            raise ShardwiseError(f"{self._layers[number].module} has changed the scale of its attention scores.")
        parts = [each.transpose(1, 2) for each in (query, key, value)]
        if key_dim != value_dim:
            parts = [functional.pad(each, (0, attention.head_dim - each.shape[-1])) for each in parts]
        qkv = torch.cat(parts, 2).view(tokens, -1)
        with torch._C.DisableTorchFunction():  # or the guard would take a kernel's launch for the model's code
            mixed = self._ops.attend(qkv, attention)
        mixed = as_part_of(mixed, qkv).view(1, tokens, heads, -1)
        return mixed if key_dim == value_dim else mixed[..., :value_dim].contiguous()


def _describe(layer: AttentionLayer, heads: int, kv_heads: int, scale: float, options: Mapping[str, Any]) -> Attention:
    sinks = options.get("s_aux")
    return Attention(
        cache=None,
        head_dim=layer.head_dim,
        group_starts=tuple(range(0, heads + 1, heads // kv_heads)),
        slopes=(0.0,) * heads,
        rotary=Rotary(),  # the model has rotated them
        scale=scale,
        soft_cap=options.get("softcap"),
        window=layer.window,
        query_norm=None,
        key_norm=None,
        is_window_aligned=layer.is_window_aligned,
        sinks=() if sinks is None else tuple(sinks.detach().float().view(heads).tolist()),
    )


def _attend(module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any) -> Any:
    if (paged := _ACTIVE.get()) is None:  # the guard is trying a copy of the module, on a thread of its own
        return sdpa_attention_forward(module, query, key, value, attention_mask, scaling=options.get("scaling"))
    return paged.attend(module, query, key, value, options), None


AttentionInterface.register(_NAME, _attend)
