"""The content parts of a chat's messages: checking them, and shaping them for a template."""

import json
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any

from shardwise.errors import InvalidArgument, explained
from shardwise.frontend.inputs.images import LowDetail

_IMAGE = {"type": "image"}  # all that a template sees of one


def read_parts(messages: Sequence[Mapping[str, Any]], name: str) -> tuple[list[dict[str, Any]], list[object]]:
    """The messages, and their images in order, as they were given."""
    images: list[object] = []

    def read(part: Any) -> dict[str, str]:
        kind = part.get("type") if isinstance(part, Mapping) else None
        if kind == "text" and isinstance(part.get("text"), str):
            return _text(part["text"])
        if kind in ("image", "image_url"):
            images.append(_image_of(part, name))
            return _IMAGE
        what = f"the part {reprlib.repr(part)}" if kind in (None, "text") else f"a part of type {reprlib.repr(kind)}"
        raise InvalidArgument(
            f'{name} has {what}. Only text, as {{"type": "text", "text": "Hi"}}, and inline images can be sent.'
        )

    def checked(message: Mapping[str, Any]) -> dict[str, Any]:
        if isinstance(content := message.get("content"), str | None):
            return dict(message)
        if isinstance(content, list):
            return {**message, "content": list(map(read, content))}
        with explained(f"{name} has a tool's result that is no JSON", InvalidArgument):
            return {**message, "content": json.dumps(content, ensure_ascii=False)}

    return list(map(checked, messages)), images


def shaped(messages: list[dict[str, Any]], as_lists: bool = False, hide_images: bool = False) -> list[dict[str, Any]]:
    """Most templates expect text alone as a string, and some would print a list of parts as Python code."""

    def shape(content: Any) -> Any:
        if isinstance(content, list) and _IMAGE in content:
            return [_text("") if hide_images and part == _IMAGE else part for part in content]
        text = content if isinstance(content, str) else "\n".join(part["text"] for part in content)
        return [_text(text)] if as_lists else text

    return [
        {**each, "content": shape(each["content"])} if isinstance(each.get("content"), str | list) else each
        for each in messages
    ]


def _text(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}


def _image_of(part: Mapping[str, Any], name: str) -> object:
    image = next((part[key] for key in ("image_url", "image", "url", "path") if key in part), None)
    if not isinstance(image, Mapping):
        return image
    if (detail := image.get("detail")) not in (None, "auto", "low", "high"):
        raise InvalidArgument(f'{name} has an image with detail={reprlib.repr(detail)}. Give "auto", "low" or "high".')
    return LowDetail(image.get("url")) if detail == "low" else image.get("url")
