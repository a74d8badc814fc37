"""An adapter on the fast decoder."""

from dataclasses import replace
from functools import partial

from shardwise.checkpoint.adapters.applying import Adaptable, Kind, changed_tensors
from shardwise.checkpoint.adapters.files import Adapter
from shardwise.checkpoint.tensors import ListedTensor
from shardwise.decoder.description import Description
from shardwise.decoder.matching import our_name


def adapted(
    description: Description, tensors: dict[str, ListedTensor], adapter: Adapter | None
) -> tuple[Description, dict[str, ListedTensor]]:
    """An adapter that changes a tied table in only one of its uses unties it."""
    if adapter is None:
        return description, tensors
    embedding, head = description.embedding, description.head.weight
    tensors = tensors | {head: tensors[description.head_weight]}
    kinds: dict[str, Kind] = {name: "linear" for name, each in tensors.items() if len(each.shape) == 2}
    kinds |= dict.fromkeys(description.transposed_weights, "transposed")
    kinds |= {name: "table" for name in (embedding, description.position_table) if name}
    ties = [(embedding, head)] if description.tied else []
    tensors |= changed_tensors(adapter, Adaptable(tensors, kinds, ties, partial(our_name, description)))
    is_tied = description.tied and tensors[head] is tensors[embedding]
    if is_tied:
        del tensors[head]
    return replace(description, tied=is_tied), tensors
