"""The `draft` option, where it names weights: finding them, and checking that they suit the model."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

from shardwise.checkpoint.quantized.tensors import QuantizedTensor
from shardwise.errors import InvalidArgument, ShardwiseError, notice
from shardwise.startup.blueprint import Blueprint
from shardwise.startup.layout import Contents

_PLACEHOLDER = re.compile(r"<\|?(reserved|unused|dummy|placeholder)\w*\d\|?>|\[(PAD|unused|control_)\d+\]")
_LEAST_COMMON = 0.9  # of the larger vocabulary


class DraftBlueprint:
    """Making one fetches no weights."""

    def __init__(self, model: Blueprint, name: str) -> None:
        others = {"revision": None, "adapter": None, "config_overrides": None, "tokenizer": None}
        self._own = Blueprint(name, replace(model.options, trust_remote_code=False, **others), model.host, model.site)
        with self._blamed():
            if not self._own.is_for_fast_decoder:
                raise InvalidArgument(f"It is no language model of a fast family, but a {self._own.config.model_type}.")
            if self._own.tokenizer is not None and model.tokenizer is not None:
                _check_vocabularies(model.tokenizer.get_vocab(), self._own.tokenizer.get_vocab())
            limit = self._own.description.context_limit
        if limit and limit < (model.options.max_context or model.description.context):
            notice(f"The draft's positions end at {limit}, so it guesses badly in longer sequences.")

    @property
    def is_size_known(self) -> bool:
        return bool(self._own.dtype) and not getattr(self._own.config, "quantization_config", None)

    def expected_contents(self, model: Contents) -> Contents:
        return self._own.expected_contents()

    def fetch_contents(self, model: Contents) -> Contents:
        with self._blamed():
            contents = self._own.fetch_contents()
        is_quantized = any(isinstance(each, QuantizedTensor) for each in (contents.tensors or {}).values())
        return replace(contents, quantize=None) if is_quantized else contents

    @contextmanager
    def _blamed(self) -> Iterator[None]:
        """Errors about a config or a checkpoint would otherwise seem to be about the model's."""
        try:
            yield
        except ShardwiseError as error:
            kind = InvalidArgument if isinstance(error, InvalidArgument) else ShardwiseError
            raise kind(f"The draft {self._own.source.name} cannot be used. {error}") from error.__cause__


def read_draft(model: Blueprint) -> DraftBlueprint | None:
    source = model.options.draft_source()
    return source and DraftBlueprint(model, source.name)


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
