"""What embedders and classifiers share: loading, reading inputs, and scoring documents against queries."""

import reprlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from shardwise.autoshard.api import load
from shardwise.autoshard.handle.handle import client_of
from shardwise.checkpoint.source import ModelSource
from shardwise.config import Options
from shardwise.declarations import keywords_of
from shardwise.errors import InvalidArgument, ShardwiseError, check_integer, check_keywords
from shardwise.frontend.inputs.prompts import name_of
from shardwise.frontend.loaded_model import LoadedModel, load_arguments
from shardwise.frontend.pooling.call_options import CallOptions
from shardwise.frontend.pooling.inputs import InputReader, Reading, Texts, Tokens
from shardwise.frontend.pooling.outputs import Score
from shardwise.frontend.pooling.templates import MessageTemplate
from shardwise.logger import warn
from shardwise.planning.sources import adapted_source, model_source, read_tokenizer

if TYPE_CHECKING:
    from shardwise.frontend.pooling.sentence_files import Pipeline

_OWN_OPTIONS = ("max_context", "tokenizer", "subfolder", "task")  # the source's name has the subfolder
_PROMPTS_BY_SIDE = {"document": ("document", "passage", "corpus")}


class PoolingModel(LoadedModel, ABC):
    """Takes LLM's options. Any thread may call it."""

    purpose: str  # for messages
    route = "transformers' code, in batches of like length"

    def __init__(self, model: object, **options: Any) -> None:
        check_keywords(options, keywords_of(Options))
        for_load = load_arguments(options, _OWN_OPTIONS, f"{model} is for {self.purpose}")
        checked = Options(**options)
        from shardwise.frontend.pooling.runner import PoolingRunner  # late, since these import torch
        from shardwise.frontend.pooling.sentence_files import read_pipeline

        self.name, self._has_warned = str(model), False
        pipeline = read_pipeline(model_source(model, checked))
        source = pipeline.transformer
        config = source.read_config(dict(checked.config_overrides or {}))
        self.tokenizer = _read_tokenizer(source, config, checked, pipeline.lower_case)
        self._pipeline = self._complete(pipeline, adapted_source(model, checked), config, checked)
        self._model = load(source.name, model_class=_model_class(self._pipeline, config), **for_load)
        with ExitStack() as on_failure:
            on_failure.callback(self.close)
            if getattr(config, "use_cache", False):
                self._model.config.use_cache = False
            self.max_context = self._find_context(checked.max_context)  # the most tokens of one input
            self._reader = InputReader(self.tokenizer, config.get_text_config().vocab_size, self.max_context)
            sample = self.tokenizer.encode("one two three four") if self.tokenizer else [2] * 8
            sample = sample[: self.max_context - 1][:7] + sample[-1:]
            self._runner = PoolingRunner(self._model, self._pipeline, sample)
            self._width = self._runner.run([Tokens(sample)]).shape[1]
            on_failure.pop_all()

    def score(self, queries: object, documents: object, options: CallOptions) -> list[Score]:
        """One query goes with every document, or else each with the document in its place."""
        queries, documents = _strings("queries", queries), _strings("documents", documents)
        if len(queries) not in (1, len(documents)):
            raise InvalidArgument(
                f"There are {len(queries)} queries for {len(documents)} documents. Give one, or one each."
            )
        for index in (index for index, query in enumerate(queries) if not query):
            raise InvalidArgument(f"{name_of('query', index, queries)} is empty.")
        return self._score(queries, documents, options) if documents else []

    def rerank(self, query: object, documents: object, top_n: int | None, options: CallOptions) -> list[Score]:
        if not isinstance(query, str):
            raise InvalidArgument(f"query must be one string, not {reprlib.repr(query)}.")
        if top_n is not None:
            check_integer("top_n", top_n, 1)
        return best_first(self.score(query, documents, options))[:top_n]

    @abstractmethod
    def _complete(self, pipeline: "Pipeline", source: ModelSource, config: Any, options: Options) -> "Pipeline":
        """Adds what a checkpoint without sentence-transformers' files leaves unsaid."""

    @abstractmethod
    def _score(self, queries: list[str], documents: list[str], options: CallOptions) -> list[Score]: ...

    def _prompt(self, options: CallOptions) -> str:
        prompts = self._pipeline.prompts
        if options.instruction is not None:
            return options.instruction
        if options.prompt_name is not None:
            if options.prompt_name not in prompts:
                known = f"Its prompts are {', '.join(map(repr, prompts))}." if prompts else "It has none."
                raise InvalidArgument(f"prompt_name is {options.prompt_name!r}, which {self.name} lacks. {known}")
            return prompts[options.prompt_name]
        if side := options.side:
            return next(filter(None, map(prompts.get, _PROMPTS_BY_SIDE.get(side, [side]))), "")
        return self._pipeline.default_prompt

    def _read(
        self,
        inputs: Sequence[Texts | list[int]],
        kind: str,
        options: CallOptions,
        template: MessageTemplate | None,
        truncates: bool = True,
    ) -> list[Tokens]:
        """`truncates` is the default for inputs that are too long."""
        own_limit = min(self._pipeline.side_limits.get(options.side or "") or self.max_context, self.max_context)
        wanted = options.truncate_prompt_tokens
        limit = min(wanted, own_limit) if wanted and wanted > 0 else own_limit
        reading = Reading(limit, self._prompt(options), options.side, template, options.max_tokens_per_doc)
        is_asked = bool(wanted or options.truncate or options.max_tokens_per_doc)
        texts = self._reader.read_texts([each for each in inputs if isinstance(each, tuple)], reading)
        read, total = list[Tokens](), 0
        for index, given in enumerate(inputs):
            if options.cancelled and options.cancelled.is_set():
                raise ShardwiseError("The request was cancelled.")
            name = name_of(kind, index, inputs)
            read.append(
                tokens := next(texts) if isinstance(given, tuple) else self._reader.read_ids(given, name, limit)
            )
            if not tokens.ids or (given == ("",) and kind != "document"):
                raise InvalidArgument(f"{name} is empty.")
            if tokens.truncated and (options.truncate is False or not (truncates or is_asked)):
                raise InvalidArgument(
                    f"{name} has more than the {limit} tokens that the model takes. Shorten or split it, or set "
                    "truncate to use only its start."
                )
            if options.most_tokens and (total := total + len(tokens.ids)) > options.most_tokens:
                raise InvalidArgument(f"The inputs are over the limit of {options.most_tokens:,} tokens in all.")
        if not is_asked and not self._has_warned and any(each.truncated for each in read):
            self._has_warned = True
            warn(
                f"An input was cut to the {limit} tokens that {self.name} takes, so the rest of it has no effect. "
                "Split long texts into shorter passages. Each result says whether it was truncated."
            )
        return read

    def _find_context(self, wanted: int | None) -> int:
        """sentence-transformers' limit is the length that the model was trained on. Its positions may allow more."""
        from shardwise.autoshard.generation.model import DEFAULT_CONTEXT, context_limit

        positions = context_limit(client_of(self._model).skeleton)
        if wanted and positions and wanted > positions:
            raise InvalidArgument(f"max_context is {wanted}, but the model takes at most {positions} tokens.")
        stated = self._pipeline.max_tokens or getattr(self.tokenizer, "model_max_length", None)
        return wanted or min((each for each in (stated, positions) if each and each < 2**24), default=DEFAULT_CONTEXT)


def best_first(scores: Iterable[Score]) -> list[Score]:
    return sorted(scores, key=lambda each: -each.score)


def _strings(name: str, given: object) -> list[str]:
    listed: list[Any] = list(given) if isinstance(given, Iterable) and not isinstance(given, str | Mapping) else [given]
    for each in (each for each in listed if not isinstance(each, str)):
        raise InvalidArgument(f"{name} must be a string or a list of strings, and has {reprlib.repr(each)}.")
    return listed


def _model_class(pipeline: "Pipeline", config: Any) -> str:
    from transformers import MODEL_FOR_TEXT_ENCODING_MAPPING

    source = pipeline.transformer
    if pipeline.output != "states":
        return "AutoModelForSequenceClassification" if pipeline.output == "logits" else "AutoModelForCausalLM"
    if type(config) in MODEL_FOR_TEXT_ENCODING_MAPPING and not source.runs_own_code(config):
        return "AutoModelForTextEncoding"  # of T5, only the encoder
    if config.is_encoder_decoder:
        raise ShardwiseError(f"{source.name} ({config.model_type}) has no class for its encoder. Use shardwise.load.")
    return "AutoModel"


def _read_tokenizer(source: ModelSource, config: Any, options: Options, lower_case: bool) -> Any:
    from tokenizers import normalizers

    if (tokenizer := read_tokenizer(source, config, options)) is None:
        return None
    if lower_case:  # not str.lower, which would spoil special tokens
        backend = tokenizer.backend_tokenizer
        steps = [] if backend.normalizer is None else [backend.normalizer]
        backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *steps])
    return tokenizer
