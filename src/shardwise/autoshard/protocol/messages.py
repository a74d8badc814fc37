"""What a handle and its ranks tell each other. Fields of bytes come from `serialization`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from shardwise.quantization.codes import QuantFormat
from shardwise.sharding.module_plan import ModulePlan
from shardwise.sharding.ranges import Ranges

LEFT_EARLY = "returned while another rank waits for it. Every rank must make the same calls."
# A keyword of a call whose caller reads only the first output, and that only where the attention mask is 1.
READS_ONLY_TOKENS = "_shardwise_reads_only_tokens"


@dataclass(frozen=True)
class ModuleJob:
    skeleton: bytes
    plan: ModulePlan
    rounds_inputs: bool = field(default=False, kw_only=True)  # of quantized matrices, even in float32


@dataclass(frozen=True)
class Fetch:
    """A rank asks for a slice of a module that the caller has in memory."""

    name: str
    selection: Sequence[Ranges]


@dataclass(frozen=True)
class Invoke:
    module: str
    method: str
    arguments: bytes  # positional and keyword
    exchange_used: int
    random_state: bytes
    settings: dict[tuple[str, str], bytes]  # the configs that changed
    caches: list[int]  # those that the caller still refers to
    captured: Sequence[str] | None  # modules whose outputs are returned instead
    modes: Any  # TorchModes
    variables: bytes  # the global values and class attributes that changed


@dataclass(frozen=True)
class ShardRequest:
    """Asks a rank for its patches of a tensor."""

    name: str
    held: Sequence[Ranges]  # of the whole tensor, like the next
    wanted: Sequence[Ranges]


@dataclass(frozen=True)
class PlaneRequest:
    """Asks a rank for its patches of a quantized matrix. See `models/weight_reader.py`."""

    name: str
    expert: int | None  # in a stack
    plane: str
    rows: range


ShardRequests = Mapping[int, ShardRequest | PlaneRequest | None]  # by rank; None asks for its StateDictEntries


@dataclass(frozen=True)
class StateDictEntry:
    name: str  # its first, which the plan knows
    shape: tuple[int, ...]  # of the rank's shard
    dtype: str
    fingerprints: Sequence[Any]  # of a buffer
    formats: Mapping[int | None, QuantFormat]  # of a quantized matrix, or by expert


@dataclass(frozen=True)
class ReadBack:
    """The caller asks for some of the ranks' weights."""

    requests: ShardRequests


@dataclass(frozen=True)
class Callback:
    """Rank 0 asks the caller to run one of the user's objects. The answer is bytes, or Abandon."""

    index: int
    method: str
    arguments: bytes
    random_state: bytes


@dataclass(frozen=True)
class Abandon:
    pass


@dataclass(frozen=True)
class Done:
    heartbeat: int
    error: Any = None  # as in Raised
    result: bytes = b""  # from rank 0 only, like the next
    random_state: bytes = b""
    fingerprints: Sequence[Any] = ()
    answer: Any = None  # to a ReadBack
