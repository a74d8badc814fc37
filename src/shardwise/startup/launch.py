"""Checking the weights and the memory, starting the ranks, and reading the tokenizer while they load."""

import os
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

from huggingface_hub.utils.tqdm import tqdm

from shardwise import native
from shardwise.checkpoint.catalog import read_catalog
from shardwise.checkpoint.dtypes import MODEL_DTYPES
from shardwise.checkpoint.source import ModelSource
from shardwise.checkpoint.tensors import StoredTensor
from shardwise.decoder.matching import match_checkpoint
from shardwise.engine.client import Client
from shardwise.engine.messages import Job
from shardwise.engine.params import Defaults
from shardwise.engine.prompts import PromptReader
from shardwise.errors import InvalidArgument, notice
from shardwise.ranks.placement import place_ranks
from shardwise.startup.blueprint import Blueprint
from shardwise.startup.layout import CacheSize, Layout


@dataclass(frozen=True)
class Launched:
    client: Client
    layout: Layout
    prompts: PromptReader
    defaults: Defaults


def launch(blueprint: Blueprint) -> Launched:
    layout, tensors = _lay_out_checkpoint(blueprint)
    cache = blueprint.fit_cache(layout)
    if cache.context < layout.context:
        limit = "kv_cache_tokens allows" if blueprint.options.kv_cache_tokens else "the free memory allows"
        notice(f"max_context is {cache.context} tokens instead of {layout.context}, which is all that {limit}.")
    if native.is_built():
        native.instruction_set()  # refuses a wrong SHARDWISE_ISA before any rank starts
    else:
        notice("The native module was not built, so the slow reference back end runs. See `shardwise doctor`.")
    client = Client(_jobs(blueprint, layout, tensors, cache), blueprint.options.timeout)
    try:
        tokenizer = _read_tokenizer(blueprint)
        defaults = _read_defaults(blueprint, tokenizer)
        _show_loading(client, layout)
    except BaseException:
        client.pool.close()
        raise
    return Launched(client, layout, PromptReader(tokenizer, layout.description.vocabulary, cache.context), defaults)


def _lay_out_checkpoint(blueprint: Blueprint) -> tuple[Layout, dict[str, StoredTensor] | None]:
    description, dtype = blueprint.description, blueprint.dtype
    if blueprint.options.random_weights:
        return blueprint.lay_out(description, dtype or "float32"), None
    if dtype:
        blueprint.fit_cache(blueprint.lay_out(description, dtype))  # spares a download that cannot be used
    catalog = read_catalog(blueprint.source)
    description, tensors = match_checkpoint(description, catalog, blueprint.tensors_before_overrides())
    if dtype is None:
        [(dtype, _)] = Counter(each.dtype for each in tensors.values() if len(each.shape) == 2).most_common(1)
    return blueprint.lay_out(description, dtype if dtype in MODEL_DTYPES else "float32"), tensors


def _jobs(blueprint: Blueprint, layout: Layout, tensors: dict[str, StoredTensor] | None, cache: CacheSize) -> list[Job]:
    host = blueprint.host
    placements = place_ranks(host.cores(), host.cpu_quota(), layout.shares, blueprint.options.threads)
    return [
        Job(
            description=layout.description,
            plan=layout.plan,
            tensors=tensors,
            dtype=layout.dtype,
            backend=layout.backend,
            device=device,
            placement=placement,
            capacity=cache.capacity,
            shared_memory=native.is_built(),
        )
        for device, placement in zip(layout.devices, placements, strict=True)
    ]


def _read_tokenizer(blueprint: Blueprint) -> Any:
    given = blueprint.options.tokenizer
    if given is None:
        return blueprint.source.read_tokenizer(blueprint.config)
    if isinstance(given, str | os.PathLike):
        given = replace(blueprint.source, name=ModelSource.resolve(given), revision=None).read_tokenizer()
    if not hasattr(given, "apply_chat_template"):
        raise InvalidArgument(
            "tokenizer must be a transformers tokenizer, or the name or folder of one, "
            f"not {blueprint.options.tokenizer!r}."
        )
    return given


def _read_defaults(blueprint: Blueprint, tokenizer: Any) -> Defaults:
    source, overrides = blueprint.source, blueprint.options.config_overrides or {}
    settings = source.read_json("generation_config.json")
    if settings is None:  # older models keep these in their config
        settings = source.read_json("config.json") or {}
    if "eos_token_id" in overrides:
        settings["eos_token_id"] = overrides["eos_token_id"]
    other_eos = [getattr(each, "eos_token_id", None) for each in (blueprint.config, tokenizer)]
    return Defaults.from_generation_config(settings, other_eos)


def _show_loading(client: Client, layout: Layout) -> None:
    total = sum(map(layout.plan.parameters_held, range(layout.plan.ranks)))
    with tqdm(total=total, desc="Loading weights", unit="", unit_scale=True, leave=False) as bar:
        while not client.wait_until_ready(0.1):
            bar.update(int(client.pool.board.loaded.sum()) - bar.n)
