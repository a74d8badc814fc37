"""What generating needs of a model's config and tokenizer, at a first opening or a later one."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from shardwise.autoshard.generation.image_processor import ImageProcessor
from shardwise.frontend.save import ModelFiles


@dataclass(frozen=True)
class OpenedFiles:
    tokenizer: Any  # which may be a stand-in
    generation: Mapping[str, Any]
    other_eos: list[Any]  # where else than in `generation` the end-of-sequence ids may be stated, best first
    whole: Callable[[], ModelFiles]  # at a later opening, the first call imports transformers
    images: ImageProcessor | str | None = None  # as in ModelInfo, for a decoder with a tower
    image_token_id: int = 0

    @staticmethod
    def of(files: ModelFiles, images: ImageProcessor | str | None = None) -> "OpenedFiles":
        others = files.config, files.config.get_text_config(), files.tokenizer
        other_eos = [getattr(each, "eos_token_id", None) for each in others]
        image_token_id = files.config.image_token_id if isinstance(images, ImageProcessor) else 0
        return OpenedFiles(files.tokenizer, files.generation, other_eos, lambda: files, images, image_token_id)
