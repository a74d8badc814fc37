"""Classes of texts, and a cross-encoder's scores for pairs of them."""

import reprlib
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from shardwise.checkpoint.source import ModelSource
from shardwise.config import Options
from shardwise.errors import InvalidArgument, explained
from shardwise.frontend.pooling.call_options import CallOptions
from shardwise.frontend.pooling.inputs import Texts
from shardwise.frontend.pooling.model import PoolingModel
from shardwise.frontend.pooling.outputs import Classification, Score
from shardwise.frontend.pooling.templates import QWEN3_RERANKER, MessageTemplate
from shardwise.frontend.tasks import has_classifier, is_qwen3_reranker

if TYPE_CHECKING:
    from torch import Tensor

    from shardwise.frontend.pooling.sentence_files import Pipeline

_DROPS_PAIRS = (
    "The chat template of {} leaves out messages with the roles query and document, so it cannot read a pair. "
    "Give a tokenizer whose template has the prompt that the model was trained with."
)


class Classifier(PoolingModel):
    purpose = "scoring and classifying"

    def classify(self, inputs: Sequence[object], options: CallOptions) -> list[Classification]:
        """Each input is a text or a list of ids, or else all are pairs of texts."""
        if not inputs:
            return []
        listed = list(map(_as_input, inputs))
        if len(kinds := {isinstance(each, tuple) and len(each) == 2 for each in listed}) > 1:
            raise InvalidArgument("The inputs must be all single texts, or all pairs.")
        if kinds == {False} and self._reads_only_pairs:
            raise InvalidArgument(f"{self.name} judges a document against a query. Use score or rerank.")
        template = self._pair_template() if kinds == {True} else self._pipeline.template
        read = self._read(listed, "input", options, template, truncates=False)
        logits = self._runner.run(read, cancelled=options.cancelled)
        values, names = self._probabilities(logits) if options.use_activation else logits, self._model.config.id2label
        names = names if self._pipeline.output == "logits" else {}
        return [
            Classification(
                label=names.get(best, f"LABEL_{best}"),
                probs=probs,
                index=index,
                truncated=each.truncated,
                prompt_token_ids=each.ids,
            )
            for index, (best, probs, each) in enumerate(
                zip(logits.argmax(1).tolist(), values.tolist(), read, strict=True)
            )
        ]

    def _complete(self, pipeline: "Pipeline", source: ModelSource, config: Any, options: Options) -> "Pipeline":
        from shardwise.frontend.pooling.layers import activation_named

        if not pipeline.is_cross_encoder:
            pipeline = self._without_files(pipeline, source, config, options)
        elif pipeline.output == "logits" and not has_classifier(pipeline.transformer, options):
            raise InvalidArgument(f"{self.name} has no trained head for sequence classification.")
        has_template = bool(getattr(self.tokenizer, "chat_template", None))
        own = pipeline.template or (MessageTemplate() if has_template and not pipeline.is_cross_encoder else None)
        self._drops_pairs = own is not None and not own.carries_pairs(self.tokenizer)
        is_qwen3 = config.model_type == "qwen3" and (
            pipeline.output == "next_token" or is_qwen3_reranker(source, "qwen3")
        )
        if is_qwen3 and (self._drops_pairs or not (own or pipeline.is_cross_encoder)):
            own, self._drops_pairs = MessageTemplate(QWEN3_RERANKER), False
        self._template, self._reads_only_pairs = own, is_qwen3 or pipeline.output == "next_token"
        if self._reads_only_pairs and (self._drops_pairs or not (own or pipeline.is_cross_encoder)):
            raise InvalidArgument(_DROPS_PAIRS.format(self.name))
        # The newest place to state it comes first.
        stated = pipeline.activation or getattr(config, "sentence_transformers", {}).get("activation_fn")
        stated = stated or getattr(config, "sbert_ce_default_activation_function", None)
        with explained(f"The scores of {self.name} cannot be computed"):
            self._activation = activation_named(stated or "torch.nn.Sigmoid")
        return pipeline

    def _without_files(self, pipeline: "Pipeline", source: ModelSource, config: Any, options: Options) -> "Pipeline":
        if has_classifier(source, options):
            return type(pipeline)(pipeline.transformer, "logits")
        is_language_model = any(name.endswith("ForCausalLM") for name in config.architectures or ())
        if pipeline.output or not is_language_model or options.task == "classify":
            raise InvalidArgument(f"{self.name} has no trained head for sequence classification. Leave out task.")
        vocabulary = self.tokenizer.get_vocab() if self.tokenizer else {}
        if not {"yes", "no"} <= vocabulary.keys():
            raise InvalidArgument(f'To score pairs, {self.name} needs a tokenizer with the tokens "yes" and "no".')
        return replace(pipeline, output="next_token", answer_ids=(vocabulary["yes"], vocabulary["no"]))

    def _score(self, queries: list[str], documents: list[str], options: CallOptions) -> list[Score]:
        if self._width != 1:
            raise InvalidArgument(
                f"{self.name} has {self._width} classes, so it gives no single score. Use classify, which takes pairs."
            )
        pairs: list[Texts] = list(zip(queries * (len(documents) // len(queries)), documents, strict=True))
        read = self._read(pairs, "pair", options, self._pair_template())
        logits = self._runner.run(read, cancelled=options.cancelled)
        scores = (self._activation(logits) if options.use_activation else logits)[:, 0].tolist()
        return [
            Score(score=score, index=index, truncated=each.truncated, prompt_token_ids=each.ids)
            for index, (score, each) in enumerate(zip(scores, read, strict=True))
        ]

    def _pair_template(self) -> MessageTemplate | None:
        if self._drops_pairs:
            raise InvalidArgument(_DROPS_PAIRS.format(self.name))
        return self._template

    def _probabilities(self, logits: "Tensor") -> "Tensor":
        """As in transformers' pipeline for text classification."""
        problem = getattr(self._model.config, "problem_type", None)
        if problem == "regression":
            return logits
        return logits.sigmoid() if problem == "multi_label_classification" or self._width == 1 else logits.softmax(1)


def _as_input(given: Any) -> Any:
    if isinstance(given, str):
        return (given,)
    if not isinstance(given, list | tuple) or not any(isinstance(each, str) for each in given):
        return list(given) if isinstance(given, tuple) else given
    if len(given) != 2 or not all(isinstance(each, str) for each in given):
        raise InvalidArgument(f"An input must be a text, a list of ids or a pair of texts, not {reprlib.repr(given)}.")
    return tuple(given)
