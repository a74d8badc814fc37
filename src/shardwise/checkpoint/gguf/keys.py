"""The metadata of a GGUF file's architecture. Each key is taken once, so that any that was not understood shows."""

import math
from typing import Any

from shardwise.checkpoint.gguf.file import GgufFile
from shardwise.checkpoint.gguf.tensors import Encoded
from shardwise.errors import ShardwiseError
from shardwise.tensors.dtypes import Array, convert
from shardwise.tensors.sources import whole

Json = dict[str, Any]

# Tensors that count as keys, since they go into the config.
ROTARY_TABLES = ("rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight")

_REQUIRED = object()
# Converters write a key for each setting of the original, also where it is off: at 0, or at one of these values.
_NO_EFFECT: Json = {
    "attention.causal": True,
    "tensor_data_layout": "Meta AI original pth",
    "expert_gating_func": 1,  # softmax
    "expert_weights_norm": True,
    "swin_norm": False,
    **dict.fromkeys(["expert_group_count", "expert_group_used_count", "moe_every_n_layers"], 1),
    **dict.fromkeys(["expert_weights_scale", "logit_scale", "residual_scale", "embedding_scale"], 1),
    **dict.fromkeys(["rope.scaling.attn_factor", "rope.scaling.yarn_attn_factor"], 1),
    **{"rope.scaling.yarn_beta_fast": 32, "rope.scaling.yarn_beta_slow": 1},
}
# These only size tensors, and a tensor that has no place is refused.
_SIZES = ("expert_feed_forward_length", "expert_shared_feed_forward_length", "expert_shared_count")
# By a key's ending. Far above any model's, yet a damaged number within them takes little time and memory to refute.
_LIMITS = {"context_length": math.inf, "sliding_window": math.inf, "_count": 1 << 12, "_layers": 1 << 12, "": 1 << 22}


class Keys:
    def __init__(self, file: GgufFile, architecture: str) -> None:
        self.file, self.prefix = file, f"{architecture}."
        self.left = {k.removeprefix(self.prefix): v for k, v in file.metadata.items() if k.startswith(self.prefix)}
        for key, value in self.left.items():
            _check_range(self.prefix + key, value)
        self.left |= {name: file.entries[name] for name in ROTARY_TABLES if name in file.entries}
        self.layers = self.take("block_count") - self.take("nextn_predict_layers", 0)  # the last blocks only draft

    def take(self, key: str, default: Any = _REQUIRED) -> Any:
        """One value. In a list for each layer, a layer of another kind has 0."""
        value = self._pop(key, default)
        if not isinstance(value, list):
            return value
        if len(set(value) - {0}) > 1:
            raise self.file.refusal(f"a {self.prefix}{key} for each layer")
        return max(value)

    def take_each(self, key: str, default: Any = _REQUIRED) -> list[Any]:
        """A value for each layer."""
        value = self._pop(key, default)
        return value[: self.layers] if isinstance(value, list) else [value] * self.layers

    def take_table(self, name: str) -> Array:
        tensor = Encoded.of(name, self.take(name)).listed()
        return convert(tensor.read(whole(tensor.shape)), "float32")

    def agree(self, key: str, value: float) -> None:
        if (stated := self.take(key, value)) != value:
            raise self.file.refusal(f"{self.prefix}{key} = {stated} instead of {value}")

    def ignore(self, *starts: str) -> None:
        """The keys that start like this make no difference to the architecture."""
        self.left = {key: value for key, value in self.left.items() if not key.startswith(starts)}

    def has_tensor(self, name: str) -> bool:
        return name in self.file.entries

    def layers_with(self, *names: str) -> list[bool]:
        """For each layer, whether it has any of these tensors."""
        return [any(self.has_tensor(f"blk.{index}.{name}") for name in names) for index in range(self.layers)]

    def rows_of(self, name: str) -> int:
        if not self.has_tensor(name):
            raise ShardwiseError(f"{self.file.path} lacks the tensor {name}. Convert the model again.")
        return self.file.entries[name].shape[0]

    def refuse_the_rest(self) -> None:
        if unknown := [key for key, value in self.left.items() if _has_effect(key, value)]:
            raise self.file.refusal(", ".join(key if key in ROTARY_TABLES else self.prefix + key for key in unknown))

    def _pop(self, key: str, default: Any) -> Any:
        if default is _REQUIRED and key not in self.left:
            raise ShardwiseError(f"{self.file.path} lacks {self.prefix}{key}. Convert the model again.")
        return self.left.pop(key, default)


def _check_range(key: str, value: Any) -> None:
    limit = next(limit for ending, limit in _LIMITS.items() if key.endswith(ending))
    for each in value if isinstance(value, list) else [value]:
        if (isinstance(each, int) and abs(each) > limit) or (isinstance(each, float) and not math.isfinite(each)):
            raise ValueError(f"{key} is {each}")


def _has_effect(key: str, value: Any) -> bool:
    is_zero = type(value) in (int, float) and value == 0
    return not is_zero and key not in _SIZES and (key, value) not in _NO_EFFECT.items()
