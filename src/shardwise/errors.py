"""The errors that users see, and the checks of arguments that raise them."""

import difflib
import logging
import math
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from numbers import Integral, Real
from typing import Any

notice = logging.getLogger("shardwise").warning

# What other libraries call our options.
_OUR_NAMES = {
    "tensor_parallel_size": "tp",
    "pipeline_parallel_size": "pp",
    "data_parallel_size": "dp",
    "enable_expert_parallel": "expert_parallel",
    "distributed_executor_backend": "cluster",
    "tp_size": "tp",
    "tp_degree": "tp",
    "mp_size": "tp",
    "device_map": "devices",
    "device": "devices",
    "torch_dtype": "dtype",
    "num_threads": "threads",
    "n_threads": "threads",
    "max_model_len": "max_context",
    "n_ctx": "max_context",
    "gpu_memory_utilization": "memory_fraction",
    "hf_overrides": "config_overrides",
    "download_dir": "cache_dir",
    "max_new_tokens": "max_tokens",
    "max_length": "max_tokens",
    "min_new_tokens": "min_tokens",
    "do_sample": "temperature",
    "num_return_sequences": "n",
    "stop_strings": "stop",
    "eos_token_id": "stop_token_ids",
    "guided_json": "json_schema",
    "guided_regex": "regex",
    "guided_choice": "choice",
    "lora": "adapter",
}


class ShardwiseError(Exception):
    """The base of every error that shardwise raises."""


class InvalidArgument(ShardwiseError, ValueError):
    """An argument that is wrong in itself or for this model."""


class Closed(ShardwiseError):
    """The model was closed before or during the call."""


class LinksFailed(ShardwiseError):
    """The check of the sums between GPUs gave a wrong value, raised or hung. Another route is then tried."""

    DEADLINE = 60  # seconds without progress, which NCCL's start must fit in


class HostLost(ShardwiseError):
    """A host of a cluster could not be reached, or was lost before its ranks ran."""


class RankFailed(ShardwiseError):
    """A rank died, raised or stopped making progress. The message has its signal or traceback."""

    def __init__(self, rank: int, cause: str) -> None:
        super().__init__(rank, cause)
        self.rank = rank

    def __str__(self) -> str:
        return f"Rank {self.rank} {self.args[1]}"


@contextmanager
def explained(what: str, kind: type[ShardwiseError] = ShardwiseError) -> Iterator[None]:
    """Reports whatever another library raises on a user's input as our error, after `what`."""
    try:
        yield
    except ShardwiseError:
        raise
    except Exception as error:
        raise kind(f"{what}: {error}") from error


def check_keywords(given: Iterable[str], known: Collection[str]) -> None:
    for name in given:
        if name in known:
            continue
        guesses = [_OUR_NAMES.get(name), *difflib.get_close_matches(name, known, n=1)]
        guess = next((each for each in guesses if each in known), None)
        advice = f"Use {guess!r}." if guess else f"The options are {', '.join(sorted(known))}."
        raise InvalidArgument(f"Unknown option {name!r}. {advice}")


def check_integer(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        raise InvalidArgument(f"{name} must be an integer{_bounds(low, high)}, not {value!r}.")
    return int(value)


def check_number(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> float:
    is_number = isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)
    if not is_number or not low <= value <= high:
        raise InvalidArgument(f"{name} must be a finite number{_bounds(low, high)}, not {value!r}.")
    return float(value)


def check_positive(name: str, value: Any, high: float = math.inf) -> float:
    if not 0 < check_number(name, value) <= high:
        limit = f" and at most {high}" if high < math.inf else ""
        raise InvalidArgument(f"{name} must be above 0{limit}, not {value!r}.")
    return float(value)


def check_choice(name: str, value: Any, choices: Collection[Any]) -> None:
    if value not in tuple(choices):
        raise InvalidArgument(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")


def _bounds(low: float, high: float) -> str:
    if high < math.inf:
        return f" from {low} to {high}"
    return f" of at least {low}" if low > -math.inf else ""
