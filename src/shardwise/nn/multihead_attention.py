"""`nn.MultiheadAttention` on one rank's heads. torch's own forward needs the heads to be as wide as the input."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from shardwise.global_tensor.slicing import take, widen
from shardwise.nn import onednn
from shardwise.nn.watch import origin_of
from shardwise.sharding.ranges import Ranges


def is_torchs_attention(module: nn.Module) -> bool:
    """Not one whose forward was overridden or patched, which `AttentionShard` would ignore."""
    if not isinstance(module, nn.MultiheadAttention) or "forward" in vars(module):
        return False
    functions = (type(module).forward, functional.multi_head_attention_forward)
    homes = [getattr(each, "__globals__", {}).get("__name__", "") for each in functions]
    return functions[0] is nn.MultiheadAttention.forward and all(origin_of(each) == "torch" for each in homes)


@dataclass(frozen=True)
class AttentionShard:
    """Its `forward` takes the place of the module's."""

    module: Any
    heads: Ranges
    add_outputs: Callable[[Tensor], Tensor]  # both sum over the ranks
    add_weights: Callable[[Tensor], Tensor]

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        module, is_batched = self.module, query.ndim == 3
        functional._mha_shape_check(query, key, value, key_padding_mask, attn_mask, module.num_heads)  # type: ignore[attr-defined]
        if is_causal and attn_mask is None:
            raise RuntimeError("Need attn_mask if specifying the is_causal hint.")
        is_causal = is_causal and key_padding_mask is None and not need_weights  # torch then trusts the hint

        q, k, v = (self._by_head(each) for each in self._project(query, key, value))  # [batch, heads, tokens, width]
        if q.shape[0] != k.shape[0] or k.shape != v.shape:
            raise RuntimeError(
                f"The shapes of query, key and value do not match: {query.shape, key.shape, value.shape}"
            )
        mask = None if is_causal else self._mask(attn_mask, key_padding_mask, q, k.shape[2])
        k, v = self._extended(k, module.bias_k), self._extended(v, module.bias_v)
        if mask is not None and mask.shape[-1] != k.shape[2]:
            mask = functional.pad(mask, (0, k.shape[2] - mask.shape[-1]))
        dropout, weights = module.dropout if module.training else 0.0, None
        if need_weights:
            scores = (q * module.head_dim**-0.5) @ k.transpose(-2, -1)
            weights = functional.dropout((scores if mask is None else scores + mask).softmax(-1), dropout)
            mixed = weights @ v
        else:
            mixed = functional.scaled_dot_product_attention(q, k, v, mask, dropout, is_causal)

        mixed = mixed.permute(2, 0, 1, 3) if is_batched and not module.batch_first else mixed.transpose(1, 2)
        mixed = mixed.flatten(2) if is_batched else mixed.flatten(2).squeeze(0)
        output = self.add_outputs(onednn.linear(mixed, module.out_proj.weight, module.out_proj.bias))
        if weights is None:
            return output, None
        own = weights.sum(1) / module.num_heads if average_attn_weights else self._widened(weights)
        return output, self.add_weights(own if is_batched else own.squeeze(0))

    def _project(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, ...]:
        module = self.module
        fused, bias = module.in_proj_weight, module.in_proj_bias
        if fused is not None and query is key is value:
            return onednn.linear(query, fused, bias).chunk(3, -1)
        apart = module.q_proj_weight, module.k_proj_weight, module.v_proj_weight
        matrices, biases = apart if fused is None else fused.chunk(3), [None] * 3 if bias is None else bias.chunk(3)
        return tuple(map(onednn.linear, (query, key, value), matrices, biases))

    def _by_head(self, x: Tensor) -> Tensor:
        x = x.unsqueeze(0) if x.ndim == 2 else x if self.module.batch_first else x.transpose(0, 1)
        return x.unflatten(-1, (-1, self.module.head_dim)).transpose(1, 2)  # type: ignore[no-any-return]

    def _extended(self, x: Tensor, bias: Tensor | None) -> Tensor:
        """Keys or values, with the tokens that `add_bias_kv` and `add_zero_attn` append."""
        batch, heads, _, width = x.shape
        if bias is not None:
            x = torch.cat([x, bias.to(x.dtype).reshape(1, heads, 1, width).expand(batch, -1, -1, -1)], 2)
        return functional.pad(x, (0, 0, 0, 1)) if self.module.add_zero_attn else x

    def _mask(self, mask: Tensor | None, padding: Tensor | None, q: Tensor, keys: int) -> Tensor | None:
        """To add to scores of the shape [batch, heads, queries, keys]."""
        batch, _, queries, _ = q.shape
        if mask is not None:
            all_heads = (batch * self.module.num_heads,) if mask.ndim == 3 else ()
            mask = _additive("attn_mask", mask, (*all_heads, queries, keys), q.dtype)
            mask = take(mask.unflatten(0, (batch, -1)), 1, self.heads) if all_heads else mask
        if padding is None:
            return mask
        padding = _additive("key_padding_mask", torch.atleast_2d(padding), (batch, keys), q.dtype)[:, None, None]
        return padding if mask is None else mask + padding

    def _widened(self, weights: Tensor) -> Tensor:
        return widen(weights, 1, self.heads, self.module.num_heads)


def _additive(name: str, mask: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    if mask.shape != shape:
        raise RuntimeError(f"The shape of {name} is {tuple(mask.shape)}, but should be {shape}.")
    if mask.is_floating_point():
        return mask.to(dtype)
    return torch.zeros_like(mask, dtype=dtype).masked_fill(mask, -math.inf)
