"""One rank's shard of an EAGLE head or an MTP layer, which drafts from the model's features and the last token."""

from dataclasses import dataclass

from shardwise.backends.interface import Norm, Operations, Projection, Rows
from shardwise.models.decoder import Exit, Layer, Table, apply_norms


@dataclass(frozen=True)
class EagleHead:
    tokens: Table
    hidden: int
    fusion: Projection | None  # EAGLE 1 and 2, and MTP: of the embedding and the features
    feature_norm: Norm | None  # MTP, and EAGLE-3, whose first layer attends from both
    embedding_norm: Norm | None  # MTP
    is_residual_normed: bool
    layers: tuple[Layer, ...]
    exit: Exit

    def forward(self, ops: Operations) -> Rows:
        """Logits, [outputs, own rows of the head]. It is given features, and shares those that it expects next."""
        embedded, x = ops.reduce(ops.embed(self.tokens.matrix, self.tokens.first)), ops.given(self.hidden)
        if self.embedding_norm:
            return self._predict(ops, ops.norm(embedded, self.embedding_norm), x)
        first, *others = self.layers
        if self.feature_norm:
            normed = ops.norm(x, self.feature_norm)
            attending = ops.join(ops.norm(embedded, first.norms[0]), normed)
            x = normed if self.is_residual_normed else x
        else:
            assert self.fusion
            x = attending = ops.linear(ops.join(embedded, x), self.fusion)
        x = first.forward_from(ops, x, attending, last=False)
        for layer in others:
            x = layer.forward(ops, x, last=False)
        ops.share(x)
        return self.exit.logits(ops, apply_norms(ops, ops.keep_outputs(x), self.exit.norm))

    def _predict(self, ops: Operations, embedded: Rows, features: Rows) -> Rows:
        """Like the model, an MTP layer shares its state after the final norm."""
        assert self.fusion
        x = ops.linear(ops.join(embedded, apply_norms(ops, features, self.feature_norm)), self.fusion)
        for layer in self.layers:
            x = layer.forward(ops, x, last=False)
        ops.share(x := apply_norms(ops, x, self.exit.norm))
        return self.exit.logits(ops, ops.keep_outputs(x))
