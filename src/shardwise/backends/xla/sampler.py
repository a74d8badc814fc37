"""Choosing tokens, as the engine's sampler does. Each device has its own part of the logits, and nothing is sorted."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax import numpy as jnp

from shardwise.backends.sampling import HistoryTable, Passes, Pick, tables_of_picks
from shardwise.backends.xla.compiler import BY_COLUMN, SPLIT, WHOLE, Compiler, Recipe
from shardwise.backends.xla.devices import RANKS, Devices
from shardwise.tensors.dtypes import Array


class Sampler:
    def __init__(self, devices: Devices, compiler: Compiler, ids: Array, vocabulary: int, rows: int) -> None:
        """`ids` is [devices, padded vocabulary]: the token of each logit, or -1."""
        self._devices, self._compiler, self.ids, self._held_ids = devices, compiler, ids, devices.joined(ids)
        self.history_shape = rows, vocabulary
        self.sampled = jax.device_put(np.zeros(rows, np.int32), devices.whole)
        self._history = {
            table: devices.joined(np.zeros((len(ids), rows, ids.shape[1]), dtype))
            for table, dtype in [("biases", np.float32), ("marks", np.int32)]
        }

    def write_history(self, table: HistoryTable, slot: int, values: Array) -> None:
        write = self._compiler.compiled(self._writing(table))
        self._history[table] = write(self._history[table], np.int32(slot), self._devices.joined(values[self.ids]))

    def rule_out(self, places: Array) -> None:
        self._held_ids = self._devices.joined(np.where(np.isin(self.ids, places), -1, self.ids))

    def replace_sampled(self, read_as: Mapping[int, int]) -> None:
        for token, other in read_as.items():
            self.sampled = jnp.where(self.sampled == token, other, self.sampled)

    def sample(self, logits: jax.Array, picks: Sequence[Pick], outputs: Sequence[int]) -> None:
        """Sets those `outputs` of `sampled` that are not -1. There may be more rows of logits, as padding."""
        padding = len(logits) - len(picks)
        table = np.stack(
            [*tables_of_picks([*picks, *[Pick()] * padding]), np.array([*outputs, *[-1] * padding], np.int32)]
        )
        is_plain = not any(Passes.of(picks))
        choose = self._compiler.compiled(self._choosing(len(logits), is_plain))
        self.sampled, history = choose({} if is_plain else self._history, logits, self._held_ids, table, self.sampled)
        self._history |= history

    def recipes(self, row_counts: Sequence[int]) -> list[Recipe]:
        choosing = [self._choosing(rows, is_plain) for rows in row_counts for is_plain in (True, False)]
        return [*choosing, self._writing("biases"), self._writing("marks")]

    def _choosing(self, rows: int, is_plain: bool) -> Recipe:
        def arguments() -> tuple[Any, ...]:
            logits = jax.ShapeDtypeStruct((rows, self.ids.size), np.float32)
            table = np.zeros((len(Pick._fields) + 1, rows), np.int32)
            return {} if is_plain else self._history, logits, self._held_ids, table, self.sampled

        name = f"sample-{rows}" if is_plain else f"sample-{rows}-filtered"
        return Recipe(name, _sample, arguments, (SPLIT, BY_COLUMN, SPLIT, WHOLE, WHOLE), (WHOLE, SPLIT))

    def _writing(self, table: HistoryTable) -> Recipe:
        def arguments() -> tuple[Any, ...]:
            return self._history[table], np.int32(0), jax.ShapeDtypeStruct([self.ids.size], self._history[table].dtype)

        return Recipe(f"write-{table}", _write_row, arguments, (SPLIT, WHOLE, SPLIT), SPLIT)


def _write_row(table: jax.Array, slot: jax.Array, values: jax.Array) -> jax.Array:
    return lax.dynamic_update_slice(table, values[None], (slot, 0))


def _sample(
    history: dict[str, jax.Array], logits: jax.Array, ids: jax.Array, table: jax.Array, sampled: jax.Array
) -> tuple[jax.Array, dict[str, jax.Array]]:
    """With no history, it has no filters either."""
    floats = lax.bitcast_convert_type(table[3:-1], jnp.float32)
    picks: Any = Pick._make([*table[:3, :, None], *floats[..., None]])  # each [rows, 1]
    scores = jnp.where(ids >= 0, logits, -jnp.inf)
    is_broken = ~(scores < jnp.inf).all(-1, keepdims=True)
    if history:
        scores = _filtered(_adjusted(scores, picks, history), picks)
    scores += picks.temperature * _gumbel(ids, picks.low_key, picks.high_key)
    best = lax.pmax(jnp.where(is_broken, jnp.inf, scores.max(-1, keepdims=True)), RANKS)
    tokens = lax.pmin(jnp.where(scores == best, ids, 2**31 - 1).min(-1, keepdims=True), RANKS)  # of equals, the lowest
    tokens = jnp.where(jnp.isfinite(best), tokens, -1)
    if history:
        drawn = 2 * ((ids == tokens) & (picks.slot >= 0)).astype(jnp.int32)
        history = history | {"marks": history["marks"].at[jnp.maximum(picks.slot[:, 0], 0)].add(drawn, mode="clip")}
    is_for = table[-1][:, None] == np.arange(len(sampled))  # [rows, the step's outputs]
    return jnp.where(is_for.any(0), jnp.where(is_for, tokens, 0).sum(0), sampled), history


def _adjusted(scores: jax.Array, picks: Any, history: dict[str, jax.Array]) -> jax.Array:
    biases, marks = (
        jnp.where(picks.slot >= 0, jnp.take(history[table], picks.slot[:, 0], 0, mode="clip"), 0)
        for table in ("biases", "marks")
    )
    scores, repetition, counts = scores + biases, picks.repetition_penalty, marks >> 1
    scores = jnp.where(marks > 0, jnp.where(scores > 0, scores / repetition, scores * repetition), scores)
    adjusted: jax.Array = scores - jnp.where(counts > 0, picks.presence_penalty + picks.frequency_penalty * counts, 0)
    return adjusted


def _filtered(scores: jax.Array, picks: Any) -> jax.Array:
    peak = lax.pmax(scores.max(-1, keepdims=True), RANKS)
    bits = lax.bitcast_convert_type(jnp.where(scores == 0, 0, scores), jnp.uint32)
    keys = jnp.where(bits >> 31 == 1, ~bits, bits | np.uint32(1 << 31))  # they compare as the scores do
    is_kept = keys >= _floor(keys, jnp.ones_like(scores), picks.top_k)
    masses = jnp.where(is_kept, jnp.exp((scores - peak) / jnp.maximum(picks.temperature, 1e-30)), 0)
    is_kept &= keys >= _floor(keys, masses, picks.top_p * lax.psum(masses.sum(-1, keepdims=True), RANKS))
    return jnp.where(is_kept & (scores >= peak - picks.reach), scores, -jnp.inf)


def _floor(keys: jax.Array, weights: jax.Array, needed: jax.Array) -> jax.Array:
    """The highest key such that those from it on weigh what is needed, found a bit at a time."""

    def raised(floor: jax.Array, bit: jax.Array) -> tuple[jax.Array, None]:
        weight = lax.psum(jnp.where(keys >= floor | bit, weights, 0).sum(-1, keepdims=True), RANKS)
        return jnp.where(weight >= needed, floor | bit, floor), None

    bits = jnp.array([1 << shift for shift in reversed(range(32))], jnp.uint32)
    return lax.scan(raised, jnp.zeros(needed.shape, jnp.uint32), bits)[0]


def _gumbel(ids: jax.Array, *key: jax.Array) -> jax.Array:
    """That of `engine/sampling/noise.py`."""
    bits = ids.astype(jnp.uint32)
    for word in key:
        bits ^= lax.bitcast_convert_type(word, jnp.uint32)
        bits = (bits ^ bits >> 16) * np.uint32(0x85EBCA6B)
        bits = (bits ^ bits >> 13) * np.uint32(0xC2B2AE35)
        bits ^= bits >> 16
    # The winners' uniform values lie near 1, where float32 is coarse. Their distance from 1 is not.
    uniform, rest = ((each.astype(jnp.float32) + 0.5) * 2.0**-32 for each in (bits, ~bits))
    return -jnp.log(-jnp.where(rest < 0.5, jnp.log1p(-rest), jnp.log(uniform)))
