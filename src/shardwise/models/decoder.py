"""The decoder, written once against a back end's operations. This is one rank's part of it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import reduce

from shardwise.backends.interface import Attention, Matrix, Mlp, Norm, Operations, Projection, Rows
from shardwise.models.spec import Residual


@dataclass(frozen=True)
class Layer:
    residual: Residual
    attention_norm: Norm
    qkv: tuple[Projection, ...]  # one, unless they are quantized in different ways
    attention: Attention
    output: Projection
    mlp_norm: Norm
    mlps: tuple[Mlp, ...]
    router: Projection | None
    experts_per_token: int
    renormalize_experts: bool
    output_norms: tuple[Norm, ...]  # none, or those of attention and the MLP
    shares_routes: bool = False  # the router is zeros on all ranks but one

    def forward(self, ops: Operations, x: Rows, last: bool) -> Rows:
        normed = x if self.residual == "post_norm" else ops.norm(x, self.attention_norm)
        return self.forward_from(ops, normed if self.residual == "from_norm" else x, normed, last)

    def forward_from(self, ops: Operations, x: Rows, normed: Rows, last: bool) -> Rows:
        """`normed` is the input of attention."""
        qkv = reduce(ops.join, [ops.linear(normed, each) for each in self.qkv])
        mixed = ops.attend(qkv, self.attention)  # [tokens, own heads * head_dim]
        if last:  # the cache is complete, so other tokens have no further effect
            x, mixed = ops.keep_outputs(x), ops.keep_outputs(mixed)
        attended = ops.linear(mixed, self.output)  # a partial sum, like the MLP's result
        if self.residual == "parallel":
            return ops.add(x, ops.reduce(ops.add(attended, self._mlp(ops, ops.norm(x, self.mlp_norm)))))
        x = ops.add(x, self._whole(ops, attended, 0))
        if self.residual == "post_norm":
            x = ops.norm(x, self.attention_norm)
            return ops.norm(ops.add(x, ops.reduce(self._mlp(ops, x))), self.mlp_norm)
        normed = ops.norm(x, self.mlp_norm)
        return ops.add(normed if self.residual == "from_norm" else x, self._whole(ops, self._mlp(ops, normed), 1))

    def _whole(self, ops: Operations, partial: Rows, block: int) -> Rows:
        result = ops.reduce(partial)
        return ops.norm(result, self.output_norms[block]) if self.output_norms else result

    def _mlp(self, ops: Operations, x: Rows) -> Rows:
        if self.router:
            scores = ops.linear(x, self.router)
            scores = ops.reduce(scores) if self.shares_routes else scores
            return ops.experts(x, scores, self.mlps, self.experts_per_token, self.renormalize_experts)
        return ops.linear(ops.linear(x, self.mlps[0].up), self.mlps[0].down)


@dataclass(frozen=True)
class Table:
    matrix: Matrix
    first: int  # the token id or position of this rank's first row


@dataclass(frozen=True)
class Entry:
    words: Table
    scale: float
    width: int
    positions: Table | None
    project_in: Projection | None
    norm: Norm | None

    def forward(self, ops: Operations) -> Rows:
        x = ops.embed(self.words.matrix, self.words.first, scale=self.scale)
        x = ops.add(x, ops.given(self.width))  # prompt embeddings, which only one rank is given
        if self.project_in:
            x = ops.linear(x, self.project_in)
        if self.positions:
            x = ops.add(x, ops.embed(self.positions.matrix, self.positions.first, by_position=True))
        x = ops.reduce(x)  # [tokens, hidden], the same on every rank from here on
        if self.norm:
            x = ops.norm(x, self.norm)
        ops.capture(x)
        return x


@dataclass(frozen=True)
class Exit:
    norm: Norm | None
    project_out: Projection | None
    head: Projection


@dataclass(frozen=True)
class Decoder:
    """Or one stage of it. A stage with no entry is given its rows, and one with no exit shares them."""

    hidden: int
    entry: Entry | None
    layers: tuple[Layer, ...]
    exit: Exit | None
    # The features for an EAGLE-3 head are the sum of these, each of the state after so many layers.
    taps: Mapping[int, Projection] = field(default_factory=dict)
    shares_last_state: bool = False  # after the final norm: the features for an EAGLE 1 or 2 head

    def forward(self, ops: Operations) -> Rows:
        """Logits, [outputs, own vocabulary]. Captures the input of the model's first layer and the output of each."""
        x = self.entry.forward(ops) if self.entry else ops.given(self.hidden)
        tapped = [ops.linear(x, self.taps[0])] if 0 in self.taps else []
        needs_all_tokens = self.exit is None or self.shares_last_state or len(self.layers) in self.taps
        for done, layer in enumerate(self.layers, 1):
            x = layer.forward(ops, x, last=done == len(self.layers) and not needs_all_tokens)
            ops.capture(x)
            if done in self.taps:
                tapped.append(ops.linear(x, self.taps[done]))
        if self.exit is None:
            ops.share(x)
            return ops.keep_outputs(x)
        if tapped:
            ops.share(reduce(ops.add, tapped))
        if self.exit.norm:
            x = ops.norm(x, self.exit.norm)
        if self.shares_last_state:
            ops.share(x)
        if needs_all_tokens:
            x = ops.keep_outputs(x)
        if self.exit.project_out:
            x = ops.linear(x, self.exit.project_out)
        return ops.linear(x, self.exit.head)
