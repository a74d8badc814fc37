"""sentence-transformers' modules that turn one input's hidden states into one vector."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.errors import check_choice


def _weighted_mean(states: Tensor, first: int) -> Tensor:
    positions = torch.arange(first + 1, first + 1 + len(states), dtype=states.dtype)
    return positions @ states / positions.sum()


# Each takes the states [tokens, width] and the position of the first of them.
_MODES: dict[str, Callable[[Tensor, int], Tensor]] = {
    "cls": lambda states, _: states[0],
    "max": lambda states, _: states.amax(0),
    "mean": lambda states, _: states.mean(0),
    "mean_sqrt_len_tokens": lambda states, _: states.sum(0) / len(states) ** 0.5,
    "weightedmean": _weighted_mean,
    "lasttoken": lambda states, _: states[-1],
}
# Older files have a switch for each mode. The vectors are joined in this order.
_SWITCHES = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
POOLING_SETTINGS = {"pooling_mode", "include_prompt", "embedding_dimension", "word_embedding_dimension", *_SWITCHES}


@dataclass(frozen=True)
class Pooling:
    modes: tuple[str, ...] = ("mean",)
    include_prompt: bool = True

    @staticmethod
    def from_settings(settings: Mapping[str, Any]) -> "Pooling":
        stated = settings.get("pooling_mode") or [mode for key, mode in _SWITCHES.items() if settings.get(key)]
        modes = (stated,) if isinstance(stated, str) else tuple(stated or ["mean"])
        for mode in modes:
            check_choice("The checkpoint's pooling_mode", mode, _MODES)
        return Pooling(modes, settings.get("include_prompt", True))

    def __call__(self, states: Tensor, first: int) -> Tensor:
        """The tokens before `first` are left out."""
        return torch.cat([_MODES[mode](states[first:].float(), first) for mode in self.modes])


def activation_named(path: str) -> nn.Module:
    kind: type[nn.Module] | None = getattr(nn, path.rpartition(".")[2], None)
    if kind is None or not path.startswith("torch.nn."):
        raise ValueError(f"its activation function {path} is not one of torch.nn's")
    return kind()


class Dense(nn.Module):
    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        activation_function: str = "torch.nn.Tanh",
        use_residual: bool = False,
    ) -> None:
        super().__init__()
        self.linear = nn.Linear(in_features, out_features, bias)
        self.activation_function = activation_named(activation_function)
        self.residual: nn.Module | None = None
        if use_residual:
            self.residual = (
                nn.Identity() if in_features == out_features else nn.Linear(in_features, out_features, False)
            )

    def forward(self, vectors: Tensor) -> Any:
        result = self.activation_function(self.linear(vectors))
        return result if self.residual is None else result + self.residual(vectors)


class LayerNorm(nn.Sequential):
    def __init__(self, dimension: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(dimension)


class Normalize(nn.Module):
    def forward(self, vectors: Tensor) -> Tensor:
        return nn.functional.normalize(vectors, dim=-1)
