"""Gathering the items or blocks of another API's request into a chat's messages."""

import base64
import contextlib
from typing import Any

Part = dict[str, Any]
_CARRIER = "shardwise:"


class Transcript:
    def __init__(self) -> None:
        self._messages: list[dict[str, Any]] = []
        self._images: list[Part] = []  # of results; most templates show only a user's

    def say(self, role: str, parts: list[Part], joins: bool = False) -> None:
        """An assistant's reasoning, text and calls in a row are always one message."""
        self._message(role, joins or role == "assistant")["content"] += parts

    def think(self, text: str) -> None:
        if text:
            self._message("assistant", joins=True).setdefault("reasoning_content", []).append(text)

    def call(self, call_id: str, name: str, arguments: str | dict[str, Any]) -> None:
        call = {"id": call_id, "function": {"name": name, "arguments": arguments}}
        self._message("assistant", joins=True).setdefault("tool_calls", []).append(call)

    def answer(self, call_id: str, parts: list[Part]) -> None:
        texts = [each for each in parts if each["type"] == "text"]
        self._images += [each for each in parts if each["type"] != "text"]
        self._messages.append({"role": "tool", "tool_call_id": call_id, "content": texts})

    def messages(self) -> list[dict[str, Any]]:
        self._show_images()
        return [
            each | {"reasoning_content": "\n".join(each["reasoning_content"])} if "reasoning_content" in each else each
            for each in self._messages
        ]

    def _message(self, role: str, joins: bool) -> dict[str, Any]:
        self._show_images()
        if not (joins and self._messages and self._messages[-1]["role"] == role):
            self._messages.append({"role": role, "content": []})
        return self._messages[-1]

    def _show_images(self) -> None:
        if self._images:
            self._messages.append({"role": "user", "content": self._images})
            self._images = []


def text_part(text: str) -> Part:
    return {"type": "text", "text": text}


def image_part(url: str, detail: str = "auto") -> Part:
    return {"type": "image_url", "image_url": {"url": url, "detail": detail}}


def packed(reasoning: str) -> str:
    """For the opaque fields in which clients carry reasoning to the next turn. It is no secret from them."""
    return _CARRIER + base64.b64encode(reasoning.encode()).decode()


def unpacked(field: str) -> str:
    """Empty for another provider's, which means nothing to this model."""
    if field.startswith(_CARRIER):
        with contextlib.suppress(ValueError):
            return base64.b64decode(field.removeprefix(_CARRIER)).decode()
    return ""
