"""The kinds of model that the server holds, and how each is loaded."""

from collections.abc import Mapping
from typing import Any

from shardwise.errors import InvalidArgument
from shardwise.frontend.llm import LLM
from shardwise.server.embedder import Embedder, is_embedding_model
from shardwise.server.generator import Generator
from shardwise.server.model_entry import ModelEntry

Model = Generator | Embedder  # each has `ranks`, `max_context`, `check_open` and `close`


def kind_of(entry: ModelEntry) -> type[Model]:
    """Without loading it."""
    return Embedder if is_embedding_model(entry.model, entry.options) else Generator


def load_model(entry: ModelEntry, options: Mapping[str, Any]) -> Model:
    """`options` are the entry's, with what the server adds."""
    if entry.adapters and kind_of(entry) is not Generator:
        raise InvalidArgument(f"{entry.name} generates no text, so it cannot have adapters. Merge one, with adapter.")
    if kind_of(entry) is Embedder:
        return Embedder(entry.model, **options)
    return Generator(LLM(entry.model, **options), entry.chat_template)
