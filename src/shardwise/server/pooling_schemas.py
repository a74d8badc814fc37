"""The bodies of requests for embeddings, scores and classes. A field that is not listed here is refused by name."""

from dataclasses import fields
from threading import Event
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from shardwise.frontend.pooling.call_options import CallOptions
from shardwise.server import limits
from shardwise.server.body_types import Strict
from shardwise.server.schemas import ModelRequest, Several, Texts

_Strings = str | Annotated[list[str], Several]
_Pair = Annotated[list[str], Field(min_length=2, max_length=2, fail_fast=True)]
# vLLM has named the two sides of a score in several ways.
_SIDES = {"text_1": "queries", "data_1": "queries", "text_2": "documents", "data_2": "documents", "items": "documents"}


class PoolingRequest(ModelRequest):
    prompt_name: str | None = None
    instruction: str | None = None
    truncate: bool | None = None
    truncate_prompt_tokens: Annotated[int, Field(ge=1)] | Literal[-1] | None = None

    def call_options(self, cancelled: Event) -> CallOptions:
        given = {
            name: getattr(self, name) for name in {each.name for each in fields(CallOptions)} & self.model_fields_set
        }
        return CallOptions(**given, most_tokens=limits.PROMPT_TOKENS, cancelled=cancelled)


class EmbeddingRequest(PoolingRequest):
    input: Texts
    input_type: (
        Literal["query", "document", "passage", "search_query", "search_document", "classification", "clustering"]
        | None
    ) = None
    dimensions: int | None = Field(None, ge=1)
    encoding_format: Literal["float", "base64"] = "float"


class Document(Strict):
    text: str


class RerankRequest(PoolingRequest):
    query: str = Field(min_length=1)
    documents: Annotated[list[str | Document], Field(max_length=limits.PROMPTS, fail_fast=True)]
    top_n: int = Field(0, ge=0)  # as in vLLM, 0 is all
    return_documents: bool | None = None
    max_tokens_per_doc: int | None = Field(None, ge=1)
    rank_fields: Annotated[list[Literal["text"]], Field(fail_fast=True)] | None = None
    use_activation: bool = True

    @property
    def texts(self) -> list[str]:
        return [each if isinstance(each, str) else each.text for each in self.documents]


class ScoreRequest(PoolingRequest):
    ALIASES: ClassVar = _SIDES

    queries: _Strings
    documents: _Strings
    max_tokens_per_doc: int | None = Field(None, ge=1)
    use_activation: bool = True
    encoding_format: Literal["float"] = "float"


class ClassifyRequest(PoolingRequest):
    input: Texts | Annotated[list[_Pair], Several]
    use_activation: bool = True
