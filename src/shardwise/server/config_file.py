"""The models that the operator named, on the command line and in a TOML file."""

import os
import tomllib
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from shardwise.checkpoint.source import ModelSource
from shardwise.config import Options
from shardwise.declarations import keywords_of, spelling
from shardwise.errors import InvalidArgument, ShardwiseError, check_integer, check_keywords, explained
from shardwise.frontend.chat.template import read_template
from shardwise.server.model_entry import ModelEntry

_OWN_KEYS = ("model", "name", "chat_template", "max_queue", "adapters")
_PLACES = ("model", "adapter", "tokenizer", "draft", "chat_template", "cache_dir", "dump_programs")
_TEXTS = (*_PLACES, "name", "revision")
# Given to a model that they were not meant for, these could change its answers without an error.
_FOR_ONE_MODEL = ("adapter", "tokenizer", "revision", "subfolder", "config_overrides", "attention")


def read_entries(models: Sequence[str], config: Path | None, flags: ModelEntry) -> list[ModelEntry]:
    """`flags` has what the flags say, with an empty name unless one was given. The file's options override them."""
    flags = replace(flags, inherited=frozenset(flags.options))
    entries = [replace(flags, name=flags.name or model, model=model) for model in models]
    entries += _read_file(config, flags) if config else []
    if not entries:
        raise InvalidArgument("Name a model, or give a file of models with --config.")
    own = {"served_model_name": flags.name, "chat_template": flags.chat_template, "adapters": flags.adapters}
    given = [name for name, value in own.items() if value] + [name for name in _FOR_ONE_MODEL if name in flags.options]
    if len(entries) > 1 and given:
        raise InvalidArgument(
            f"{spelling(given[0])} is for one model, and there are {len(entries)}. Set it in a file, with --config."
        )
    [(name, count)] = Counter(name for each in entries for name in (each.name, *each.adapters)).most_common(1)
    if count > 1:
        raise InvalidArgument(f"{count} models or adapters are named {name!r}. Give each its own name.")
    return entries


def _read_file(path: Path, flags: ModelEntry) -> list[ModelEntry]:
    with explained(f"{path} cannot be read as TOML in UTF-8", InvalidArgument):
        document = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    tables = document.pop("models", None)
    if document or not (tables and isinstance(tables, list) and all(isinstance(each, dict) for each in tables)):
        found = f", and it has {next(iter(document))!r} outside them" if document else ""
        raise InvalidArgument(f"{path} must consist of a [[models]] table for each model{found}.")
    entries = []
    for number, table in enumerate(tables, 1):
        try:
            entries.append(_read_table(table, path.absolute().parent, flags))
        except ShardwiseError as error:
            raise InvalidArgument(f"Model {number} of {path}: {error}") from None
    return entries


def _read_table(table: Mapping[str, Any], folder: Path, flags: ModelEntry) -> ModelEntry:
    check_keywords(table, [*_OWN_KEYS, *keywords_of(Options)])
    if "model" not in table:
        raise InvalidArgument('It needs a line such as model = "owner/name".')
    if not isinstance(adapters := table.get("adapters", {}), dict) or "" in adapters:
        raise InvalidArgument('adapters must be a table of names and places, such as {sql = "./sql-lora"}.')
    texts = {key: table[key] for key in _TEXTS if key in table} | {f"adapters.{key}": adapters[key] for key in adapters}
    for key, value in texts.items():
        if not isinstance(value, str) or not value.strip():
            raise InvalidArgument(f"{key} must be text in quotes, and not empty. It is {value!r}.")
    placed = {key: _beside(folder, value) if key in _PLACES else value for key, value in table.items()}
    own = {key: value for key, value in placed.items() if key not in _OWN_KEYS}
    Options(**(options := {**flags.options, **own}))
    return ModelEntry(
        table.get("name") or flags.name or table["model"],
        ModelSource.resolve(placed["model"]),
        options,
        read_template(placed["chat_template"]) if "chat_template" in table else flags.chat_template,
        check_integer("max_queue", table.get("max_queue", flags.max_queue), 1),
        {**flags.adapters, **{name: _beside(folder, place) for name, place in adapters.items()}},
        flags.inherited - own.keys(),
    )


def _beside(folder: Path, place: str) -> str:
    """A relative path starts from the file's folder. Anything else, such as a Hub name, stays as it is."""
    is_path = place.startswith(("./", "../")) or os.path.exists(folder / place)  # noqa: PTH110
    return str(folder / place) if is_path else place
