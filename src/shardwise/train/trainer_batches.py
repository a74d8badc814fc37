"""Running one process's batch on several replicas, and putting its loss and predictions together again."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map, tree_map_only

from shardwise.collectives.batches import count_rows, part_of, row_counts
from shardwise.collectives.group import gather
from shardwise.collectives.mesh import Mesh
from shardwise.errors import InvalidArgument
from shardwise.train.losses import Counting

Batch = Mapping[str, Any]
Loss = Callable[[dict[str, Any], Any], Tensor]  # of a batch and its num_items_in_batch
Prediction = tuple[Any, Any, Any]  # loss, logits and labels


class CountingMeans(Counting):
    def divisor(self, otherwise: float) -> float:
        """What the loss was divided by, which with class weights is not the number of labels."""
        return otherwise if self._count is None else float(self._count)

    def _note(self, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("reduction", "mean") != "mean":
            return NotImplemented
        if kwargs.get("weight") is not None:  # a user's loss, which replaces the one that the model has computed
            self._count = None
        return super()._note(*args, **kwargs)


@dataclass
class Divider:
    """Every rank calls its methods with the same whole batch."""

    mesh: Mesh
    shifts_labels: bool
    by_rows: bool = False  # whether the loss is a mean over rows, however many labels each has

    def share_of_loss(self, loss_of: Loss, batch: Batch, items: Any) -> tuple[Tensor, float]:
        """This replica's term of the batch's loss, and the sum of the terms."""
        if self.mesh.dp == 1:
            loss = loss_of(dict(batch), items)
            return loss, loss.item()
        part, is_real = self._own_part(batch)
        own = self.labels_in(part)
        # A model may divide by `items` or ignore it. With this part of it, the same share is right in both cases.
        if items is not None and own:
            items = items * (own / self.labels_in(batch))
        with CountingMeans() as counting:
            loss = loss_of(dict(part), items)  # a copy, since it may take the labels out
        count = self._weight(part, counting) * is_real
        losses, counts = zip(*gather(self.mesh._replicas.group, (loss.item(), count)), strict=True)
        return loss * (count and count / sum(counts)), mean(losses, counts) if any(counts) else losses[0]

    def predict(self, step: Callable[[dict[str, Any]], Prediction], batch: Batch) -> Prediction:
        if self.mesh.dp == 1:
            return step(dict(batch))
        part, is_real = self._own_part(batch)
        with CountingMeans() as counting:
            prediction = step(dict(part))
        own = self._weight(part, counting), tree_map_only(Tensor, Tensor.cpu, prediction)
        counts, predictions = zip(*filter(None, gather(self.mesh._replicas.group, is_real and own)), strict=True)

        def join(*parts: Any) -> Any:
            if not isinstance(parts[0], Tensor):
                return parts[0]
            return torch.cat(parts) if parts[0].ndim else torch.tensor(mean(list(map(float, parts)), counts))

        joined: Prediction = tree_map(join, *predictions)
        return joined

    def _weight(self, part: Batch, counting: CountingMeans) -> float:
        return count_rows(part) if self.by_rows else counting.divisor(self.labels_in(part))

    def _own_part(self, batch: Batch) -> tuple[dict[str, Any], bool]:
        """A replica that is left without rows repeats another's, since the collectives of ZeRO must pair up."""
        check_equal_rows(batch)
        parts = min(self.mesh.dp, count_rows(batch))
        return part_of(batch, self.mesh.dp_rank % parts, parts), self.mesh.dp_rank < parts

    def labels_in(self, batch: Batch) -> int:
        """As transformers counts num_items_in_batch, or else the rows."""
        labels = batch.get("shift_labels", batch.get("labels"))
        if not isinstance(labels, Tensor):
            return count_rows(batch)
        return int((labels[..., 1:] if self.shifts_labels and "shift_labels" not in batch else labels).ne(-100).sum())


def check_equal_rows(batch: Batch) -> None:
    if len(set((rows := dict(row_counts(batch))).values())) != 1:
        raise InvalidArgument(
            f"The batch's entries have different numbers of rows, {rows}, so replicas cannot divide it. "
            "Use dp=1, or a collator that gives each entry one row per example."
        )


def mean(values: Any, counts: Any) -> float:
    """A mean of nothing is NaN, and has no weight."""
    total = sum(value * count for value, count in zip(values, counts, strict=True) if count)
    return float(total / sum(counts)) if any(counts) else math.nan
