"""A transcript in each of OpenAI's formats."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from fastapi import Response
from fastapi.responses import PlainTextResponse

from shardwise.frontend.speech.transcriber import Segment
from shardwise.server.bodies import large_json


def text_of(segments: Sequence[Segment]) -> str:
    return "".join(each.text for each in segments).strip()


def transcript(kind: str, segments: Sequence[Segment], usage: dict[str, Any], details: dict[str, Any]) -> Response:
    """`details` are for verbose_json. Call it in a thread."""
    if kind == "json":
        return large_json({"text": text_of(segments), "usage": usage})
    if kind == "verbose_json":
        listed = [{"id": index} | asdict(each) for index, each in enumerate(segments)]
        return large_json(details | {"text": text_of(segments), "segments": listed, "usage": usage})
    if kind == "srt":
        return PlainTextResponse("".join(f"{index}\n{_cue(each, ',')}" for index, each in enumerate(segments, 1)))
    if kind == "vtt":
        return PlainTextResponse("WEBVTT\n\n" + "".join(_cue(each, ".") for each in segments))
    return PlainTextResponse(text_of(segments) + "\n")


def _cue(segment: Segment, point: str) -> str:
    """A blank line or an arrow in its text would begin another."""
    text = " ".join(segment.text.split()).replace("-->", "->")
    return f"{_clock(segment.start, point)} --> {_clock(segment.end, point)}\n{text}\n\n"


def _clock(seconds: float, point: str) -> str:
    whole, thousandths = divmod(round(1000 * seconds), 1000)
    return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{point}{thousandths:03}"
