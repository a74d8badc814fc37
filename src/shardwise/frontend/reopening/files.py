"""What generating needs of a model's config and tokenizer, at a first opening or a later one."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from shardwise.frontend.save import ModelFiles


@dataclass(frozen=True)
class OpenedFiles:
    tokenizer: Any  # which may be a stand-in
    generation: Mapping[str, Any]
    other_eos: list[Any]  # where else than in `generation` the end-of-sequence ids may be stated, best first
    whole: Callable[[], ModelFiles]  # at a later opening, the first call imports transformers

    @staticmethod
    def of(files: ModelFiles) -> "OpenedFiles":
        others = files.config, files.config.get_text_config(), files.tokenizer
        other_eos = [getattr(each, "eos_token_id", None) for each in others]
        return OpenedFiles(files.tokenizer, files.generation, other_eos, lambda: files)
