"""Finding out by trial what a loss is the mean of, which decides each replica's share of it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from shardwise.collectives.batches import count_rows, part_of
from shardwise.errors import InvalidArgument
from shardwise.train.trainer_batches import Batch, CountingMeans, Divider, Loss, check_equal_rows, mean

_ROWS = 4  # in a sample, or up to twice as many


@dataclass
class LossTrial:
    """Every rank calls its methods with the same whole batch."""

    divider: Divider
    left: int = 8  # samples to try, if none tells a mean over rows from one over tokens
    _has_run: bool = False

    def sample_of(self, batch: Batch) -> Batch | None:
        """The rows that differ most in length, if there is something to learn from them."""
        if not self.left or count_rows(batch) < 2:
            return None
        check_equal_rows(batch)
        sample = max(_divided(batch, max(1, count_rows(batch) // _ROWS)), key=self._unevenness)
        return sample if not self._has_run or any(self._unevenness(sample)) else None

    def run(self, loss_of: Loss, sample: Batch, tolerance: float) -> None:
        """Sets the divider's `by_rows`, or refuses a loss that is neither kind of mean of its parts."""

        has_uneven_labels = self._unevenness(sample)[0] > 0
        # Single rows show best how labels are weighed. Otherwise they are avoided, as a loss may squeeze its logits.
        parts = _divided(sample, count_rows(sample) if has_uneven_labels else 2)
        losses, counts = self._measure(loss_of, parts)
        (whole, again), _ = self._measure(loss_of, [sample, sample])
        self.left -= 1
        if whole != again or not any(counts):  # a random loss cannot be checked, nor that of rows without labels
            return
        self._has_run = True
        of_tokens, of_rows = mean(losses, counts), mean(losses, [*map(count_rows, parts)])
        by_tokens, by_rows = (math.inf if math.isnan(each) else abs(each - whole) for each in (of_tokens, of_rows))
        near, far = sorted([by_tokens, by_rows])
        noise = tolerance * max(abs(whole), mean([*map(abs, losses)], counts)) + 1e-6  # terms may cancel
        if near > noise:
            raise InvalidArgument(
                f"The loss of {count_rows(sample)} rows is {whole:.6g}, and that of their parts averages to "
                f"{of_tokens:.6g}. Replicas can divide only a mean over rows, or over the labels that are not -100. "
                "Use dp=1, or such a loss."
            )
        if far > max(noise / 5, 3 * near):
            self.divider.by_rows, self.left = by_rows < by_tokens, 0
        elif has_uneven_labels and all(isinstance(each, Tensor) and each.ndim for each in sample.values()):
            self._tell_from_copies(loss_of, parts, whole)

    def _tell_from_copies(self, loss_of: Loss, rows: list[Batch], whole: float) -> None:
        """A row's copies have the sample's shape, so even in bfloat16 the model rounds it as it did there."""
        copies = [{name: torch.cat([each] * len(rows)) for name, each in row.items()} for row in rows]
        losses, counts = self._measure(loss_of, copies)
        by_tokens, by_rows = (abs(mean(losses, weights) - whole) for weights in (counts, [1] * len(rows)))
        near, far = sorted([by_tokens, by_rows])
        is_rounded = all(torch.tensor(each).bfloat16().item() == each for each in losses)  # a match would be chance
        if not is_rounded and far > 30 * near + 1e-5 * abs(whole):
            self.divider.by_rows, self.left = by_rows < by_tokens, 0

    def _measure(self, loss_of: Loss, parts: Sequence[Batch]) -> tuple[list[float], list[float]]:
        """Each part's loss and what that was divided by, as rank 0 finds them, so that all decide alike."""
        losses, counts = [], []
        for part in parts:
            labels = self.divider.labels_in(part)
            with CountingMeans() as counting:
                losses.append(loss_of(dict(part), torch.tensor(max(labels, 1)) if "labels" in part else None).item())
            counts.append(counting.divisor(labels))
        found: tuple[list[float], list[float]] = self.divider.mesh._from_first((losses, counts))
        return found

    def _unevenness(self, batch: Batch) -> tuple[int, int]:
        labels = [self.divider.labels_in(row) for row in _divided(batch, count_rows(batch))]
        mask = batch.get("attention_mask")
        lengths = [int(row.ne(0).sum()) for row in mask] if isinstance(mask, Tensor) else [0]
        return max(labels) - min(labels), max(lengths) - min(lengths)


def _divided(batch: Batch, parts: int) -> list[Batch]:
    return [part_of(batch, index, parts) for index in range(parts)]
