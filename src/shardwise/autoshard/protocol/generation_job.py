"""What a rank of `LLM` loads for a model that runs on its own code."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from shardwise.autoshard.protocol.messages import ModuleJob
from shardwise.autoshard.runner.route import Route
from shardwise.autoshard.runner.stage import Cut
from shardwise.backends.interface import Capacity
from shardwise.protocol.draft_tree import SpeculativeConfig
from shardwise.protocol.job import DecoderJob
from shardwise.tensors.sources import TensorSource


@dataclass(frozen=True)
class GenerationJob(ModuleJob):
    route: Route
    cut: Cut  # of its stage
    vocab_ranges: Sequence[range]
    dtype: str
    kv_dtype: str
    capacity: Capacity
    takes_images: bool = False
    short_length: int | None = None  # as in the decoder's spec
    speculation: SpeculativeConfig | None = None
    draft: "GenerationJob | DecoderJob | None" = None
    tensors: Mapping[str, TensorSource] | None = None  # on a cluster, its host's in place of the skeleton's
