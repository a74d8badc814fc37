"""The text halves of Qwen3-VL, and how Qwen's vision-language models turn heads by time, height and width."""

from shardwise.errors import ShardwiseError
from shardwise.models.families.common import Config
from shardwise.models.families.experts import qwen_feed_forwards
from shardwise.models.families.llama import attentions, llama_like, mlps
from shardwise.models.spec import ModelSpec
from shardwise.models.stacks import Stacking


def qwen3_vl(config: Config) -> ModelSpec:
    bias = config.attention_bias
    return llama_like(config, attentions(config, bias, bias, head_norms=True), mlps(config))


def qwen3_vl_moe(config: Config) -> ModelSpec:
    bias, stacking = config.attention_bias, Stacking(is_saved=True, either_way=True)
    mixers = attentions(config, bias, bias, head_norms=True)
    return llama_like(config, mixers, qwen_feed_forwards(config, renormalize=True, stacking=stacking))


def sectioned_axes(sections: list[int], pairs: int) -> tuple[int, ...]:
    """For each rotated pair, which coordinate turns it: one section after another."""
    if sum(sections) != pairs:
        raise ShardwiseError(f"The config's mrope_section {sections} does not add up to the {pairs} pairs of a head.")
    return tuple(index % 3 for index, size in enumerate(sections) for _ in range(size))


def interleaved_axes(sections: list[int], pairs: int) -> tuple[int, ...]:
    """The coordinates take turns, and time has the pairs that are left."""
    return tuple(pair % 3 if pair < 3 * sections[pair % 3] else 0 for pair in range(pairs))
