"""The errors that users see, and the checks of arguments that raise them."""

import math
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from numbers import Integral, Real
from typing import Any

from shardwise.option_hints import synonym_among, typo_among


class ShardwiseError(Exception):
    """The base class of every error that shardwise raises.

    One that a wrong argument causes is also a `ValueError`. A request that fails does not disturb the others.
    """


class InvalidArgument(ShardwiseError, ValueError):
    """An argument that is wrong in itself or for this model."""


class Closed(ShardwiseError):
    """The model was closed before or during the call."""


class CommunicatorFailed(ShardwiseError):
    """The check of the all-reduce between GPUs gave a wrong value, raised or hung. Another route is then tried."""

    DEADLINE = 60  # seconds without progress, which NCCL's start must fit in


class KernelsFailed(ShardwiseError):
    """The check of a GPU's kernels gave a wrong value, raised or hung. New ranks then do without what failed."""

    def __init__(self, cause: str, in_graph: bool, is_certain: bool = False) -> None:
        """Only a trial's wrong value is certain to be a fault of the kernels or the card."""
        super().__init__(cause, in_graph, is_certain)
        self.in_graph, self.is_certain = in_graph, is_certain

    def __str__(self) -> str:
        return str(self.args[0])


class HostLost(ShardwiseError):
    """A host of a cluster could not be reached, or was lost before its ranks ran."""


class RankFailed(ShardwiseError):
    """One of the model's processes died, raised an exception, got stuck or lost its host.

    The message has its signal or traceback. The other ranks are ended, and every later call raises this again, so
    load the model anew.

    Attributes:
        rank: The number of the rank that failed.
    """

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


@contextmanager
def file_errors(what: str) -> Iterator[None]:
    """Like `explained`, but only for the system's errors, which may not name their file."""
    try:
        yield
    except OSError as error:
        raise ShardwiseError(f"{what}: {error.strerror or error}.") from error


def install_advice(extra: str) -> str:
    """The project is not on PyPI, where its name could be anyone's."""
    return (
        f'Install the {extra} extra: run pip install ".[{extra}]" in your clone of shardwise, '
        f'or pip install "shardwise[{extra}] @ git+URL" with its repository\'s URL.'
    )


def check_keywords(given: Iterable[str], known: Collection[str], are_ours: bool = True) -> None:
    """`are_ours` is False for another tool's options, which may share a name with one of ours and not its meaning."""
    for name in given:
        if name in known:
            continue
        guess = (are_ours and synonym_among(name, known)) or typo_among(name, known)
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


def check_choice(name: str, value: Any, choices: Collection[Any]) -> Any:
    if value not in tuple(choices):
        raise InvalidArgument(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")
    return value


def _bounds(low: float, high: float) -> str:
    if high < math.inf:
        return f" from {low} to {high}"
    return f" of at least {low}" if low > -math.inf else ""
