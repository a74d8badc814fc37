"""Chats with images, for the decoder. The tower runs only after a call has begun, and in a thread of its own."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from shardwise.autoshard.generation.image_processor import ImageProcessor
from shardwise.backends.cache_spec import blocks_for
from shardwise.backends.interface import Capacity
from shardwise.combinations import Limit
from shardwise.errors import InvalidArgument
from shardwise.frontend.inputs.tower import TowerClient
from shardwise.models.spec import ModelSpec
from shardwise.protocol.images import ImageFeatures, Images
from shardwise.protocol.messages import Logprobs
from shardwise.sharding.ranges import runs_of

if TYPE_CHECKING:
    from PIL.Image import Image


@dataclass(frozen=True)
class ImageEncoder:
    processor: ImageProcessor
    tower: TowerClient
    placeholder: int  # the id that stands for each of an image's tokens
    spec: ModelSpec
    capacity: Capacity

    def features(self, image: "Image", name: str) -> tuple[int, ImageFeatures]:
        """With the digest of its content."""
        content = hashlib.sha256(repr(image.size).encode())
        content.update(image.tobytes())
        digest = 1 << 128 | int.from_bytes(content.digest()[:16])
        found = self.tower.features(digest, partial(self.processor.encode_alone, image, name))
        return digest, found._replace(vectors=found.vectors[:, : self.spec.given_width])


class ImagePrompt:
    def __init__(self, encoder: ImageEncoder, ids: list[int], images: "list[Image]", name: str) -> None:
        self._encoder, self._images, self._name, self._length = encoder, images, name, len(ids)
        self._places = [place for place, token in enumerate(ids) if token == encoder.placeholder]
        self._runs = runs_of(self._places) if encoder.spec.two_way_tokens else ()
        self._encoded: Images | None = None

    def check(self, new_tokens: int) -> None:
        """An image whose tokens see each other must fit in one step, and in the cache beside a whole window."""
        if not self._runs:
            return
        capacity, longest = self._encoder.capacity, max(map(len, self._runs))
        fault = f"{self._name} has an image of {longest} tokens that attend to each other both ways"
        if capacity.sparsity:
            Limit.TWO_WAY_IMAGES.check(["attention"], fault=fault)
        if longest > (most := self._encoder.spec.two_way_tokens):
            raise InvalidArgument(f"{fault}, and the model's config allows {most}. Check the processor's settings.")
        size, length = capacity.block_tokens, min(capacity.context, self._length + new_tokens)
        whole, more = blocks_for(length, size), blocks_for(longest, size)
        needed = sum(min(whole, each.least_blocks(size) + more) if each else whole for each in capacity.groups.reaches)
        if needed > capacity.cache_blocks:
            tokens = blocks_for(needed, len(capacity.groups)) * size
            raise InvalidArgument(
                f"{fault}, which needs a kv_cache_tokens of {tokens}. Raise that, or lower max_tokens."
            )

    def with_gaps(self, scores: list[Logprobs | None]) -> list[Logprobs | None]:
        """The ranks score only the first of an image's tokens, if those see each other."""
        scores = list(scores)
        for run in self._runs:
            scores[run.start + 1 : run.start + 1] = [None] * (len(run) - 1)
        return scores

    def encode(self, is_wanted: Callable[[], bool]) -> Images | None:
        """Waits for the tower. None if the images are no longer wanted."""
        if self._encoded is None:
            found = [self._encoder.features(each, self._name) for each in self._images if is_wanted()]
            if len(found) < len(self._images):
                return None
            if (count := sum(len(each.vectors) for _, each in found)) != len(self._places):
                raise InvalidArgument(
                    f"{self._name} has room for {len(self._places)} image tokens, but its images have {count}. "
                    "Check that the chat template writes each image once."
                )
            self._encoded = Images.of(found, self._places, self._length, self._runs)
        return self._encoded
