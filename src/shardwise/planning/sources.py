"""Where the options say that a model, its adapter, its tokenizer and its draft are."""

import os
from dataclasses import replace
from typing import Any

from shardwise.checkpoint.source import ModelSource
from shardwise.config import Options
from shardwise.errors import InvalidArgument


def model_source(model: object, options: Options, in_parts: bool = False) -> ModelSource:
    """The model as it was named, without `adapter`."""
    name = ModelSource.resolve(model)
    if options.subfolder:
        if "/" not in name or ModelSource(name).is_gguf:
            raise InvalidArgument(f'With subfolder, the model must be a folder or "owner/repo", not {model!r}.')
        name = ModelSource.resolve(f"{name}/{options.subfolder.strip('/')}")
    return ModelSource(
        name, options.revision, options.token, options.cache_dir, options.trust_remote_code, None, in_parts
    )


def adapted_source(model: object, options: Options, in_parts: bool = False) -> ModelSource:
    source, adapter = model_source(model, options, in_parts), adapter_source(options)
    return replace(adapter, applied_to=source) if adapter else source


def adapter_source(options: Options) -> ModelSource | None:
    try:
        return None if options.adapter is None else other_source(options.adapter, options)
    except InvalidArgument:
        raise InvalidArgument(
            f"adapter must be a hub name or a folder with adapter_config.json, not {options.adapter!r}."
        ) from None


def unmerged_sources(options: Options) -> dict[str, ModelSource]:
    """Those of `adapters`, by name."""
    sources = {}
    for name, place in (options.adapters or {}).items():
        try:
            sources[name] = other_source(place, options)
        except InvalidArgument as error:
            raise InvalidArgument(f"The adapter {name!r} cannot be found. {error}") from None
    return sources


def draft_source(options: Options) -> ModelSource | None:
    """None unless the draft has files of its own."""
    if options.draft in (None, "ngram", "mtp"):
        return None
    try:
        return replace(other_source(options.draft, options), trust_remote_code=False)
    except InvalidArgument as error:
        raise InvalidArgument(f'draft must be "ngram", "mtp", a model or an EAGLE head. {error}') from None


def other_source(name: object, options: Options) -> ModelSource:
    """`revision` and `subfolder` are the model's, and mean nothing in another repository."""
    return ModelSource(ModelSource.resolve(name), None, options.token, options.cache_dir, options.trust_remote_code)


def read_tokenizer(model: ModelSource, config: Any, options: Options) -> Any:
    """The one that was given, or else the model's own, or None."""
    given = options.tokenizer
    if given is None:
        return model.read_tokenizer(config)
    if isinstance(given, str | os.PathLike):
        given = other_source(given, options).read_tokenizer()
    if not hasattr(given, "apply_chat_template"):
        raise InvalidArgument(
            f"tokenizer must be a transformers tokenizer, or the name or folder of one, not {options.tokenizer!r}."
        )
    return given
