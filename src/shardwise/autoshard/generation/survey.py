"""Watching one plain forward, to find a model's attention layers, its recurrent mixers and its head.

A short text does not show what happens far into a long one. So a mask is read from the function that makes it, and
whatever else could depend on the length is an obstacle.
"""

import contextlib
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import eager_mask

from shardwise.autoshard.modules.outputs import is_cache, tensors_in
from shardwise.autoshard.probe.stand_in import noise
from shardwise.autoshard.runner.paged_attention import implementation, text_configs
from shardwise.autoshard.runner.route import AttentionLayer, Layer, Mixer
from shardwise.sharding.regions import paths_above, pattern_of
from shardwise.tensors.module_tree import repeated_layers

_NAME = "shardwise_survey"
_KNOWN_TENSORS = {"s_aux", "position_ids", "cache_position"}  # among the keywords of an attention call
_LARGE_SCORES = 30  # which show a cap or a clamp that small ones pass


class Obstacle(Exception):
    """Why a model cannot take a route. The text follows "because"."""


class Survey:
    """Its attention gives made-up values, so the model that it has run on is of no further use."""

    def __init__(self, model: Any, ids: Tensor, context: int) -> None:
        self.attention: list[AttentionLayer] = []
        self.mixers: list[Mixer] = []
        self.head: str | None = None
        self._model, self._tokens, self._context = model, ids.shape[1], context
        self._paths = {module: path for path, module in model.named_modules()}
        self._masks: dict[int, tuple[Tensor, int, Callable[..., Tensor]]] = {}  # with its version and its function
        self._windows: dict[int, tuple[int | None, bool]] = {}
        self._layer_names, self._layers = set(repeated_layers(model)), list[Layer]()
        self._open: list[tuple[str, Any]] = []  # the modules that are running, with what any cache held before
        self._outer: set[str] = set()  # modules that pass the cache on, or attend
        self._counting: set[str] = set()  # modules that ask the cache for its length
        self._head_output: Tensor | None = None
        AttentionInterface.register(_NAME, self._attend)
        AttentionMaskInterface.register(_NAME, self._mask)
        try:
            with implementation(text_configs(model), _NAME), self._hooks():
                logits = model(input_ids=ids, use_cache=True, return_dict=True).logits
        finally:
            del AttentionInterface._global_mapping[_NAME], AttentionMaskInterface._global_mapping[_NAME]
        self.ends_with_head = self._head_output is not None and _same_bits(self._head_output, logits)
        counts = Counter(layer.module for layer in self._layers)
        self.layers = [layer for layer in self._layers if counts[layer.module] == 1]
        for path in sorted(self._counting - {mixer.module for mixer in self.mixers}):
            raise Obstacle(f"{pattern_of(path)} takes its positions from the cache's length")

    @contextlib.contextmanager
    def _hooks(self) -> Iterator[None]:
        with contextlib.ExitStack() as hooks:
            for module, path in self._paths.items():
                hooks.enter_context(module.register_forward_pre_hook(partial(self._enter, path), with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(partial(self._leave, path), with_kwargs=True))
            yield

    def _enter(self, path: str, _module: nn.Module, args: Any, kwargs: Any) -> None:
        _, cache = _cache_among(args, kwargs)
        if cache is not None:
            self._outer.update(paths_above(path))
            if "get_seq_length" not in vars(cache):
                cache.get_seq_length = partial(self._count, cache.get_seq_length)
        self._open.append((path, None if cache is None or not self._is_in_layer(path) else _contents(cache)))

    def _leave(self, path: str, module: nn.Module, args: Any, kwargs: Any, output: Any) -> Tensor | None:
        _, before = self._open.pop()
        hidden = next(tensors_in(output), None)
        has_rows = hidden is not None and hidden.shape[:2] == (1, self._tokens)
        if hidden is not None and has_rows and path in self._layer_names:
            self._layers.append(Layer(path, len(output) if isinstance(output, tuple) else 0, tuple(hidden.shape[2:])))
        if hidden is not None and has_rows and module is self._model.get_output_embeddings() and len(args) == 1:
            extreme = noise(hidden.shape, path) * 1e30  # which no cap, clamp or clean-up lets pass
            extreme[0, 0, :3] = torch.tensor([torch.nan, torch.inf, -torch.inf])
            self.head, self._head_output = path, extreme
            return extreme.clone() if output is hidden else None
        if before is not None and path not in self._outer:
            argument, cache = _cache_among(args, kwargs)
            after = _contents(cache)
            written = [index for index, held in after.items() if _stamps(held) != _stamps(before.get(index, []))]
            if written:
                items = sum(tensor.numel() for index in written for tensor, _ in after[index])
                self.mixers.append(Mixer(path, argument, () if -1 in written else tuple(written), items))
        return None

    def _is_in_layer(self, path: str) -> bool:
        return not self._layer_names.isdisjoint([path, *paths_above(path)])

    def _count(self, get_seq_length: Callable[..., int], *args: Any, **kwargs: Any) -> int:
        if self._is_in_layer(path := self._open[-1][0]):
            self._counting.add(path)
        return get_seq_length(*args, **kwargs)

    def _mask(self, *args: Any, **kwargs: Any) -> Tensor:
        kwargs["allow_is_bidirectional_skip"] = False
        mask: Tensor = eager_mask(*args, **kwargs)
        self._masks[id(mask)] = mask, mask._version, kwargs["mask_function"]
        return mask

    def _attend(
        self, module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
    ) -> Any:
        path = self._paths[module]
        name = pattern_of(path)
        self._outer.update([path, *paths_above(path)])
        if {each.shape[::2] for each in (query, key, value)} != {(1, self._tokens)} or key.shape[1] != value.shape[1]:
            raise Obstacle(f"{name} does not attend to one key and one value for each token")
        for option in options.keys() - _KNOWN_TENSORS:
            if any(isinstance(each, Tensor) for each in tree_leaves(options[option])):
                raise Obstacle(f"the attention of {name} takes {option}")
        window, is_aligned = (None, False) if attention_mask is None else self._window(attention_mask, name)
        if not (module._supports_sdpa if hasattr(module, "_supports_sdpa") else self._model._supports_sdpa):
            _compare_with_eager(module, name, query, key, value, options)
        self.attention.append(AttentionLayer(path, key.shape[1], max(key.shape[3], value.shape[3]), window, is_aligned))
        return noise((1, self._tokens, query.shape[1], value.shape[3]), path).clone(), None

    def _window(self, mask: Any, name: str) -> tuple[int | None, bool]:
        _, version, function = self._masks.get(id(mask), (None, None, None))
        if function is None or mask._version != version:
            raise Obstacle(f"{name} makes a mask of its own")
        if id(mask) not in self._windows:
            self._windows[id(mask)] = _window_of(function, self._context, name)
        return self._windows[id(mask)]


def _window_of(function: Callable[..., Tensor], context: int, name: str) -> tuple[int | None, bool]:
    """Its size, and whether it starts at a multiple of that."""
    zero, keys = torch.tensor(0), torch.arange(context)
    blind = (~function(zero, zero, keys, zero).expand(context)).nonzero()
    window = int(blind[0]) if len(blind) else context
    queries = torch.tensor([0, 1, window - 1, window, window + 1, context // 3, context - 1]).clamp(0, context - 1)
    seen, distances = function(zero, zero, queries[:, None], keys), queries[:, None] - keys
    for is_aligned in (False, True) if window else ():
        reach = queries[:, None] % window if is_aligned else window - 1
        if torch.equal(seen, (distances >= 0) & (distances <= reach)):
            return window if window < context else None, is_aligned
    raise Obstacle(f"the mask of {name} is neither causal nor a window")


def _compare_with_eager(module: Any, name: str, query: Tensor, key: Tensor, value: Tensor, options: Any) -> None:
    """The function that the model calls by default may do more than its arguments say."""
    if (eager := getattr(sys.modules.get(type(module).__module__), "eager_attention_forward", None)) is None:
        return
    query, key, value = (noise(each.shape, name, index) for index, each in enumerate((query, key, value)))
    scale = options.get("scaling") or key.shape[-1] ** -0.5
    query = query * (_LARGE_SCORES * key.shape[-1] ** -0.5 / scale)
    theirs = eager(module, query, key, value, None, **options)[0]
    key, value = (each.repeat_interleave(query.shape[1] // key.shape[1], 1) for each in (key, value))
    scores = query @ key.mT * scale
    if cap := options.get("softcap"):
        scores = cap * (scores / cap).tanh()
    ours = scores.softmax(-1) @ value
    if (sinks := options.get("s_aux")) is not None:
        ours *= (scores.logsumexp(-1, keepdim=True) - sinks.view(-1, 1, 1)).sigmoid()
    if not torch.allclose(ours.transpose(1, 2), theirs, rtol=0, atol=1e-3):
        raise Obstacle(f"{name} computes attention in a way of its own")


def _same_bits(first: Tensor, second: Tensor) -> bool:
    return first.dtype == second.dtype and torch.equal(first.view(torch.int32), second.contiguous().view(torch.int32))


def _cache_among(args: Any, kwargs: Any) -> tuple[Any, Any]:
    return next(((place, each) for place, each in (*enumerate(args), *kwargs.items()) if is_cache(each)), (0, None))


def _contents(cache: Any) -> dict[int, list[tuple[Tensor, int]]]:
    """By layer, and under -1 those outside the layers: its tensors with their versions."""
    others = {name: each for name, each in vars(cache).items() if name != "layers"}
    parts = [*enumerate(map(vars, getattr(cache, "layers", ()))), (-1, others)]
    return {index: [(each, each._version) for each in tensors_in(fields)] for index, fields in parts}


def _stamps(held: list[tuple[Tensor, int]]) -> list[tuple[int, int]]:
    return [(id(tensor), version) for tensor, version in held]
