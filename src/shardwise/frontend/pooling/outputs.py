"""What `embed`, `score`, `rerank` and `classify` return."""

from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class PoolingOutput:
    index: int
    truncated: bool
    prompt_token_ids: list[int] = field(repr=False)


@dataclass(frozen=True, kw_only=True)
class Embedding(PoolingOutput):
    """The vector of one text.

    Attributes:
        embedding: The vector.
        index: Which of the call's texts it belongs to.
        truncated: Whether the text was too long, so that the model read only a part of it.
        prompt_token_ids: The tokens that the model read.
    """

    embedding: list[float]


@dataclass(frozen=True, kw_only=True)
class Score(PoolingOutput):
    """How well one document matches its query.

    Attributes:
        score: Higher is better. Its range depends on the model.
        index: Which of the call's documents it belongs to.
        truncated: Whether the pair was too long, so that the model read only a part of it.
        prompt_token_ids: The tokens that the model read.
    """

    score: float


@dataclass(frozen=True, kw_only=True)
class Classification(PoolingOutput):
    """The class of one text or pair of texts.

    Attributes:
        label: The name of the most probable class.
        probs: The probability of each class, in the order of the config's `id2label`.
        index: Which of the call's texts it belongs to.
        truncated: Whether the text was too long, so that the model read only a part of it.
        prompt_token_ids: The tokens that the model read.
    """

    label: str
    probs: list[float]
