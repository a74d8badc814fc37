"""Starting the ranks, checking the weights and the memory, and reading the tokenizer while the ranks load."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

from shardwise.checkpoint.catalog import guess_weight_bytes
from shardwise.checkpoint.digests import key_of
from shardwise.config import Options
from shardwise.distributed.rank_setup import RankSetup
from shardwise.errors import InvalidArgument, warn
from shardwise.frontend.cluster import ray_hosts, torchrun_hosts
from shardwise.frontend.cluster.hosts import Cluster
from shardwise.frontend.engine_client import EngineClient
from shardwise.frontend.generation_config import GenerationDefaults
from shardwise.frontend.llm_engine import LLMEngine
from shardwise.frontend.save import ModelFiles, read_files
from shardwise.host import Host
from shardwise.planning.devices import choose_backend
from shardwise.planning.layout import Layout, Running
from shardwise.planning.memory import PROCESS_BYTES
from shardwise.planning.model_config import ModelConfig
from shardwise.planning.rank_start import finish_loading, no_garbage_collection, setups_for


def launch(model: object, options: Options) -> LLMEngine:
    with ExitStack() as on_failure:
        cluster = _open_cluster(model, options, on_failure)
        model_config = ModelConfig(model, options, Host(), cluster.survey(options) if cluster else None)
        client = None if cluster else _start_ranks_early(model_config)
        if client:
            on_failure.callback(client.pool.close)
        with no_garbage_collection():
            is_optimized = model_config.has_fast_description
        if is_optimized:
            client, running, jobs, job, weights_key = _load_decoder(model_config, client, cluster, on_failure)
        else:
            on_failure.close()  # those ranks would have run the decoder
            client, running, job = _load_module(model_config, on_failure)
            jobs, weights_key = [job] * len(running.devices), None
        with no_garbage_collection():
            files = read_files(model_config)
        defaults = _read_defaults(files)
        if running.context < running.wanted_context:
            limit = "kv_cache_tokens" if options.kv_cache_tokens else "the free memory"
            warn(
                f"max_context is {running.context} tokens instead of {running.wanted_context}: {limit} allows no more."
            )

        def restart(setups: Sequence[RankSetup]) -> EngineClient:
            module = "generation" if is_optimized else "module_generation"
            again = EngineClient(module, setups, options.timeout, cluster.nodes if cluster else None)
            on_failure.callback(again.pool.close)
            again.load(jobs)
            return again

        client = finish_loading(client, running.parameters, restart)
        if cluster:
            client.pool.when_ended(cluster.close)
        on_failure.pop_all()
    return LLMEngine(client, running, files, defaults, job, weights_key)


def _open_cluster(model: object, options: Options, on_failure: ExitStack) -> Cluster | None:
    if options.cluster is None:
        return None
    opener = ray_hosts.open_cluster if options.cluster == "ray" else torchrun_hosts.open_cluster
    if cluster := opener(model, options):
        on_failure.callback(cluster.close)
        if not options.random_weights:
            cluster.start_reading(options)
    return cluster


def _load_decoder(
    model_config: ModelConfig, client: EngineClient | None, cluster: Cluster | None, on_failure: ExitStack
) -> tuple[EngineClient, Running, list[Any], Any, str | None]:
    """With each rank's job, the whole model's, and the key of its weights."""
    model_config.site.check_kernels(model_config.options)
    layout = _lay_out_checkpoint(model_config)
    cache = layout.fit_cache(model_config.free_memory)
    client = client or _start_ranks(model_config, layout.devices, 0, cluster)
    on_failure.callback(client.pool.close)
    jobs = _jobs_of(model_config, layout, client)
    if cluster and not model_config.options.random_weights:
        jobs = cluster.with_own_files(jobs, [each.contents for each in (layout, layout.draft) if each])
    client.load(jobs)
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
        hosts=[machine.name for machine in model_config.site.machines for _ in machine.ranks],
    )
    whole = replace(layout.job(cache.capacity), tensors=None, draft=None)
    return client, running, jobs, whole, key_of(layout.contents)


def _jobs_of(model_config: ModelConfig, layout: Layout, client: EngineClient) -> list[Any]:
    capacity = layout.fit_cache(model_config.free_memory).capacity
    shares_routes = not model_config.site.rounds_alike(layout.backend, layout.grid.tp)
    of_stages = [replace(layout.job(capacity, plan), shares_routes=shares_routes) for plan in layout.stages]
    jobs = [job for job in of_stages for _ in range(layout.grid.tp)] * layout.grid.dp
    return jobs[: client.grid.ranks]  # one process drives all the XLA devices


def _load_module(model_config: ModelConfig, on_failure: ExitStack) -> tuple[EngineClient, Running, Any]:
    from shardwise.autoshard.generation.layout import lay_out_module

    reason = f"{model_config.obstacle_to_decoder}, so the model runs on transformers' code and keeps its own cache"
    if model_config.options.on_xla:
        raise InvalidArgument(
            f'Generating on devices="xla" needs an optimized model family: {reason}, which changes shape with every '
            "token. Use other devices, or shardwise.load for forward passes."
        )
    if model_config.options.kv_dtype != "auto":
        raise InvalidArgument(f"kv_dtype needs an optimized model family: {reason}.")
    model_config.options.refuse_decoding(reason)
    model_config.options.refuse_spreading(reason)

    def start(devices: list[str]) -> EngineClient:
        setups = setups_for(model_config.options, model_config.host, devices, "transformers")
        client = EngineClient("module_generation", setups, model_config.options.timeout)
        on_failure.callback(client.pool.close)
        return client

    early = start(model_config.site.choices[0]) if len(model_config.site.choices) == 1 else None
    job, running = lay_out_module(model_config)
    client = early or start(running.devices)
    client.load([job] * len(running.devices))
    return client, running, job


def _start_ranks_early(model_config: ModelConfig) -> EngineClient | None:
    """Before the config is read, where the devices are settled and memory is plainly ample."""
    options, (devices, *others) = model_config.options, model_config.site.choices
    if others:
        return None
    on_cpus = "cpu" in devices
    from_files = on_cpus and not options.config_overrides and not options.random_weights
    expected = guess_weight_bytes(model_config.named_source, options.dtype, options.quantize) if from_files else 0
    processes = len(devices) * PROCESS_BYTES["cpu" if choose_backend(options, devices) == "cpu" else "reference"]
    if not options.on_xla and expected * options.dp + processes > model_config.free_memory["cpu"][0] / 2:
        return None
    return _start_ranks(model_config, devices, expected)


def _start_ranks(
    model_config: ModelConfig, devices: list[str], expected_bytes: int, cluster: Cluster | None = None
) -> EngineClient:
    site = model_config.site
    options = site.options_on(devices, model_config.options)
    setups = setups_for(
        options, model_config.host, devices, choose_backend(options, devices), expected_bytes, site.machines
    )
    return EngineClient("generation", setups, options.timeout, cluster.nodes if cluster else None)


def _lay_out_checkpoint(model_config: ModelConfig) -> Layout:
    with no_garbage_collection():
        model = model_config.expected_contents()
        draft = model_config.read_draft()
    expected = partial(model_config.lay_out, model, draft.expected_contents(model) if draft else None)
    if model_config.options.random_weights:
        return expected()
    if model_config.dtype and not getattr(model_config.config, "quantization_config", None):
        if draft and not draft.is_size_known:
            expected = partial(model_config.lay_out, model)
        expected().fit_cache(model_config.free_memory)  # spares a download that cannot be used
    else:  # its size is not known yet, but the options may already not suit it
        model_config.lay_out(model)
    model = model_config.fetch_contents()
    return model_config.lay_out(model, draft.fetch_contents(model) if draft else None)


def _read_defaults(files: ModelFiles) -> GenerationDefaults:
    others = (files.config, files.config.get_text_config(), files.tokenizer)
    return GenerationDefaults.from_generation_config(
        files.generation, [getattr(each, "eos_token_id", None) for each in others]
    )
