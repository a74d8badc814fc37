"""The decoder, written once against a backend's operations. This is one rank's shard of it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import reduce

from shardwise.backends.interface import Matrix, Norm, Operations, Projection, Rows
from shardwise.models.deepstack import Given
from shardwise.models.layers.interface import Branches, FeedForward, Mixer
from shardwise.models.layers.per_layer_embeddings import EmbeddingGate
from shardwise.models.spec import Residual
from shardwise.sharding.ranges import scaled

_MIXER, _FEED_FORWARD = 0, -1  # among a layer's norms, also where it has only one of the two


def apply_scale(ops: Operations, x: Rows, factor: float) -> Rows:
    return x if factor == 1 else ops.scale(x, factor)


def apply_norms(ops: Operations, x: Rows, *norms: Norm | None) -> Rows:
    return reduce(ops.norm, filter(None, norms), x)


@dataclass(frozen=True)
class Layer:
    residual: Residual
    mixer: Mixer | None
    feed_forward: FeedForward | Branches | None
    norms: tuple[Norm, ...]
    output_norms: tuple[Norm, ...] = ()
    residual_scale: float = 1.0
    embedding_gate: EmbeddingGate | None = None
    scalar: float = 1.0  # of its output
    only_reads: bool = False  # it keeps nothing of a token, and its cache is an earlier layer's

    def forward(self, ops: Operations, x: Rows, last: bool) -> Rows:
        """In the `last` layer, only the tokens that get logits go on once the cache is complete."""
        if self.mixer is None:
            return self._feed(ops, ops.keep_outputs(x) if last else x)
        return self.forward_from(ops, *self._enter(ops, x, _MIXER), last)

    def forward_from(self, ops: Operations, x: Rows, normed: Rows, last: bool) -> Rows:
        """`normed` is the input of the mixer."""
        assert self.mixer
        mixed = self.mixer.mix(ops, normed)
        if last:
            x, mixed = ops.keep_outputs(x), ops.keep_outputs(mixed)
        partial = ops.linear(mixed, self.mixer.output)
        if self.residual == "parallel" and self.feed_forward:
            assert not isinstance(self.feed_forward, Branches)
            fed = self.feed_forward.forward(ops, ops.norm(x, self.norms[_FEED_FORWARD]))
            return self._leave(ops, x, ops.add(partial, fed), _FEED_FORWARD)
        return self._feed(ops, self._leave(ops, x, partial, _MIXER))

    def finish(self, ops: Operations, x: Rows, embeddings: Rows, index: int) -> Rows:
        """`embeddings` has those of the stage's layers side by side, if the model has any."""
        if gate := self.embedding_gate:
            x = gate.forward(ops, x, ops.columns(embeddings, scaled(range(index, index + 1), gate.width)))
        return apply_scale(ops, x, self.scalar)

    def _feed(self, ops: Operations, x: Rows) -> Rows:
        if self.feed_forward is None:
            return x
        x, normed = self._enter(ops, x, _FEED_FORWARD)
        if isinstance(self.feed_forward, Branches):
            return ops.add(x, ops.norm(self.feed_forward.total(ops, x, normed), self.output_norms[_FEED_FORWARD]))
        return self._leave(ops, x, self.feed_forward.forward(ops, normed), _FEED_FORWARD)

    def _enter(self, ops: Operations, x: Rows, sublayer: int) -> tuple[Rows, Rows]:
        """The residual stream, and the sublayer's input."""
        normed = x if self.residual == "post_norm" else ops.norm(x, self.norms[sublayer])
        return normed if self.residual == "from_norm" else x, normed

    def _leave(self, ops: Operations, x: Rows, partial: Rows, sublayer: int) -> Rows:
        output_norm = self.output_norms[sublayer] if self.output_norms else None
        x = ops.add(x, apply_scale(ops, apply_norms(ops, ops.reduce(partial), output_norm), self.residual_scale))
        return ops.norm(x, self.norms[sublayer]) if self.residual == "post_norm" else x


@dataclass(frozen=True)
class Table:
    matrix: Matrix
    first: int  # the token id or position of this rank's first row


@dataclass(frozen=True)
class Entry:
    tokens: Table
    scale: float
    given: Given
    positions: Table | None
    project_in: Projection | None
    norm: Norm | None
    input_scale: float

    def forward(self, ops: Operations) -> Rows:
        x = ops.embed(self.tokens.matrix, self.tokens.first, scale=self.scale)
        x = ops.add(x, self.given.read(ops))  # prompt embeddings and images, which only one rank is given
        if self.project_in:
            x = ops.linear(x, self.project_in)
        if self.positions:
            x = ops.add(x, ops.embed(self.positions.matrix, self.positions.first, by_position=True))
        x = ops.reduce(x)  # [tokens, hidden], the same on every rank from here on
        x = apply_scale(ops, apply_norms(ops, x, self.norm), self.input_scale)
        ops.capture(x)
        return x


@dataclass(frozen=True)
class Exit:
    norm: Norm | None
    project_out: Projection | None
    head: Projection
    logit_scale: float = 1.0  # on the head's inputs, which are far fewer than its outputs

    def logits(self, ops: Operations, normed: Rows) -> Rows:
        x = ops.linear(normed, self.project_out) if self.project_out else normed
        return ops.linear(apply_scale(ops, x, self.logit_scale), self.head)


@dataclass(frozen=True)
class Decoder:
    """Or one stage of it. A stage with no entry is given its rows, and one with no exit shares them."""

    given: Given
    entry: Entry | None
    layers: tuple[Layer, ...]
    exit: Exit | None
    # The features for an EAGLE-3 head are the sum of these, each of the state after so many layers.
    taps: Mapping[int, Projection] = field(default_factory=dict)
    shares_last_state: bool = False  # after the final norm: the features for an EAGLE 1 or 2 head
    handed_on: Given | None = None  # the deepstack features of later stages
    ends_with_features: bool = False  # its last layer adds some, which are given for all the tokens
    # From the stage's input, those of its own layers and all later ones. Only the first stage has their table.
    per_layer_embeddings: Callable[[Operations, Rows], Rows] | None = None
    later_embeddings: range = range(0)  # the columns of those that it hands on
    lent_exit: Exit | None = None  # which a first stage holds only for its draft head

    def forward(self, ops: Operations) -> Rows:
        """Logits, [outputs, own vocabulary]. Captures the input of the model's first layer and the output of each."""
        x = self.entry.forward(ops) if self.entry else self.given.read(ops)
        embeddings = self.per_layer_embeddings(ops, x) if self.per_layer_embeddings else None
        tapped = [ops.linear(x, self.taps[0])] if 0 in self.taps else []
        needs_all_tokens = self.exit is None or self.shares_last_state or len(self.layers) in self.taps
        needs_all_tokens |= self.ends_with_features
        last = None if needs_all_tokens else self._layers_with_all_tokens
        for done, layer in enumerate(self.layers, 1):
            x = layer.forward(ops, x, last=done == last)
            if done == last and self.per_layer_embeddings:
                embeddings = ops.keep_outputs(embeddings)
            x = layer.finish(ops, x, embeddings, done - 1)
            ops.capture(x)
            if done in self.taps:
                tapped.append(ops.linear(x, self.taps[done]))
        if self.exit is None:
            if self.later_embeddings:
                x = ops.join(x, ops.columns(embeddings, self.later_embeddings))
            shared = ops.join(x, self.handed_on.read(ops)) if self.handed_on else x
            ops.share(ops.join(shared, reduce(ops.add, tapped)) if tapped else shared)
            return ops.keep_outputs(x)
        if tapped:
            ops.share(reduce(ops.add, tapped))
        x = apply_norms(ops, x, self.exit.norm)
        if self.shares_last_state:
            ops.share(x)
        return self.exit.logits(ops, ops.keep_outputs(x) if needs_all_tokens else x)

    @property
    def _layers_with_all_tokens(self) -> int:
        """The later ones keep nothing of a token, so they can skip those that get no logits."""
        storing = (done for done, layer in enumerate(self.layers, 1) if not layer.only_reads)
        return max(*storing, *(done + 1 for done in self.taps), 1)
