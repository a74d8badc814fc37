"""Checkpoints that wrap a text model together with towers for images or sound."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from shardwise.checkpoint.source import ModelSource
from shardwise.quantization.methods.registry import reader_for
from shardwise.quantization.tensors import QuantizedTensor
from shardwise.tensors.dtypes import STORAGE
from shardwise.tensors.sources import Catalog
from shardwise.tensors.views import ListedView

if TYPE_CHECKING:
    from shardwise.checkpoint.adapters.files import Adapter

_TOWER = re.compile(
    r"((_orig_mod|module|model)\.)*"
    r"(visual|vision_(tower|model|embedder)|(multi_modal|mm)_projector|embed_(vision|audio)|audio_tower)\."
)
_TEXT = re.compile(r"^(model\.)?language_model\.(model\.)?")


def is_of_tower(name: str) -> bool:
    return bool(_TOWER.match(name))


def unwrapped_name(name: str) -> str:
    """As in a checkpoint of the bare text model. Published ones differ in where they put `language_model`."""
    return _TEXT.sub("", name)


def wrapped_name(config: Any, name: str) -> str:
    """Where transformers' wrapper has a tensor or a module of the text model."""
    if config.model_type == "llama4":  # which wraps the head too
        return f"language_model.{name}"
    return re.sub(r"^model\.", "model.language_model.", name)


@dataclass(frozen=True)
class TowerSource:
    """All that it takes to load a tower later. No weight has been read."""

    source: ModelSource
    config: Any  # the wrapper's
    dtype: str
    catalog: Catalog | None  # with adapters, the whole model's; None for random weights
    adapters: Sequence["Adapter"] = ()

    @property
    def stored(self) -> Catalog:
        return {name: each for name, each in (self.catalog or {}).items() if is_of_tower(name)}

    @property
    def weight_bytes(self) -> int:
        return sum(math.prod(each.shape) for each in self.stored.values()) * STORAGE[self.dtype].itemsize

    def tensors(self) -> Catalog:
        """Dequantized, and without the adapters."""
        return {
            name: ListedView(each, each.path, "float32") if isinstance(each, QuantizedTensor) else each
            for name, each in reader_for(self.config).assemble(self.stored).items()
        }
