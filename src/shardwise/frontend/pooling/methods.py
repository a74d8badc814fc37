"""`LLM`'s methods for embedders, rerankers and classifiers. Importing this module is quick."""

from collections.abc import Iterable, Mapping, Sequence
from numbers import Number
from typing import TYPE_CHECKING, Any

from shardwise.errors import InvalidArgument, check_keywords
from shardwise.frontend.pooling.call_options import CallOptions
from shardwise.frontend.pooling.outputs import Classification, Embedding, Score

if TYPE_CHECKING:
    from shardwise.frontend.llm_engine import LLMEngine
    from shardwise.frontend.pooling.model import PoolingModel

_OF_ALL = ("prompt_name", "instruction", "truncate", "truncate_prompt_tokens")
_OF_SCORES = (*_OF_ALL, "max_tokens_per_doc", "use_activation")


def open_pooling_model(task: str, model: object, options: Mapping[str, Any]) -> "PoolingModel":
    from shardwise.frontend.pooling.classifier import Classifier
    from shardwise.frontend.pooling.embedder import Embedder

    return (Embedder if task == "embed" else Classifier)(model, **options)


class PoolingMethods:
    _model: "PoolingModel | LLMEngine"

    def embed(self, prompts: str | Sequence[int] | Iterable[str | Sequence[int]], **options: Any) -> list[Embedding]:
        """Computes a vector for each text, with the pooling and normalization that the checkpoint states.

        Args:
            prompts: A text or a list of token ids, or a list of those. Ids get no prompt or special tokens added.
            **options: `input_type` ("query" or "document") picks the model's own prompt for that side of a search.
                `prompt_name` picks one by name, and `instruction` is text to use in its place.
                `dimensions` keeps only that many values.
                A text that is too long loses its end, unless `truncate=False` makes that an error.
                `truncate_prompt_tokens` sets a lower limit than the model's.

        Returns:
            One result for each text, in order. It is a list even for one text.
        """
        checked = _read(options, (*_OF_ALL, "input_type", "dimensions"))
        results: list[Embedding] = self._able_to("embed").embed(_listed(prompts), checked)
        return results

    def score(self, queries: str | Iterable[str], documents: str | Iterable[str], **options: Any) -> list[Score]:
        """Scores documents against queries: by a cross-encoder's output, or by the similarity of an embedder's vectors.

        Args:
            queries: One query for all the documents, or a list with one for each.
            documents: A text or a list of texts.
            **options: `prompt_name`, `instruction`, `truncate` and `truncate_prompt_tokens`, as in `embed`.
                `max_tokens_per_doc` limits each document alone.
                With `use_activation=False`, a cross-encoder gives its raw logit.

        Returns:
            One result for each document, in order.
        """
        results: list[Score] = self._able_to("score").score(queries, documents, _read(options, _OF_SCORES))
        return results

    def rerank(self, query: str, documents: Iterable[str], top_n: int | None = None, **options: Any) -> list[Score]:
        """Sorts documents by their `score` against one query, and takes the same options.

        Returns:
            The results for the `top_n` best documents, or for all, the best first. Each has its document's `index`.
        """
        results: list[Score] = self._able_to("score").rerank(query, documents, top_n, _read(options, _OF_SCORES))
        return results

    def classify(
        self, prompts: str | Sequence[int] | Iterable[str | Sequence[int] | tuple[str, str]], **options: Any
    ) -> list[Classification]:
        """Gives the probability of each of a sequence classifier's classes.

        Args:
            prompts: A text or a list of token ids, or a list of those, or a list of pairs of texts.
            **options: `prompt_name` and `instruction`, as in `embed`.
                A text that is too long is an error, unless `truncate=True` or `truncate_prompt_tokens` is given.
                With `use_activation=False`, `probs` has the raw logits.

        Returns:
            One result for each text or pair, in order. It is a list even for one text.
        """
        checked = _read(options, (*_OF_ALL, "use_activation"))
        results: list[Classification] = self._able_to("classify").classify(_listed(prompts), checked)
        return results

    def _able_to(self, method: str) -> Any:
        if not hasattr(self._model, method):
            raise InvalidArgument(
                f"This model was opened for {self._model.purpose}, so it cannot {method}. "
                f'If it was trained to, open it with task="{method}".'
            )
        return self._model


def _read(options: Mapping[str, Any], known: Sequence[str]) -> CallOptions:
    check_keywords(options, known)
    return CallOptions(**options)


def _listed(prompts: Any) -> list[Any]:
    """A lone string or a flat list of ids is one input."""
    if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
        return [prompts]
    listed = [each.tolist() if hasattr(each, "tolist") else each for each in prompts]
    return [listed] if listed and isinstance(listed[0], Number) else listed
