"""Starting the ranks, checking the weights and the memory, and reading the tokenizer while the ranks load."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, cast

from shardwise.autoshard.generation.image_processor import ImageProcessor
from shardwise.backends.platform import TORCH_PROCESS_BYTES
from shardwise.backends.registry import choose_platform, platform_of
from shardwise.checkpoint.catalog import guess_weight_bytes
from shardwise.checkpoint.digests import key_of
from shardwise.checkpoint.disk_cache import size_limit
from shardwise.checkpoint.held_tower import HeldTower
from shardwise.config import Options
from shardwise.distributed.rank_setup import RankSetup
from shardwise.errors import ShardwiseError
from shardwise.frontend.engine_client import EngineClient
from shardwise.frontend.generation_config import GenerationDefaults
from shardwise.frontend.inputs.image_prompts import ImageEncoder
from shardwise.frontend.inputs.tower import TowerClient
from shardwise.frontend.llm_engine import LLMEngine
from shardwise.frontend.reopening.cache import OpeningCache, Reopened
from shardwise.frontend.reopening.files import OpenedFiles
from shardwise.frontend.reopening.warning_log import WarningLog
from shardwise.frontend.save import read_files
from shardwise.frontend.tasks import POOLING_TASKS, Task, task_of
from shardwise.host import Host
from shardwise.logger import warn
from shardwise.planning.cpu_fallback import on_gpus_or_cpus
from shardwise.planning.draft_config import read_draft
from shardwise.planning.kernel_fallback import KernelFallback
from shardwise.planning.layout import Layout, ModelInfo
from shardwise.planning.model_config import ModelConfig
from shardwise.planning.rank_start import finish_loading, setups_for
from shardwise.protocol.job import DecoderJob
from shardwise.system import no_garbage_collection

if TYPE_CHECKING:
    from shardwise.frontend.cluster.hosts import Cluster


def launch(model: object, options: Options) -> LLMEngine | Task:
    """Gives the model's task instead, if that is to embed, score or classify."""
    return on_gpus_or_cpus(partial(_launch, model), options)


def _launch(model: object, options: Options) -> LLMEngine | Task:
    size_limit()  # refuses a wrong setting before any rank starts
    with ExitStack() as on_failure:
        cluster = _open_cluster(model, options, on_failure)
        options = cluster.agree_on_revision(model, options) if cluster else options
        available = cluster.survey(options) if cluster else None
        model_config = ModelConfig(model, options, Host(), available, in_parts=bool(cluster and cluster.in_parts))
        ranks = _Ranks(model_config, cluster)
        on_failure.callback(ranks.close)
        if not cluster:
            _start_early(ranks, model_config)
        elif not options.random_weights:
            cluster.start_reading(options)  # only now, since it would have slowed the hosts while they were measured
        cache = OpeningCache(model_config)
        reopened = cache.find()
        if not reopened and (task := task_of(model_config.adapted_source, options)) in POOLING_TASKS:
            return task
        if layout := _lay_out_decoder(model_config, reopened, cache.log):
            layout = model_config.settle_split(layout)
            info, job = _load_decoder(ranks, model_config, layout, cluster)
            weights_key = reopened.weights_key if reopened else key_of(replace(layout.weights, tower=None))
        else:
            ranks.close()  # those would have run the decoder
            info, job, weights_key = *_load_module(ranks, model_config, cluster), None
        if reopened:
            opened = reopened.open_files()
        else:
            with no_garbage_collection(), cache.log.recording():
                files = read_files(model_config)
                opened = OpenedFiles.of(files, _read_processor(model_config, layout) if layout else None)
            if layout:
                cache.prepare(layout, weights_key, opened)
        tower = None
        if layout:
            info = replace(info, images=opened.images)
            tower = HeldTower(layout.weights.tower, lambda: opened.whole().config) if layout.weights.tower else None
        defaults = GenerationDefaults.from_generation_config(opened.generation, opened.other_eos, info.decoder_start)
        if info.context < info.wanted_context:
            limit = "kv_cache_tokens" if options.kv_cache_tokens else "the free memory"
            warn(f"max_context is {info.context} tokens instead of {info.wanted_context}: {limit} allows no more.")
        quiet_seconds = 1 if reopened else 0  # importing the progress bar would be much of such a start
        client = cast(EngineClient, ranks.client)
        client = finish_loading(client, info.parameters, ranks.restart, ranks.fallback, quiet_seconds)
        info = replace(info, backend=client.setups[0].backend)
        cache.write()
        if cluster:
            client.pool.when_ended(cluster.close)
        if tower:
            client.pool.when_ended(tower.close)
        if encoder := _image_encoder(model_config, info, job, tower, opened.image_token_id):
            client.pool.when_ended(encoder.tower.close)
        engine = LLMEngine(client, info, opened, defaults, job, weights_key, tower, encoder)
        if options.warmup:
            engine.warmup()
        on_failure.pop_all()
    return engine


class _Ranks:
    """The processes that are starting. Others take their place if the model or the GPUs' all-reduce needs that."""

    def __init__(self, model_config: ModelConfig, cluster: "Cluster | None") -> None:
        self._model_config, self._cluster = model_config, cluster
        self._worker, self._jobs = "", list[Any]()
        self.client: EngineClient | None = None
        self.fallback = KernelFallback(model_config.name, model_config.options, model_config.available.gpus, True)

    def start(self, worker: str, devices: list[str], expected_bytes: int = 0) -> EngineClient:
        available, host = self._model_config.available, self._model_config.host
        options = self._model_config.options
        backend = choose_platform(available.options_on(devices, options).backend, devices).name
        setups = setups_for(options, host, devices, backend, expected_bytes, available.machines)
        return self._replace(worker, self.fallback.applied(setups))

    def load(self, client: EngineClient, jobs: list[Any]) -> None:
        self._jobs = jobs
        client.load(jobs)

    def restart(self, setups: Sequence[RankSetup]) -> EngineClient:
        self.load(client := self._replace(self._worker, setups), self._jobs)
        return client

    def close(self) -> None:
        if self.client:
            self.client.pool.close()
            self.client = None

    def _replace(self, worker: str, setups: Sequence[RankSetup]) -> EngineClient:
        self.close()
        nodes = self._cluster.nodes if self._cluster else None
        self._worker, self.client = worker, EngineClient(worker, setups, self._model_config.options.timeout, nodes)
        return self.client


def _open_cluster(model: object, options: Options, on_failure: ExitStack) -> "Cluster | None":
    if options.cluster is None:
        return None
    from shardwise.frontend.cluster import ray_hosts, torchrun_hosts

    opener = ray_hosts.open_cluster if options.cluster == "ray" else torchrun_hosts.open_cluster
    if cluster := opener(model, options):
        on_failure.callback(cluster.close)
    return cluster


def _start_early(ranks: _Ranks, model_config: ModelConfig) -> None:
    """Before the config is read, where the devices are settled and memory is plainly ample."""
    options, (devices, *others) = model_config.options, model_config.available.choices
    if others:
        return
    from_files = "cpu" in devices and not options.config_overrides and not options.random_weights
    expected = guess_weight_bytes(model_config.named_source, options.dtype, options.quantize) if from_files else 0
    process_bytes = min(choose_platform(options.backend, devices).process_bytes, TORCH_PROCESS_BYTES)  # on the host
    needed = expected * options.dp + len(devices) * process_bytes
    if options.device_platform.has_one_process or needed <= model_config.free_memory["cpu"][0] / 2:
        ranks.start("generation", devices, expected)


def _lay_out_decoder(model_config: ModelConfig, reopened: Reopened | None, log: WarningLog) -> Layout | None:
    """None if the model runs on its own code."""
    with no_garbage_collection(), log.recording():  # reading the config imports transformers, while the ranks start
        if not reopened and not model_config.is_optimized:
            return None
    model_config.available.check_kernels(model_config.options)
    if reopened:
        return model_config.lay_out(reopened.weights, reopened.draft)
    with log.recording():
        return _lay_out_checkpoint(model_config)


def _load_decoder(
    ranks: _Ranks, model_config: ModelConfig, layout: Layout, cluster: "Cluster | None"
) -> tuple[ModelInfo, DecoderJob]:
    """With the job of the whole model."""
    available = model_config.available
    cache, grid = layout.fit_cache(model_config.free_memory), layout.grid
    client = ranks.client or ranks.start("generation", layout.devices)
    shares_routes = not available.rounds_alike(layout.platform.name, grid.tp)
    of_stages = [replace(layout.job(cache.capacity, plan), shares_routes=shares_routes) for plan in layout.stages]
    jobs = [job for job in of_stages for _ in range(grid.tp)] * grid.dp
    jobs = jobs[: client.grid.ranks]  # one process may drive all the devices
    if cluster and not model_config.options.random_weights:
        jobs = cluster.with_own_files(jobs, [each.weights for each in (layout, layout.draft) if each])
    ranks.load(client, jobs)
    spec = layout.spec
    states = ["embeddings", *(layer.name for layer in spec.layers)]
    info = ModelInfo(
        layout.devices,
        layout.dtype,
        layout.platform.name,
        spec.vocabulary,
        states,
        layout.parameters,
        layout.context,
        cache.context,
        embedding_width=spec.embedding_width,
        hosts=[machine.name for machine in available.machines for _ in machine.ranks],
    )
    return info, replace(layout.job(cache.capacity), tensors=None, draft=None)


def _read_processor(model_config: ModelConfig, layout: Layout) -> ImageProcessor | str | None:
    if not model_config.has_tower:
        return None
    from shardwise.autoshard.generation.vision import read_image_processor

    return read_image_processor(model_config) if layout.weights.tower else "Its checkpoint has no vision tower."


def _image_encoder(
    model_config: ModelConfig, info: ModelInfo, job: DecoderJob, tower: HeldTower | None, placeholder: int
) -> ImageEncoder | None:
    """The tower will share the first rank's device, if torch can reach that from here."""
    if tower is None or not isinstance(info.images, ImageProcessor):
        return None
    device = "cpu" if info.hosts or platform_of(info.devices).has_one_process else info.devices[0]
    threads = model_config.options.threads
    [setup] = setups_for(
        Options(threads=threads and threads * len(info.devices)), model_config.host, [device], "transformers"
    )
    return ImageEncoder(info.images, TowerClient(tower, setup), placeholder, job.spec, job.capacity)


def _load_module(ranks: _Ranks, model_config: ModelConfig, cluster: "Cluster | None") -> tuple[ModelInfo, Any]:
    options, (devices, *others) = model_config.options, model_config.available.choices
    reason = f"{model_config.obstacle_to_decoder}, so the model runs on transformers' code"
    options.device_platform.require("generation", reason=reason)
    options.refuse_for_own_code(reason)
    model_config.available.check_kernels(options)
    if not others and not cluster:  # whose hosts may first have to fetch the model's code
        ranks.start("module_generation", devices)
    from shardwise.autoshard.generation.layout import lay_out  # slow, so the ranks start first
    from shardwise.autoshard.generation.model import OwnCodeModel
    from shardwise.autoshard.planner import warn_if_little_is_split

    try:
        layout = lay_out(model := OwnCodeModel(model_config))
    except ShardwiseError as error:
        if advice := _advice(model_config):
            raise type(error)(f"{error} {advice}") from error.__cause__
        raise
    cache = layout.fit_cache(model_config.free_memory)
    info, whole = layout.info(cache), layout.job(cache.capacity)
    of_stages = [replace(whole, cut=cut, draft=None if cut.earlier else whole.draft) for cut in layout.cuts]
    if options.model_impl == "auto" or not model.route.is_packed:
        warn(
            f"Since {model_config.obstacle_to_decoder}, the model runs on {info.route}. {_advice(model_config)}".strip()
        )
    warn_if_little_is_split(layout.plan)
    jobs = [job for job in of_stages for _ in range(layout.grid.tp)] * layout.grid.dp
    if cluster and not options.random_weights:
        jobs = cluster.with_own_files(jobs, [each for each in (model, layout.draft_source) if each])
    ranks.load(ranks.client or ranks.start("module_generation", layout.devices), jobs)
    return info, whole


def _advice(model_config: ModelConfig) -> str:
    """Model cards ask for trust_remote_code long after transformers has taken the model in."""
    from shardwise.models.families.registry import FAMILIES
    from shardwise.models.families.wrappers import WRAPPERS

    config = model_config.config
    if not model_config.source.runs_own_code(config) or config.model_type not in FAMILIES | WRAPPERS:
        return ""
    return (
        "For the optimized implementation, leave out trust_remote_code. "
        'If the tokenizer needs it, add the config_overrides {"auto_map": {}} instead.'
    )


def _lay_out_checkpoint(model_config: ModelConfig) -> Layout:
    with no_garbage_collection():
        model = model_config.expected_weights()
        draft = read_draft(model_config)
    expected = partial(model_config.lay_out, model, draft.expected_weights(model) if draft else None)
    if model_config.options.random_weights:
        return expected()
    if model_config.dtype and not getattr(model_config.config, "quantization_config", None):
        if draft and not draft.is_size_known:
            expected = partial(model_config.lay_out, model)
        expected().fit_cache(model_config.free_memory)  # spares a download that cannot be used
    else:  # its size is not known yet, but the options may already not suit it
        model_config.lay_out(model)
    model = model_config.fetch_weights()
    return model_config.lay_out(model, draft.fetch_weights(model) if draft else None)
