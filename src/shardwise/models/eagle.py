"""One rank's shard of an EAGLE head, which drafts a token from the model's features and the token before it."""

from dataclasses import dataclass

from shardwise.backends.interface import Norm, Operations, Projection, Rows
from shardwise.models.decoder import Exit, Layer, Table, apply_norms


@dataclass(frozen=True)
class EagleHead:
    tokens: Table
    hidden: int
    fusion: Projection | None  # EAGLE 1 and 2: of the embedding and the features
    feature_norm: Norm | None  # EAGLE-3, whose first layer attends from both
    is_residual_normed: bool
    layers: tuple[Layer, ...]
    exit: Exit

    def forward(self, ops: Operations) -> Rows:
        """Logits, [outputs, own rows of the head]. It is given features, and shares those that it expects next."""
        embedded, x = ops.reduce(ops.embed(self.tokens.matrix, self.tokens.first)), ops.given(self.hidden)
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
