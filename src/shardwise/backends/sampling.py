"""What the engine and a backend that samples on its device, or on its threads, tell each other."""

import math
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Literal, NamedTuple, Protocol

import numpy as np

from shardwise.tensors.dtypes import Array

# A token's mark is 1 if the prompt has it, plus 2 for each time that it was sampled.
HistoryTable = Literal["biases", "marks"]


class Pick(NamedTuple):
    """How to choose from one row of logits. The default is the best token."""

    low_key: int = 0  # of the noise
    high_key: int = 0
    slot: int = -1  # of its history, if it has a bias or penalties
    temperature: float = 0.0
    top_k: float = math.inf
    top_p: float = math.inf
    reach: float = math.inf  # how far below the best score min_p lets a token be
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0


def tables_of_picks(picks: Sequence[Pick]) -> list[Array]:
    """int32, one for each field. All but the first three are the bits of float32."""
    columns = np.fromiter(chain.from_iterable(picks), np.float64).reshape(-1, len(Pick._fields)).T
    return [*columns[:3].astype(np.int64).astype(np.int32), *columns[3:].astype(np.float32).view(np.int32)]


class Passes(NamedTuple):
    """Over the logits: those that some row of a step needs."""

    history: bool
    top_k: bool
    top_p: bool
    min_p: bool

    @staticmethod
    def of(picks: Sequence[Pick]) -> "Passes":
        _, _, slots, _, *filters = zip(Pick(), *picks, strict=True)
        return Passes(max(slots) >= 0, *(min(each) < math.inf for each in filters[:3]))


class OnDeviceSampler(Protocol):
    """It keeps each sequence's biases and marks, and marks the tokens that it samples by itself."""

    @property
    def history_shape(self) -> tuple[int, int]:
        """Slots, and this rank's vocabulary."""

    def write_history(self, table: HistoryTable, slot: int, values: Array) -> None: ...

    def rule_out(self, places: Array) -> None:
        """From now on, no row samples these of its logits."""

    def replace_sampled(self, read_as: Mapping[int, int]) -> None:
        """Changes the last step's tokens for the next step to read, but not in its `Samples`."""


class Likeliest(NamedTuple):
    """By row, among this rank's logits."""

    log_masses: list[float]
    columns: Array
    scores: Array


class Samples(Protocol):
    """A step that may still be running. Its rows are its outputs."""

    def tokens(self) -> list[int]:
        """Waits for them. -1 stands for logits that were not finite."""

    def arrays(self, rows: slice, shares: bool) -> list[Array]:
        """The captures, and then this rank's logits."""

    def shared(self) -> Array: ...

    def likeliest(self, rows: Sequence[int], count: int) -> Likeliest: ...

    def logits_at(self, rows: Sequence[int], columns: Sequence[int]) -> list[float]: ...


class Penalties(NamedTuple):
    """Asks for a copy of a row's logits, with the penalties applied to these columns."""

    logits: Array  # float32
    scores: Array  # float32; the copy goes here
    seen: list[int]
    repetition: float
    generated: list[int]
    counts: list[int]  # how often each of those was generated
    presence: float
    frequency: float


class Draw(NamedTuple):
    """Asks for a row's highest score. With a temperature, that is of score / temperature + Gumbel noise."""

    logits: Array  # float32; they are only checked
    scores: Array  # float32
    temperature: float = 0.0
    cutoff: float = -math.inf  # the lowest score / temperature that may be drawn
    key: tuple[int, int] = (0, 0)  # of the noise


class Survey(NamedTuple):
    """Asks for a row's logsumexp and its highest scores, all after the temperature."""

    scores: Array  # float32
    rules_out: bool  # whether the columns that are ruled out count as minus infinity
    temperature: float = 1.0
    wanted: int = 0  # of the highest
    floor: float = -math.inf  # only the scores above it, before the temperature, are summed


class LogitScanner(Protocol):
    """Makes passes over rows of this rank's logits on the host, on all the rank's threads."""

    def rule_out(self, columns: list[int], /) -> None:
        """From now on, these are never drawn."""

    def penalize(self, rows: list[Penalties], /) -> None: ...

    def draw(self, rows: list[Draw], /) -> list[tuple[float, int]]:
        """Each one's highest score and its column. An infinite score reports a NaN or infinity in the row."""

    def survey(self, rows: list[Survey], /) -> list[tuple[float, list[int], list[float]]]:
        """Each one's logsumexp, and the columns and values of its highest scores, in no order."""
