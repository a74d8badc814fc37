"""Fill-in-the-middle prompts for code models, in the format that the tokenizer's tokens name."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from shardwise.server.api_error import ApiError

_BAR, _SPACE = "\N{FULLWIDTH VERTICAL LINE}", "\N{LOWER ONE EIGHTH BLOCK}"
_FORMATS = [
    "<|fim_prefix|>{prefix}<|fim_suffix|>{suffix}<|fim_middle|>",  # Qwen, CodeGemma
    "<fim_prefix>{prefix}<fim_suffix>{suffix}<fim_middle>",  # StarCoder, Granite
    f"<{_BAR}fim{_SPACE}begin{_BAR}>{{prefix}}<{_BAR}fim{_SPACE}hole{_BAR}>{{suffix}}<{_BAR}fim{_SPACE}end{_BAR}>",
    "[SUFFIX]{suffix}[PREFIX]{prefix}",  # Codestral
]
# A model may begin another file or another hole instead of ending its text.
_ENDS = ("<|endoftext|>", "<|file_sep|>", "<file_sep>", "<|file_separator|>", "<|repo_name|>", "<|fim_pad|>")


@dataclass(frozen=True)
class Infill:
    format: str
    stop_ids: list[int]

    @classmethod
    def of(cls, added_ids: Mapping[str, int]) -> "Infill":
        for each in _FORMATS:
            markers = list(filter(None, re.split(r"\{\w+\}", each)))
            if all(marker in added_ids for marker in markers):
                return cls(each, [added_ids[end] for end in (*markers, *_ENDS) if end in added_ids])
        raise ApiError(400, "suffix needs a code model whose tokenizer has fill-in-the-middle tokens.", "suffix")

    def prompt(self, prefix: str | list[int], suffix: str) -> str:
        if not isinstance(prefix, str):
            raise ApiError(400, "suffix needs a prompt of text, not of token ids.", "suffix")
        return self.format.format(prefix=prefix, suffix=suffix)
