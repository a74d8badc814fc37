"""Each sequence's loss, without gradients."""

from collections.abc import Sequence

import torch

from shardwise.cli.finetune.micro_batches import MicroBatches
from shardwise.cli.finetune.token_file import Packed
from shardwise.train.packing import Batch, Example


@torch.no_grad()
def summed_losses(batches: MicroBatches, groups: Sequence[Sequence[Packed]]) -> list[list[float]]:
    """The cross-entropy of each sequence of each group. The replicas divide the work, and every rank gets it all."""
    own, replicas, found = batches.own(groups), batches.mesh.dp_group, dict[int, list[float]]()
    # Replicas that shard the weights must make equally many passes.
    spare: Batch = batches.losses.batch([Example(*torch.zeros(2, 2, dtype=torch.long))]) | {"groups": []}
    for batch in own + [spare] * (max(replicas.gather_objects(len(own))) - len(own)):
        losses = iter(batches.losses.by_sequence(batch).tolist())
        found |= {at: [next(losses) for _ in groups[at]] for at in batch["groups"]}
    found = replicas.gather_merged(found)
    return [found[at] for at in range(len(groups))]
