"""What a model's folder would hold, from a GGUF file."""

import copy
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from shardwise.checkpoint.gguf import tokenizer
from shardwise.checkpoint.gguf.config import read_sampling, read_settings
from shardwise.checkpoint.gguf.file import read_gguf
from shardwise.checkpoint.gguf.weights import read_weights
from shardwise.tensors.sources import Catalog

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class GgufModel:
    def __init__(self, name: str, fetch: Callable[[list[str]], list[Path]]) -> None:
        self._file = read_gguf(name, fetch)
        self._settings = read_settings(self._file)

    def read_json(self, filename: str) -> dict[str, Any] | None:
        if filename == "generation_config.json":
            return {"eos_token_id": tokenizer.stop_ids(self._file)} | read_sampling(self._file)
        return copy.deepcopy(self._settings) if filename == "config.json" else None

    def read_catalog(self) -> Catalog:
        return read_weights(self._file, self._settings)

    def read_tokenizer(self) -> "PreTrainedTokenizerBase | None":
        return tokenizer.read_tokenizer(self._file)
