"""The `draft` option, where it names weights: finding them, and checking that they suit the model."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

from shardwise.checkpoint.catalog import read_catalog
from shardwise.combinations import EAGLE_HEAD, MTP, Limit
from shardwise.errors import InvalidArgument, ShardwiseError
from shardwise.logger import warn
from shardwise.models.spec import ModelSpec
from shardwise.planning.layout import ModelWeights
from shardwise.planning.model_config import ModelConfig
from shardwise.quantization.tensors import QuantizedTensor
from shardwise.tensors.sources import Catalog

_PLACEHOLDER = re.compile(r"<\|?(reserved|unused|dummy|placeholder)\w*\d\|?>|\[(PAD|unused|control_)\d+\]")
_LEAST_COMMON = 0.9  # of the larger vocabulary


def read_draft(model: ModelConfig) -> "DraftConfig | MtpConfig | None":
    if model.options.draft == "mtp":
        return MtpConfig(model)
    return None if model.draft_source is None else DraftConfig(model, model.draft_source.name)


class MtpConfig:
    """A draft that lies in the model's own checkpoint."""

    is_size_known = True

    def __init__(self, model: ModelConfig) -> None:
        from shardwise.models.families.mtp import check_family  # late, since it imports transformers

        check_family(model.config.get_text_config().model_type)
        self._model = model

    def expected_weights(self, model: ModelWeights) -> ModelWeights:
        from shardwise.models.families.mtp import expected_mtp

        return ModelWeights(expected_mtp(model.spec), model.dtype, model.quantize)

    def fetch_weights(self, model: ModelWeights) -> ModelWeights:
        from shardwise.models.families.mtp import match_mtp

        head, tensors = match_mtp(model.spec, self._model.read_catalog())
        return ModelWeights(head, model.dtype, model.quantize, tensors)


class DraftConfig:
    """Making one fetches no weights."""

    def __init__(self, model: ModelConfig, name: str) -> None:
        from shardwise.models.families.eagle import is_named_head  # late, since it imports transformers

        self._own = _config_of_draft(model, name)
        with blaming_draft(self._own):
            source = self._own.source
            self._settings = {} if source.is_gguf else source.read_json("config.json") or {}
            self._is_named_head = is_named_head(self._settings)
            if not self._is_named_head:
                self._check_as_model(model)
        self._context = model.options.max_context or model.spec.context

    @property
    def is_size_known(self) -> bool:
        return self._is_named_head or (bool(self._own.dtype) and not self._is_quantized)

    def expected_weights(self, model: ModelWeights) -> ModelWeights:
        """Without a download."""
        from shardwise.models.families.eagle import expected_head

        with blaming_draft(self._own):
            if self._seems_head(model.spec):
                return ModelWeights(expected_head(self._settings, model.spec), model.dtype, model.quantize)
            return self._own.expected_weights()

    def fetch_weights(self, model: ModelWeights) -> ModelWeights:
        from shardwise.models.families.eagle import holds_head, match_head

        with blaming_draft(self._own):
            catalog = read_catalog(self._own.source, None) if self._is_named_head else self._own.read_catalog()
            if self._is_named_head or holds_head(catalog):
                head, tensors = match_head(self._settings, catalog, model.spec, model.tensors or {})
                return ModelWeights(head, model.dtype, model.quantize, tensors)  # it shares the model's rows and tables
            weights = draft_weights(self._own, catalog)
        if (limit := weights.spec.context_limit) and limit < self._context:
            warn(f"The draft's positions end at {limit}, so few of its tokens are accepted in longer sequences.")
        return weights

    @property
    def _is_quantized(self) -> bool:
        return bool(getattr(self._own.config, "quantization_config", None))

    def _check_as_model(self, model: ModelConfig) -> None:
        """A head whose config does not say what it is passes too."""
        if not self._own.is_optimized_causal_lm:
            names = self._own.config.architectures or [self._own.config.model_type]
            reason = f": {obstacle}" if (obstacle := self._own.obstacle_to_decoder) else ""
            raise InvalidArgument(f"It is not a language model of an optimized family, but {names[0]}{reason}.")
        _check_tokenizers(model, self._own)

    def _seems_head(self, model: ModelSpec) -> bool:
        from shardwise.models.families.eagle import holds_head

        if self._is_named_head or self._own.source.is_gguf:
            return self._is_named_head
        if self._own.source.is_folder:
            with suppress(ShardwiseError):  # it may have only a config
                return holds_head(self._own.read_catalog())
        return [self._settings.get(name) for name in ("num_hidden_layers", "hidden_size")] == [1, model.hidden]


def read_draft_model(model: ModelConfig) -> ModelConfig | None:
    """For a model on its own code, which has no features for a head to read."""
    from shardwise.models.families.eagle import is_named_head

    own = _config_of_draft(model, model.draft_source.name) if model.draft_source else None
    if own is not None:
        with blaming_draft(own):
            if own.source.is_gguf or not is_named_head(own.source.read_json("config.json") or {}):
                _check_tokenizers(model, own)
                return own
    if own is not None or model.options.draft == "mtp":
        why = f"a draft head needs an optimized model family, and {model.obstacle_to_decoder}"
        Limit.OWN_CODE.check([EAGLE_HEAD if own else MTP], why=why)
    return None


def draft_weights(draft: ModelConfig, catalog: Catalog) -> ModelWeights:
    weights, is_quantized = (
        draft.weights_of(catalog),
        any(isinstance(each, QuantizedTensor) for each in catalog.values()),
    )
    return replace(weights, quantize=None) if is_quantized else weights  # never quantized twice


@contextmanager
def blaming_draft(draft: ModelConfig) -> Iterator[None]:
    """Errors about a config or a checkpoint would otherwise seem to be about the model's."""
    try:
        yield
    except ShardwiseError as error:
        kind = InvalidArgument if isinstance(error, InvalidArgument) else ShardwiseError
        raise kind(f"The draft {draft.named_source.name} cannot be used. {error}") from error.__cause__


def _config_of_draft(model: ModelConfig, name: str) -> ModelConfig:
    names = "revision", "subfolder", "adapter", "adapters", "config_overrides", "tokenizer"
    of_the_model: dict[str, Any] = dict.fromkeys(names)
    options = replace(model.options, trust_remote_code=False, model_impl="auto", **of_the_model)
    return ModelConfig(name, options, model.host, model.available)


def _check_tokenizers(model: ModelConfig, draft: ModelConfig) -> None:
    if draft.tokenizer is not None and model.tokenizer is not None:
        _check_vocabularies(model.tokenizer.get_vocab(), draft.tokenizer.get_vocab())


def _check_vocabularies(ours: Mapping[str, int], theirs: Mapping[str, int]) -> None:
    """Versions of one tokenizer differ in which of the ids that they keep in reserve have been given a meaning."""
    ours, theirs = ({t: i for t, i in each.items() if not _PLACEHOLDER.fullmatch(t)} for each in (ours, theirs))
    if difference := _first_difference(ours, theirs):
        raise InvalidArgument(
            f"Its tokenizer disagrees with the model's: {difference}. Use a draft with the model's tokenizer, or "
            'draft="ngram".'
        )


def _first_difference(ours: Mapping[str, int], theirs: Mapping[str, int]) -> str | None:
    their_tokens = {number: token for token, number in theirs.items()}
    for token in sorted(ours, key=ours.__getitem__):
        number = ours[token]
        if theirs.get(token, number) != number:
            return f"{token!r} has the id {number} in the model and {theirs[token]} in the draft"
        if token not in theirs and number in their_tokens:
            return f"the id {number} is {token!r} in the model and {their_tokens[number]!r} in the draft"
    if len(ours.keys() & theirs.keys()) < _LEAST_COMMON * max(len(ours), len(theirs)):
        example = min(ours.keys() ^ theirs.keys())
        return f"the model has {len(ours)} tokens and the draft {len(theirs)}, and only one of them has {example!r}"
    return None
