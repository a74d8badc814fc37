"""What DeepSpeed's AutoTP writes to `save_mp_checkpoint_path`: each rank's pieces, with no word on how they join."""

import copy
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from shardwise.checkpoint.index_paths import find_listed
from shardwise.checkpoint.source import ModelSource
from shardwise.errors import ShardwiseError, check_integer, explained
from shardwise.tensors.sources import ListedTensor, same_values
from shardwise.tensors.stored import StoredTensor
from shardwise.tensors.views import Joined, ListedView

LISTING = "ds_inference_config.json"

_INJECTED = re.compile(r"\.(attn_qkvw|attn_qw|attn_ow|inter_w|output_w)$")
# DeepSpeed cuts these plainly. It reorders others, in ways that depend on the family and on its version.
_PLAIN = {f"{part}_proj" for part in ("q", "k", "v", "o", "out", "gate", "up", "down")}
_PLAIN |= {"w1", "w2", "w3", "fc1", "fc2", "fc_in", "fc_out", "lm_head", "embed_out"}
# These families keep each head's query, key and value together, so the fused tensor is cut plainly too.
_PLAIN_BY_FAMILY = dict.fromkeys(["bloom", "gpt_neox"], ("query_key_value", "dense", "dense_h_to_4h", "dense_4h_to_h"))
_USE_ORIGINAL = "Use the model that it was made from."


def list_tensors(source: ModelSource, listing: Mapping[str, Any], config: Any) -> dict[str, ListedTensor]:
    if listing.get("dtype") == "int8":
        raise ShardwiseError(f"{source.name} was saved with DeepSpeed's kernel injection in int8. {_USE_ORIGINAL}")
    if (kind := listing.get("parallelization")) != "tp":
        raise ShardwiseError(f"The {LISTING} of {source.name} has the parallelization {kind!r}. Only 'tp' is read.")
    with explained(f"The {LISTING} of {source.name} has no valid entry for its files"):
        shared, split = (list(listing["checkpoints"][key]) for key in ("non_tp", "tp"))
    ranks = check_integer(f"The tp_size in {LISTING}", listing.get("tp_size"), 1)
    pieces = _pieces_by_rank(source, split)
    if injected := next(filter(_INJECTED.search, pieces), None):
        raise ShardwiseError(f"{source.name} was saved with kernel injection (it holds {injected}). {_USE_ORIGINAL}")
    tensors: dict[str, ListedTensor] = {name: each for file in shared for name, each in _list(source, file).items()}
    shapes, plain = _whole_shapes(config), {*_PLAIN, *_PLAIN_BY_FAMILY.get(config.model_type, ())}
    for name, by_rank in pieces.items():
        if sorted(by_rank) != list(range(ranks)):
            raise ShardwiseError(
                f"{source.name} has {name} of the ranks {sorted(by_rank)}, but a tp_size of {ranks}. Copy it again."
            )
        tensors[name] = _joined(name, [by_rank[rank] for rank in range(ranks)], shapes.get(name), plain)
    return tensors


def _list(source: ModelSource, filename: object) -> dict[str, StoredTensor]:
    from shardwise.checkpoint import torch_file

    path = find_listed(source, LISTING, filename)
    with explained(f"{path} cannot be read"):
        return torch_file.list_tensors(path)


def _pieces_by_rank(source: ModelSource, filenames: Sequence[Any]) -> dict[str, dict[int, StoredTensor]]:
    pieces: dict[str, dict[int, StoredTensor]] = defaultdict(dict)
    for filename in filenames:
        tensors, numbered = _list(source, filename), re.fullmatch(r"tp_(\d+)_\d+\.pt", filename)
        if not numbered:
            raise ShardwiseError(
                f"{LISTING} names {filename}, whose rank is unknown. DeepSpeed writes tp_RANK_PART.pt."
            )
        for name, tensor in tensors.items():
            pieces[name][int(numbered[1])] = tensor
    return pieces


def _whole_shapes(config: Any) -> dict[str, tuple[int, ...]]:
    """Under the names of the model's parameters, and under those that earlier versions of transformers had."""
    import torch
    import transformers
    from transformers.core_model_loading import revert_weight_conversion

    with explained("The config makes no model, so the pieces from DeepSpeed cannot be joined"), torch.device("meta"):
        named = getattr(transformers, next(iter(config.architectures or []), ""), None)
        model_class: Any = named or transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
        model = model_class._from_config(copy.deepcopy(config))
        state = revert_weight_conversion(model, model.state_dict()) | model.state_dict()
    return {name: tuple(tensor.shape) for name, tensor in state.items()}


def _joined(name: str, pieces: Sequence[StoredTensor], shape: tuple[int, ...] | None, plain: set[str]) -> ListedTensor:
    first, shapes = pieces[0], [list(piece.shape) for piece in pieces]
    if shape is None or all(piece.shape == shape for piece in pieces):
        if all(same_values(first, other) for other in pieces[1:]):
            return first
        why = "the config has no such tensor" if shape is None else "each is whole"
        raise ShardwiseError(f"The ranks in {first.path.parent} differ in {name}, though {why}. Check the config.")
    for axis, size in enumerate(shape):
        others = [*shape[:axis], *shape[axis + 1 :]]
        fit = all(len(each) == len(shape) and each[:axis] + each[axis + 1 :] == others for each in shapes)
        if fit and sum(each[axis] for each in shapes) == size and len({piece.dtype for piece in pieces}) == 1:
            if name.rpartition(".")[0].rpartition(".")[2] not in plain:
                raise ShardwiseError(
                    f"{name} in {first.path.parent} cannot be joined: DeepSpeed may have reordered it, as it does "
                    f"fused tensors. {_USE_ORIGINAL}"
                )
            return ListedView(Joined(tuple(pieces), axis), first.path, first.dtype)
    raise ShardwiseError(
        f"The pieces of {name} in {first.path.parent} have the shapes {shapes}, which don't add up to the "
        f"config's {list(shape)}. Check the config."
    )
