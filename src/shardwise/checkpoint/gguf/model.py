"""What a model's folder would hold, from a GGUF file."""

import copy
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from shardwise.checkpoint.gguf import tokenizer
from shardwise.checkpoint.gguf.architectures.registry import read_original
from shardwise.checkpoint.gguf.file import read_gguf
from shardwise.checkpoint.gguf.generation import read_generation
from shardwise.checkpoint.gguf.weights import read_weights
from shardwise.checkpoint.partial_file import PartialFile
from shardwise.tensors.sources import Catalog

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class GgufModel:
    def __init__(self, name: str, fetch: Callable[[list[str]], list[Path | PartialFile]]) -> None:
        self._file = read_gguf(name, fetch)
        self._original = read_original(self._file)

    def read_json(self, filename: str) -> dict[str, Any] | None:
        if filename == "generation_config.json":
            return read_generation(self._file)
        return copy.deepcopy(self._original.settings) if filename == "config.json" else None

    def read_catalog(self) -> Catalog:
        return read_weights(self._file, self._original)

    def read_tokenizer(self) -> "PreTrainedTokenizerBase | None":
        return tokenizer.read_tokenizer(self._file)
