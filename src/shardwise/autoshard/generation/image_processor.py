"""From a rendered chat and its images to token ids and the arrays that the model's forward takes."""

import contextlib
import copy
import threading
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from shardwise.errors import InvalidArgument, explained
from shardwise.tensors.dtypes import Array

if TYPE_CHECKING:
    from PIL.Image import Image

_MEDIA = ("image", "video", "audio")


class ProcessorFacts(NamedTuple):
    """All that a chat without images needs of a processor."""

    chat_template: str | None
    placeholders: dict[int, str]  # the tokens that stand for media, by id


class ImageProcessor:
    """A transformers processor, which runs in the caller. `load` is not called before the first image."""

    def __init__(self, facts: ProcessorFacts, load: Callable[[], Any]) -> None:
        self.facts, self.load = facts, load
        self.chat_template, self._placeholders = facts
        self._lock = threading.Lock()  # a call changes its tokenizer's settings

    @staticmethod
    def of(processor: Any, config: Any) -> "ImageProcessor":
        added = processor.tokenizer.get_added_vocab()
        ids = [added.get(str(getattr(processor, f"{kind}_token", None))) for kind in _MEDIA]
        ids += [getattr(config, f"{kind}_token_{end}", None) for kind in _MEDIA for end in ("id", "index")]
        placeholders = {token_id: token for token, token_id in added.items() if token_id in ids}
        template = processor.chat_template
        template = template.get("default") if isinstance(template, dict) else template
        return ImageProcessor(ProcessorFacts(template, placeholders), lambda: processor)

    @cached_property
    def _processor(self) -> Any:
        return self.load()

    def with_tokenizer(self, change: Callable[[Any], Any]) -> Self:
        """A copy whose tokenizer is what `change` makes of this one's."""
        changed = copy.copy(self)
        with self._lock:
            changed._processor = processor = copy.copy(self._processor)
            processor.tokenizer = change(processor.tokenizer)
        return changed

    def refuse_placeholders(self, text_ids: Sequence[int], name: str) -> None:
        for token_id in self._placeholders.keys() & text_ids:
            raise InvalidArgument(
                f"{name} has {self._placeholders[token_id]} in its text, which the model reserves for media. "
                "Remove it, and send an image as a part of a chat's message."
            )

    def estimate_tokens(self, images: "list[Image]") -> int:
        """0 if the processor cannot tell from their sizes."""
        with contextlib.suppress(Exception), self._lock:
            sizes = [(image.height, image.width) for image in images]
            return int(sum(self._processor._get_num_multimodal_tokens(image_sizes=sizes).num_image_tokens))
        return 0

    def encode_alone(self, image: "Image", name: str) -> tuple[list[int], dict[str, Array]]:
        return self.encode(self._processor.image_token, [image], name, special_tokens=False)

    def encode(
        self, text: str, images: "list[Image]", name: str, special_tokens: bool
    ) -> tuple[list[int], dict[str, Array]]:
        with explained(f"{name} has images that the model's processor refuses", InvalidArgument), self._lock:
            tensors = self._processor(
                text=[text], images=[images], add_special_tokens=special_tokens, return_tensors="pt"
            )
            inputs = {key: value.numpy() for key, value in tensors.items() if value is not None}
        ids = inputs.pop("input_ids")[0].tolist()
        if self._placeholders.keys().isdisjoint(ids):
            raise InvalidArgument(f"{name} has images, but the chat template leaves them out. Give another template.")
        return ids, inputs
