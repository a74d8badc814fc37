"""The options of one call of `embed`, `score`, `rerank` or `classify`."""

from dataclasses import dataclass
from threading import Event

from shardwise.errors import InvalidArgument, check_choice, check_integer

# What other APIs call the two sides of a search. Cohere's two other types take a prompt of their own name.
INPUT_TYPES = {
    **dict.fromkeys(["query", "search_query"], "query"),
    **dict.fromkeys(["document", "search_document", "passage"], "document"),
    **{name: name for name in ("classification", "clustering")},
}


@dataclass(frozen=True, kw_only=True)
class CallOptions:
    """`LLM`'s methods describe them. The last two are the server's."""

    prompt_name: str | None = None
    instruction: str | None = None
    input_type: str | None = None
    truncate: bool | None = None
    truncate_prompt_tokens: int | None = None
    max_tokens_per_doc: int | None = None
    dimensions: int | None = None
    use_activation: bool = True
    most_tokens: int | None = None  # of all the inputs together
    cancelled: Event | None = None

    def __post_init__(self) -> None:
        for name in ("prompt_name", "instruction"):
            if not isinstance(value := getattr(self, name), str | None):
                raise InvalidArgument(f"{name} must be a string, not {value!r}.")
        if self.prompt_name is not None and self.instruction is not None:
            raise InvalidArgument("instruction takes the place of a named prompt. Leave out prompt_name.")
        if self.input_type is not None:
            check_choice("input_type", self.input_type, INPUT_TYPES)
        check_choice("truncate", self.truncate, (None, True, False))
        check_choice("use_activation", self.use_activation, (True, False))
        if self.truncate_prompt_tokens not in (None, -1):
            check_integer("truncate_prompt_tokens, unless it is -1,", self.truncate_prompt_tokens, 1)
        for name in ("truncate_prompt_tokens", "max_tokens_per_doc"):
            if getattr(self, name) is not None and self.truncate is False:
                raise InvalidArgument(f"{name} asks for truncation, and truncate forbids it. Leave one out.")
        if self.max_tokens_per_doc is not None:
            check_integer("max_tokens_per_doc", self.max_tokens_per_doc, 1)

    @property
    def side(self) -> str | None:
        """`input_type` by its usual name."""
        return self.input_type and INPUT_TYPES[self.input_type]
