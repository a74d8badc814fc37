"""The kinds of model that the server holds, and how each is loaded."""

from collections.abc import Mapping
from typing import Any

from shardwise.config import Options
from shardwise.errors import InvalidArgument
from shardwise.frontend.llm import LLM
from shardwise.frontend.pooling.classifier import Classifier
from shardwise.frontend.pooling.embedder import Embedder
from shardwise.frontend.speech.transcriber import Transcriber
from shardwise.frontend.tasks import task_of
from shardwise.planning.sources import adapted_source
from shardwise.server.generator import Generator
from shardwise.server.model_entry import ModelEntry

Model = Generator | Embedder | Classifier | Transcriber  # each has `ranks`, `max_context`, `check_open` and `close`
_KINDS: dict[str, type[Embedder | Classifier | Transcriber]] = {
    "embed": Embedder,
    "score": Classifier,
    "classify": Classifier,
    "transcribe": Transcriber,
}


def kind_of(entry: ModelEntry) -> type[Model]:
    """Without loading it."""
    return _KINDS.get(_task(entry), Generator)


def load_model(entry: ModelEntry, options: Mapping[str, Any]) -> Model:
    """`options` are the entry's, with what the server adds."""
    if entry.adapters and kind_of(entry) is not Generator:
        raise InvalidArgument(f"{entry.name} generates no text, so it cannot have adapters. Merge one, with adapter.")
    if kind := _KINDS.get(_task(entry)):
        return kind(entry.model, **options)
    return Generator(LLM(entry.model, **options), entry.chat_template)


def _task(entry: ModelEntry) -> str:
    options = Options(**entry.options)
    return task_of(adapted_source(entry.model, options), options)
