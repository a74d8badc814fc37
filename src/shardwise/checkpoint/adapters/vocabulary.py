"""Adapters that were trained after `resize_token_embeddings`."""

from contextlib import suppress
from dataclasses import replace

from shardwise.checkpoint.adapters.base_model import Adaptable
from shardwise.checkpoint.adapters.files import Adapter
from shardwise.checkpoint.adapters.merged import MeanRows
from shardwise.checkpoint.names import some_of
from shardwise.checkpoint.source import ModelSource
from shardwise.errors import ShardwiseError
from shardwise.logger import warn
from shardwise.tensors.sources import TensorSource
from shardwise.tensors.views import Joined, Window


def with_vocabulary_of(adapter: Adapter, model: Adaptable) -> Adaptable:
    """The model with as many tokens as it had in training."""
    if (stated := model.vocabulary) is None:
        return model
    if (size := _saved_size(adapter, model) or _tokens_in_use(adapter, stated)) == stated:
        return model
    saved = {tied for name in adapter.replacements for tied in model.tied_to(model.our_name(name))}
    if size > stated and (unsaved := [name for name in model.by_token if name not in saved]):
        fault = f"The adapter {adapter.name} has {size - stated} added tokens, but lacks {some_of(unsaved)}."
        if _tokens_in_use(adapter, stated) == stated:
            raise ShardwiseError(f"{fault} Save it with save_embedding_layers=True, or with its tokenizer.")
        warn(f"{fault} As in PEFT, their rows start from the mean of the others.")
    tensors = dict(model.tensors)
    for name in model.by_token:
        tensors |= dict.fromkeys(model.tied_to(name), _resized(model.tensors[name], size))
    return replace(model, tensors=tensors)


def _resized(table: TensorSource, rows: int) -> TensorSource:
    if rows <= table.shape[0]:
        return Window(table, 0, range(rows))
    return Joined((table, MeanRows(table, rows - table.shape[0])), 0)


def _saved_size(adapter: Adapter, model: Adaptable) -> int | None:
    for name, tensor in adapter.named_tensors.items():
        module, _, part = name.partition(".lora_")
        if model.our_name(f"{module}.weight" if part else name) in model.by_token and tensor.shape:
            if part in ("", "B.weight"):
                return tensor.shape[0]
            if part == "embedding_A":
                return tensor.shape[-1]
    return None


def _tokens_in_use(adapter: Adapter, stated: int) -> int:
    indices = adapter.config.get("trainable_token_indices") or adapter.config.get("token_indices") or []
    if isinstance(indices, dict):
        indices = [index for each in indices.values() for index in each]
    source = adapter.source
    own = _count_tokens(source) if source.tokenizer_source is source else 0
    has_added = own > stated and own > _count_tokens(source.whole)  # Gemma 3's tokenizer always outgrows its table
    return max([own if has_added else stated, *(index + 1 for index in indices)])


def _count_tokens(source: ModelSource) -> int:
    with suppress(ShardwiseError):  # the user may have chosen another tokenizer
        return len(source.read_tokenizer() or ())
    return 0
