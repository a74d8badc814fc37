"""The regions of torch's `nn.MultiheadAttention`, whose one fused call hides its products from a trace."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from shardwise.autoshard.probe.trace import Trace
from shardwise.nn.multihead_attention import is_torchs_attention
from shardwise.sharding.ranges import Dealer, deal_heads, scaled
from shardwise.sharding.regions import Region, Split, Style, Weight, join

# By name: its style, its axis, and how many times it has all the heads.
_LAYOUTS: dict[str, tuple[Style, int, int]] = {
    "in_proj_weight": ("column", 0, 3),
    **dict.fromkeys(["q_proj_weight", "k_proj_weight", "v_proj_weight"], ("column", 0, 1)),
    "in_proj_bias": ("sliced", 0, 3),
    **dict.fromkeys(["bias_k", "bias_v"], ("sliced", 2, 1)),
    "out_proj.weight": ("row", 1, 1),
    "out_proj.bias": ("once", 0, 0),
}


def splittable_attentions(model: nn.Module, trace: Trace, weights: Mapping[str, Weight]) -> dict[str, nn.Module]:
    """Those that ran, and whose weights are theirs alone."""

    def is_splittable(path: str, module: Any) -> bool:
        names = [name for name, _ in module.named_parameters(remove_duplicate=False)]
        if not _LAYOUTS.keys() >= set(names) or module.num_heads < 2:
            return False
        names = [join(path, name) for name in names]
        is_own = all(name in weights and len(trace.owners.get(name, ())) == 1 for name in names)
        usages = [trace.usage.get(name) for name in names if is_own and len(weights[name].shape) > 1]
        return is_own and all(each and path not in each.used_outside for each in usages)

    found = ((path, each) for path, each in model.named_modules() if is_torchs_attention(each))
    return {path: each for path, each in found if is_splittable(path, each) and not trace.differentiates}


def attention_region(path: str, module: Any, dealer: Dealer) -> Region:
    runs = deal_heads(dealer, module.num_heads, module.num_heads)

    def split(style: Style, axis: int, times: int) -> Split:
        starts = range(0, times * module.embed_dim, module.embed_dim)
        by_rank = tuple(tuple(scaled(run, module.head_dim, start) for start in starts) for run in runs)
        return Split(style, axis, by_rank if times else ())

    return Region({join(path, name): split(*_LAYOUTS[name]) for name, _ in module.named_parameters()})
