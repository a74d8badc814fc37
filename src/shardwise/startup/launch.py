"""Starting the ranks, checking the weights and the memory, and reading the tokenizer while the ranks load."""

import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from shardwise.checkpoint.catalog import guess_weight_bytes
from shardwise.engine.client import Client
from shardwise.engine.messages import Setup
from shardwise.engine.params import Defaults
from shardwise.engine.prompts import PromptReader
from shardwise.errors import InvalidArgument, notice
from shardwise.ranks.host import Host
from shardwise.startup.blueprint import Blueprint
from shardwise.startup.devices import choose_backend
from shardwise.startup.layout import PROCESS_BYTES, Layout, Running
from shardwise.startup.options import Options
from shardwise.startup.ranks import finish_loading, no_garbage_collection, setups_for
from shardwise.startup.saving import ModelFiles, read_files, save_from_ranks

if TYPE_CHECKING:
    from shardwise.startup.drafting import DraftBlueprint


@dataclass(frozen=True)
class Launched:
    client: Client
    running: Running
    prompts: PromptReader
    defaults: Defaults
    save: Callable[[str | os.PathLike[str]], None]


def launch(model: object, options: Options) -> Launched:
    blueprint = Blueprint(model, options, Host())
    with ExitStack() as on_failure:
        client = _start_ranks_early(blueprint)
        if client:
            on_failure.callback(client.pool.close)
        with no_garbage_collection():
            is_fast = blueprint.has_fast_description
        if is_fast:
            client, running, job = _load_decoder(blueprint, client, on_failure)
        else:
            on_failure.close()  # those were ranks of the fast decoder
            client, running, job = _load_module(blueprint, on_failure)
        with no_garbage_collection():
            files = read_files(blueprint)
        defaults = _read_defaults(files)
        if running.context < running.wanted_context:
            limit = "kv_cache_tokens" if options.kv_cache_tokens else "the free memory"
            notice(
                f"max_context is {running.context} tokens instead of {running.wanted_context}: {limit} allows no more."
            )

        def restart(setups: Sequence[Setup]) -> Client:
            again = Client("generation" if is_fast else "module_generation", setups, options.timeout)
            on_failure.callback(again.pool.close)
            again.load(job)
            return again

        client = finish_loading(client, running.parameters, restart)
        on_failure.pop_all()
    prompts = PromptReader(files.tokenizer, running.vocabulary, running.context, running.images)
    saved_job = replace(job, tensors=None, draft=None) if is_fast else job
    return Launched(client, running, prompts, defaults, partial(save_from_ranks, client, saved_job, files))


def _load_decoder(blueprint: Blueprint, client: Client | None, on_failure: ExitStack) -> tuple[Client, Running, Any]:
    blueprint.site.check_kernels(blueprint.options)
    layout = _lay_out_checkpoint(blueprint)
    cache = layout.fit_cache(blueprint.free_memory)
    client = client or _start_ranks(blueprint, layout.devices, 0)
    on_failure.callback(client.pool.close)
    job = layout.job(cache.capacity)
    client.load(job)
    description = layout.description
    states = ["embeddings", *(layer.name for layer in description.layers)]
    running = Running(
        layout.devices,
        layout.dtype,
        layout.backend,
        description.vocabulary,
        states,
        layout.parameters,
        layout.context,
        cache.context,
        embedding_width=description.embedding_width,
    )
    return client, running, job


def _load_module(blueprint: Blueprint, on_failure: ExitStack) -> tuple[Client, Running, Any]:
    from shardwise.startup.module_generation import lay_out_module

    if blueprint.options.kv_dtype != "auto":
        raise InvalidArgument(f"kv_dtype needs a fast family, and {blueprint.config.model_type} keeps its own cache.")
    blueprint.options.refuse_decoding(f"{blueprint.config.model_type} is no fast family, and keeps its own cache")

    def start(devices: list[str]) -> Client:
        setups = setups_for(blueprint.options, blueprint.host, devices, "transformers")
        client = Client("module_generation", setups, blueprint.options.timeout)
        on_failure.callback(client.pool.close)
        return client

    early = start(blueprint.site.choices[0]) if len(blueprint.site.choices) == 1 else None
    job, running = lay_out_module(blueprint)
    client = early or start(running.devices)
    client.load(job)
    return client, running, job


def _start_ranks_early(blueprint: Blueprint) -> Client | None:
    """Before the config is read, where the devices are settled and memory is plainly ample."""
    options, (devices, *others) = blueprint.options, blueprint.site.choices
    if others:
        return None
    on_cpus = "cpu" in devices
    from_files = on_cpus and not options.config_overrides and not options.random_weights
    expected = guess_weight_bytes(blueprint.source, options.dtype, options.quantize) if from_files else 0
    processes = len(devices) * PROCESS_BYTES["cpu" if choose_backend(options, devices) == "cpu" else "reference"]
    if expected + processes > blueprint.free_memory["cpu"][0] / 2:
        return None
    return _start_ranks(blueprint, devices, expected)


def _start_ranks(blueprint: Blueprint, devices: list[str], expected_bytes: int) -> Client:
    options = blueprint.site.options_on(devices, blueprint.options)
    setups = setups_for(options, blueprint.host, devices, choose_backend(options, devices), expected_bytes)
    return Client("generation", setups, options.timeout)


def read_draft(blueprint: Blueprint) -> "DraftBlueprint | None":
    if (source := blueprint.options.draft_source()) is None:
        return None
    from shardwise.startup.drafting import DraftBlueprint  # which imports transformers

    return DraftBlueprint(blueprint, source.name)


def _lay_out_checkpoint(blueprint: Blueprint) -> Layout:
    with no_garbage_collection():
        model = blueprint.expected_contents()
        draft = read_draft(blueprint)
    expected = partial(blueprint.lay_out, model, draft.expected_contents(model) if draft else None)
    if blueprint.options.random_weights:
        return expected()
    if blueprint.dtype and not getattr(blueprint.config, "quantization_config", None):
        if draft and not draft.is_size_known:
            expected = partial(blueprint.lay_out, model)
        expected().fit_cache(blueprint.free_memory)  # spares a download that cannot be used
    model = blueprint.fetch_contents()
    return blueprint.lay_out(model, draft.fetch_contents(model) if draft else None)


def _read_defaults(files: ModelFiles) -> Defaults:
    others = (files.config, files.config.get_text_config(), files.tokenizer)
    return Defaults.from_generation_config(files.generation, [getattr(each, "eos_token_id", None) for each in others])
