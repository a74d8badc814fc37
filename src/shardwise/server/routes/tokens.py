"""/tokenize and /detokenize, in the shapes of both vLLM and llama.cpp."""

from typing import Annotated, Any, ClassVar

from fastapi import APIRouter, Request, Response
from pydantic import Field

from shardwise.server import limits
from shardwise.server.api_error import ApiError
from shardwise.server.bodies import JsonRoute, in_thread, large_json
from shardwise.server.chat import ChatInput
from shardwise.server.generator import Generator
from shardwise.server.lease import lease_model
from shardwise.server.schemas import ChatRequest, Message, ModelRequest

router = APIRouter(route_class=JsonRoute)


class TokenizeRequest(ChatRequest):
    """It takes a chat request's fields, so that a client can count the very body that it will send."""

    ALIASES: ClassVar = ChatRequest.ALIASES | {"add_special": "add_special_tokens"}
    NEUTRAL: ClassVar = ChatRequest.NEUTRAL | {"parse_special": (True,)}

    messages: Annotated[list[Message], Field(max_length=limits.MESSAGES, fail_fast=True)] = Field(default_factory=list)
    prompt: str | None = None
    content: str | None = None  # llama.cpp's, which gets no special tokens by default
    return_token_strs: bool = False
    with_pieces: bool = False


class DetokenizeRequest(ModelRequest):
    tokens: Annotated[list[int], Field(max_length=limits.PROMPT_TOKENS, fail_fast=True)]
    skip_special_tokens: bool = False


@router.post("/tokenize")
async def tokenize(body: TokenizeRequest, http: Request) -> Response:
    lease = await lease_model(http, body.model, Generator, "tokens")
    return await in_thread(lambda: large_json(_tokenized(lease.model, body)))


@router.post("/detokenize")
async def detokenize(body: DetokenizeRequest, http: Request) -> Response:
    lease = await lease_model(http, body.model, Generator, "tokens")
    text = await in_thread(lambda: lease.model.detokenize(body.tokens, body.skip_special_tokens))
    return await in_thread(lambda: large_json({"prompt": text, "content": text}))


def _tokenized(generator: Generator, request: TokenizeRequest) -> dict[str, Any]:
    texts = {name: text for name in ("prompt", "content") if (text := getattr(request, name)) is not None}
    if len(texts) + bool(request.messages) != 1:
        raise ApiError(400, "Give one of prompt, content and messages.", "prompt")
    if request.messages:
        ids = ChatInput(generator, request).uncut_ids()
    else:
        [(name, text)], adds = texts.items(), request.add_special_tokens
        ids = generator.tokenize(text, name, name == "prompt" if adds is None else adds)
    tokens = [{"id": each, "piece": _piece(generator.bytes_of(each))} for each in ids] if request.with_pieces else ids
    names = generator.names_of(ids) if request.return_token_strs else None
    return {"count": len(ids), "max_model_len": generator.max_context, "tokens": tokens, "token_strs": names}


def _piece(raw: bytes) -> str | list[int]:
    try:
        return raw.decode()
    except UnicodeDecodeError:
        return list(raw)
