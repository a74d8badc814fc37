"""The model's token embeddings, read from the ranks."""

from dataclasses import replace

from shardwise.checkpoint.adapters.merged import MergedMatrix
from shardwise.models.weight_reader import Ask, tensors_on_ranks
from shardwise.protocol.job import DecoderJob
from shardwise.tensors.sources import TensorSource


def embedding_table(ask: Ask, job: DecoderJob) -> TensorSource:
    """With the change of an `adapter` that runs unmerged, which the ranks' table lacks."""
    name = job.spec.embedding
    plan = replace(job.plan, tensors={name: job.plan.tensors[name]})
    table = tensors_on_ranks(ask, job.spec, plan, job.quant_formats)[name]
    change = next((each.tables.get(name) for each in job.adapters if each.is_always_applied), None)
    if change is None:
        return table
    return change.left if change.replaces else MergedMatrix(table, change.left, change.right, change.scale)
