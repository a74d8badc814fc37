"""Starting the ranks, checking the weights and the memory, and reading the tokenizer while the ranks load."""

import gc
import os
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from shardwise import native
from shardwise.checkpoint.catalog import guess_weight_bytes, read_catalog
from shardwise.checkpoint.dtypes import MODEL_DTYPES
from shardwise.checkpoint.source import ModelSource
from shardwise.checkpoint.tensors import StoredTensor
from shardwise.decoder.description import Description
from shardwise.decoder.matching import match_checkpoint
from shardwise.engine.client import Client
from shardwise.engine.messages import Job, Setup
from shardwise.engine.params import Defaults
from shardwise.engine.prompts import PromptReader
from shardwise.errors import InvalidArgument, notice
from shardwise.ranks.host import Host
from shardwise.ranks.placement import place_ranks
from shardwise.startup.blueprint import Blueprint
from shardwise.startup.devices import choose_backend
from shardwise.startup.layout import PROCESS_BYTES, Layout
from shardwise.startup.options import Options


@dataclass(frozen=True)
class Launched:
    client: Client
    layout: Layout
    prompts: PromptReader
    defaults: Defaults


def launch(model: object, options: Options) -> Launched:
    blueprint = Blueprint(model, options, Host())
    client = None
    try:
        client = _start_ranks_early(blueprint)
        with _no_garbage_collection():
            description = blueprint.description
        layout, tensors = _lay_out_checkpoint(blueprint, description)
        cache = layout.fit_cache(blueprint.free_memory)
        client = client or _start_ranks(blueprint, layout.devices, 0)
        client.load(Job(layout.description, layout.plan, tensors, layout.dtype, cache.capacity))
        with _no_garbage_collection():
            tokenizer = _read_tokenizer(blueprint)
        defaults = _read_defaults(blueprint, tokenizer)
        if cache.context < layout.context:
            limit = "kv_cache_tokens" if options.kv_cache_tokens else "the free memory"
            notice(f"max_context is {cache.context} tokens instead of {layout.context}: {limit} allows no more.")
        _show_loading(client, layout)
    except BaseException:
        if client:
            client.pool.close()
        raise
    return Launched(client, layout, PromptReader(tokenizer, layout.description.vocabulary, cache.context), defaults)


@contextmanager
def _no_garbage_collection() -> Iterator[None]:
    """Importing torch and transformers makes many lasting objects, and scanning them takes about a second."""
    if not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def _start_ranks_early(blueprint: Blueprint) -> Client | None:
    """Before the config is read, where the devices are settled and memory is plainly ample."""
    options, (devices, *others) = blueprint.options, blueprint.device_choices
    from_files = not options.config_overrides and not options.random_weights
    expected = guess_weight_bytes(blueprint.source, options.dtype) if from_files else 0
    processes = len(devices) * PROCESS_BYTES[choose_backend(options, devices)]
    if others or expected + processes > blueprint.free_memory["cpu"][0] / 2:
        return None
    return _start_ranks(blueprint, devices, expected)


def _start_ranks(blueprint: Blueprint, devices: list[str], expected_bytes: int) -> Client:
    options, host = blueprint.options, blueprint.host
    if native.is_built():
        native.instruction_set()  # refuses a wrong SHARDWISE_ISA before any rank starts
    else:
        notice("The native module was not built, so the slow reference back end runs. See `shardwise doctor`.")
    backend, shares = choose_backend(options, devices), options.shares_of(len(devices))
    placements = place_ranks(host.cores(), host.cpu_quota(), shares, options.threads)
    setups = [
        Setup(backend, device, placement, native.is_built(), int(expected_bytes * (share / sum(shares))))
        for device, placement, share in zip(devices, placements, shares, strict=True)
    ]
    return Client(setups, options.timeout)


def _lay_out_checkpoint(
    blueprint: Blueprint, description: Description
) -> tuple[Layout, dict[str, StoredTensor] | None]:
    dtype = blueprint.dtype
    if blueprint.options.random_weights:
        return blueprint.lay_out(description, dtype or "float32"), None
    if dtype:
        blueprint.lay_out(description, dtype).fit_cache(blueprint.free_memory)  # spares a download that cannot be used
    catalog = read_catalog(blueprint.source, getattr(blueprint.config, "transformers_weights", None))
    description, tensors = match_checkpoint(description, catalog, blueprint.tensors_before_overrides())
    if dtype is None:
        [(dtype, _)] = Counter(each.dtype for each in tensors.values() if len(each.shape) == 2).most_common(1)
    return blueprint.lay_out(description, dtype if dtype in MODEL_DTYPES else "float32"), tensors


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
        if doubt := source.doubt("generation_config.json"):
            notice(f"Stop tokens and sampling defaults come from config.json.{doubt}")
        settings = source.read_json("config.json") or {}
    if "eos_token_id" in overrides:
        settings["eos_token_id"] = overrides["eos_token_id"]
    other_eos = [getattr(each, "eos_token_id", None) for each in (blueprint.config, tokenizer)]
    return Defaults.from_generation_config(settings, other_eos)


def _show_loading(client: Client, layout: Layout) -> None:
    from huggingface_hub.utils.tqdm import tqdm

    total = sum(map(layout.plan.parameters_held, range(layout.plan.ranks)))
    with tqdm(total=total, desc="Loading weights", unit="", unit_scale=True, leave=False) as bar:
        while not client.wait_until_ready(0.1):
            bar.update(int(client.pool.board.loaded.sum()) - bar.n)
