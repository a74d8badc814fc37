"""OpenAI's transcriptions and translations."""

import asyncio
import json
import math
import threading
from collections.abc import AsyncIterator
from typing import Any, Literal
from weakref import WeakKeyDictionary

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from shardwise.errors import ShardwiseError
from shardwise.frontend.speech.transcriber import Job, Segment, Transcriber
from shardwise.server import limits
from shardwise.server.api_error import ApiError
from shardwise.server.event_stream import KEEP_ALIVE, EventStream, spelled
from shardwise.server.forms import read_form
from shardwise.server.lease import lease_model
from shardwise.server.transcription_formats import text_of, transcript

router = APIRouter()
_turns = WeakKeyDictionary[Transcriber, asyncio.Lock]()  # requests wait in order, and take no thread meanwhile


class AudioForm(BaseModel):
    """Every value but the file comes as text. A field that is not listed here is refused by name."""

    model_config = ConfigDict(extra="forbid")

    file: bytes = Field(strict=True)
    model: str | None = None
    language: str = Field("", max_length=64)
    prompt: str = ""
    temperature: float = Field(0, ge=0, le=1)
    response_format: Literal["json", "text", "srt", "verbose_json", "vtt"] = "json"
    timestamp_granularities: list[Literal["segment"]] = Field([], alias="timestamp_granularities[]")
    chunking_strategy: Literal["auto"] = "auto"
    stream: bool = False


_SCHEMA = {"requestBody": {"content": {"multipart/form-data": {"schema": AudioForm.model_json_schema()}}}}


@router.post("/v1/audio/transcriptions", openapi_extra=_SCHEMA)
async def transcriptions(http: Request) -> Response:
    return await _respond(http, translates=False)


@router.post("/v1/audio/translations", openapi_extra=_SCHEMA)
async def translations(http: Request) -> Response:
    return await _respond(http, translates=True)


async def _respond(http: Request, translates: bool) -> Response:
    form = await asyncio.to_thread(_read, http.headers.get("content-type", ""), http.state.body)
    # The file stays in memory while it waits, so the queue counts its size.
    lease = await lease_model(http, form.model, Transcriber, "transcriptions", 1 + (len(form.file) >> 20))
    model, cancelled = lease.model, threading.Event()  # a thread outlives its task
    http.state.cleanup.callback(cancelled.set)
    if (language := model.language_code(form.language)) is None and form.language:
        raise ApiError(400, f"language must be one of {', '.join(model.languages)}, not {form.language!r}.", "language")
    if translates and not model.is_multilingual:
        raise ApiError(400, f"{lease.name} knows only English, so it gives no translations.", "model")
    seconds = await lease.in_own_thread(lambda: _measure(form.file))
    job = Job(form.file, language, form.prompt, form.temperature, translates, cancelled)
    if form.stream:
        return EventStream(_events(_segments(model, job)), lambda: spelled([KEEP_ALIVE]))
    segments = [each async for each in _segments(model, job)]
    written = model.languages.get("en" if translates else job.language or "en", "")
    details = {"task": "translate" if translates else "transcribe", "language": written, "duration": round(seconds, 2)}
    usage = {"type": "duration", "seconds": math.ceil(seconds)}
    return await asyncio.to_thread(transcript, form.response_format, segments, usage, details)


def _read(content_type: str, raw: bytearray) -> AudioForm:
    try:
        form = AudioForm.model_validate(read_form(content_type, raw))
    except ValidationError as error:
        raise ApiError.invalid(error.errors(include_input=False)) from None
    if form.stream and form.response_format not in ("json", "text"):
        raise ApiError(400, 'stream needs the response_format "json" or "text".', "stream")
    return form


def _measure(file: bytes) -> float:
    from shardwise.frontend.speech.audio import BadAudio, measure_seconds  # late, since FFmpeg is large

    try:
        return measure_seconds(file, limits.AUDIO_SECONDS)
    except BadAudio as error:
        raise ApiError(400, f"file: {error}", "file") from None


async def _segments(model: Transcriber, job: Job) -> AsyncIterator[Segment]:
    windows, turn = model.transcribe(job), _turns.setdefault(model, asyncio.Lock())
    while True:
        async with turn:
            segments = await asyncio.to_thread(next, windows, None)
        if segments is None:
            return
        for each in segments:
            yield each


async def _events(source: AsyncIterator[Segment]) -> AsyncIterator[str]:
    segments = list[Segment]()
    try:
        async for each in source:
            yield _event({"type": "transcript.text.delta", "delta": each.text if segments else each.text.lstrip()})
            segments.append(each)
        yield _event({"type": "transcript.text.done", "text": text_of(segments)})
    except ShardwiseError as error:
        yield _event(ApiError.of(error).body)


def _event(data: dict[str, Any]) -> str:
    return f"data: {json.dumps(data)}\n\n"
