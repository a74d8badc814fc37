"""Anthropic's Messages API."""

from functools import partial

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse

from shardwise.server.bodies import JsonRoute, in_thread
from shardwise.server.chat import ChatInput
from shardwise.server.generator import Generator
from shardwise.server.lease import lease_model
from shardwise.server.messages.request import CountRequest, MessagesRequest
from shardwise.server.messages.writer import read_messages
from shardwise.server.replies import generate

router = APIRouter(route_class=JsonRoute)


@router.post("/v1/messages")
async def messages(body: MessagesRequest, http: Request) -> Response:
    return await generate(http, body.model, partial(read_messages, body))


@router.post("/v1/messages/count_tokens")
async def count_tokens(body: CountRequest, http: Request) -> Response:
    lease = await lease_model(http, body.model, Generator, "text")
    return JSONResponse(
        {"input_tokens": await in_thread(lambda: ChatInput(lease.model, body.as_chat()).count_tokens())}
    )
