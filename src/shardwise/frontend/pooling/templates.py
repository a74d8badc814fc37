"""The chat templates through which some models read a text, or a query and a document."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from shardwise.errors import InvalidArgument, explained

# The prompt that Qwen3's rerankers were trained with. The first checkpoints came with a template for chats instead.
QWEN3_RERANKER = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct "
    'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
    "<Instruct>: {{ messages[0].content if messages | length == 3 else "
    "'Given a web search query, retrieve relevant passages that answer the query' }}\n"
    "<Query>: {{ messages[-2].content }}\n<Document>: {{ messages[-1].content }}<|im_end|>\n"
    "<|im_start|>assistant\n<think>\n\n</think>{{ '\\n\\n' }}"
)


@dataclass(frozen=True)
class MessageTemplate:
    source: str | None = None  # None for the tokenizer's own
    has_parts: bool = False  # whether a message's content is a list of parts
    variables: Mapping[str, Any] = field(default_factory=dict)

    def render(self, tokenizer: Any, texts: tuple[str, ...], prompt: str = "", side: str | None = None) -> str:
        """The roles are those of sentence-transformers and vLLM."""
        turns = [("system", prompt)] if prompt else []
        turns += zip(("query", "document") if len(texts) == 2 else ("user",), texts, strict=True)
        messages = [
            {"role": role, "content": [{"type": "text", "text": text}] if self.has_parts else text}
            for role, text in turns
        ]
        variables = {**({"task": side} if side else {}), **self.variables}
        with explained("The model's chat template cannot render the input", InvalidArgument):
            return str(tokenizer.apply_chat_template(messages, chat_template=self.source, tokenize=False, **variables))

    def carries_pairs(self, tokenizer: Any) -> bool:
        """Most templates for chats drop these roles, and every pair would then get the same score."""
        pair = ("the first of a pair", "the second of a pair")
        try:
            text = self.render(tokenizer, pair)
        except InvalidArgument:
            return False
        return all(each in text for each in pair)
