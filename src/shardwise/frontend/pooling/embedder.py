"""Vectors for texts, and scores from the similarity of vectors."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from shardwise.checkpoint.source import ModelSource
from shardwise.config import Options
from shardwise.errors import InvalidArgument, check_choice, check_integer
from shardwise.frontend.inputs.prompts import name_of
from shardwise.frontend.pooling.call_options import CallOptions
from shardwise.frontend.pooling.inputs import Tokens
from shardwise.frontend.pooling.model import PoolingModel
from shardwise.frontend.pooling.outputs import Embedding, Score

if TYPE_CHECKING:
    from torch import Tensor

    from shardwise.frontend.pooling.sentence_files import Pipeline

# By sentence-transformers' names, for each pair of rows.
_SIMILARITIES: dict[str, Callable[["Tensor", "Tensor"], "Tensor"]] = {
    "cosine": lambda a, b: (a * b).sum(1) / (a.norm(dim=1) * b.norm(dim=1)).clamp(min=1e-12),
    **dict.fromkeys(["dot", "dot_product"], lambda a, b: (a * b).sum(1)),
    "euclidean": lambda a, b: -(a - b).norm(dim=1),
    "manhattan": lambda a, b: -(a - b).abs().sum(1),
}


class Embedder(PoolingModel):
    purpose = "embeddings"

    def embed(self, inputs: Sequence[object], options: CallOptions) -> list[Embedding]:
        """Each input is a text or a list of ids."""
        if options.dimensions is not None:
            check_integer(
                "dimensions", options.dimensions, 1, min(self._width, self._pipeline.dimensions or self._width)
            )
        if not inputs:
            return []
        vectors, read = self._vectors(inputs, "input", options)
        return [
            Embedding(embedding=vector.tolist(), index=index, truncated=each.truncated, prompt_token_ids=each.ids)
            for index, (vector, each) in enumerate(zip(vectors, read, strict=True))
        ]

    def _complete(self, pipeline: "Pipeline", source: ModelSource, config: Any, options: Options) -> "Pipeline":
        from shardwise.frontend.pooling.layers import Pooling

        if pipeline.is_cross_encoder:
            raise InvalidArgument(f"{self.name} is a cross-encoder, which makes no embeddings. Leave out task.")
        check_choice("The checkpoint's similarity_fn_name", pipeline.similarity, _SIMILARITIES)
        if pipeline.output:
            return pipeline
        # In a language model, only the last token has seen the whole text.
        names = config.architectures or ()
        is_causal = any(name.endswith(("ForCausalLM", "LMHeadModel")) for name in names)
        is_causal = is_causal and getattr(config, "is_causal", True)
        return replace(pipeline, output="states", pooling=Pooling(("lasttoken" if is_causal else "mean",)))

    def _score(self, queries: list[str], documents: list[str], options: CallOptions) -> list[Score]:
        """A given prompt is for the queries."""
        of_queries = replace(options, input_type="query", max_tokens_per_doc=None)
        of_documents = replace(options, input_type="document", prompt_name=None, instruction=None)
        (asked, questions), (found, read) = (
            self._vectors(*each) for each in ((queries, "query", of_queries), (documents, "document", of_documents))
        )
        scores = _SIMILARITIES[self._pipeline.similarity](asked, found).tolist()
        rows = zip(scores, questions * (len(read) // len(questions)), read, strict=True)
        return [
            Score(score=score, index=index, truncated=a.truncated or b.truncated, prompt_token_ids=a.ids + b.ids)
            for index, (score, a, b) in enumerate(rows)
        ]

    def _vectors(self, inputs: Sequence[Any], kind: str, options: CallOptions) -> "tuple[Tensor, list[Tokens]]":
        from shardwise.frontend.pooling.layers import Normalize

        pipeline, prompt = self._pipeline, self._prompt(options)
        listed = [
            (each,) if isinstance(each, str) else list(each) if isinstance(each, tuple) else each for each in inputs
        ]
        read = self._read(listed, kind, options, pipeline.template)
        pools_all = pipeline.pooling.include_prompt or not prompt or pipeline.template
        skipped = 0 if pools_all or not self.tokenizer else self._reader.count_prompt(prompt)
        unpooled = [skipped * isinstance(each, str) for each in inputs]
        for index in (index for index, each in enumerate(read) if len(each.ids) <= unpooled[index]):
            raise InvalidArgument(f"{name_of(kind, index, inputs)} has no tokens after the model's prompt.")
        vectors = self._runner.run(read, unpooled, options.cancelled)[:, : pipeline.dimensions][:, : options.dimensions]
        if options.dimensions and len(head := pipeline.head) and isinstance(head[-1], Normalize):
            vectors = head[-1](vectors)  # as with OpenAI, they keep a length of 1
        return vectors, read
