"""What a rank of the decoder loads."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from shardwise.backends.interface import Capacity
from shardwise.models.shard_plan import DecoderPlan
from shardwise.models.spec import ModelSpec
from shardwise.models.unmerged import UnmergedAdapter
from shardwise.protocol.draft_tree import SpeculativeConfig
from shardwise.quantization.codes import QuantFormat
from shardwise.tensors.sources import TensorSource


@dataclass(frozen=True)
class DecoderJob:
    """A rank's second message."""

    spec: ModelSpec
    plan: DecoderPlan  # of its stage
    tensors: Mapping[str, TensorSource] | None  # None for random weights
    quant_formats: dict[str, QuantFormat]
    dtype: str
    kv_dtype: str
    capacity: Capacity
    speculation: SpeculativeConfig | None = None
    draft: "DecoderJob | None" = None  # after the first stage, only a head's, with just what makes its features
    # Ranks that round differently could choose different experts at a near tie, so then the first chooses for all.
    shares_routes: bool = False
    adapters: Sequence[UnmergedAdapter] = ()

    @property
    def feature_width(self) -> int:
        """0 unless its stage adds to the features of a draft head."""
        if not (self.draft and (eagle := self.draft.spec.eagle)):
            return 0
        return self.draft.spec.hidden * bool(eagle.taps_in(self.plan.layers) if eagle.taps else self.plan.is_last)

    @property
    def weights_identity(self) -> object:
        """All that may decide the weights that a rank holds, but no size of a cache or a step. None if random."""
        if self.tensors is None or (self.draft and self.draft.tensors is None):
            return None
        own = {name: each for name, each in vars(self).items() if name not in ("kv_dtype", "speculation")}
        return own | {"capacity": self.capacity.spread, "draft": self.draft and self.draft.weights_identity}
