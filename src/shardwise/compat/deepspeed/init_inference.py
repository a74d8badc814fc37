"""`init_inference`: choosing between the decoder and the model's own code, and between our ranks and a launcher's."""

import os
from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch

import shardwise as sw
from shardwise.autoshard.modules.patches import patched_code
from shardwise.checkpoint.atomic_folder import check_destination
from shardwise.compat.deepspeed.checkpoint_list import ListedCheckpoint, add_listing, as_folder, read_checkpoint
from shardwise.compat.deepspeed.engine import InferenceEngine
from shardwise.compat.deepspeed.launchers import LauncherRank, find_launcher_rank
from shardwise.compat.deepspeed.policy import check_policy
from shardwise.compat.deepspeed.rebuild_check import is_of_optimized_family, obstacle_to_decoder, obstacle_to_rebuilding
from shardwise.compat.deepspeed.settings import InferenceSettings, read_settings
from shardwise.compat.ignored_options import mention_unused
from shardwise.distributed.collectives.gloo import distributed
from shardwise.distributed.lockstep import on_first_rank
from shardwise.errors import InvalidArgument
from shardwise.logger import warn

_LOADING_SECONDS = 1800  # by which one rank may be slower than another to read its shards


def init_inference(
    model: torch.nn.Module, config: Mapping[str, Any] | str | os.PathLike[str] | None = None, **kwargs: Any
) -> InferenceEngine:
    """Splits a model, which itself stays as it is. docs/guides/from-deepspeed.md lists the options.

    Args:
        config: Options as a dict or in a JSON file, or the ds_inference_config.json of a save.
    """
    settings, place = read_settings(config, kwargs), find_launcher_rank()
    checkpoint = None if settings.checkpoint is None else read_checkpoint(settings.checkpoint, settings.base_dir)
    _check_model(model, settings, checkpoint)
    _check_launcher(settings, place)
    if settings.policy not in (None, {}):
        check_policy(model, settings.policy)
    is_on_mesh = settings.ranks > 1 and place.processes > 1
    if not is_on_mesh and (patched := next(patched_code(model), None)):
        raise InvalidArgument(
            f"transformers' {patched} has been replaced in this process, and new ranks would run without that. "
            "Put the change in layers of your own class, or start mp_size processes, 2 or more, with a launcher."
        )
    is_optimized = not is_on_mesh and _suits_decoder(model, settings)
    if place.rank == 0:
        has_no_kernels = bool(settings.kernels) and not is_optimized
        mention_unused("DeepSpeed", settings.unused + ["replace_with_kernel_inject"] * has_no_kernels)
    if is_on_mesh:
        return _on_launchers_ranks(model, checkpoint, settings)
    return _on_new_ranks(model, checkpoint, settings, place, is_optimized)


def _on_launchers_ranks(
    model: Any, checkpoint: ListedCheckpoint | None, settings: InferenceSettings
) -> InferenceEngine:
    mesh = sw.Mesh()
    target = on_first_rank(partial(_target, settings, checkpoint))
    module = _with_own_code(model, checkpoint, {"mesh": mesh, "devices": settings.devices, "dtype": settings.dtype})
    if target:
        sw.train.save_pretrained(module, target, timeout=_LOADING_SECONDS)
        on_first_rank(partial(add_listing, target, settings.ranks, settings.dtype))
    return InferenceEngine(module, settings.max_tokens, close=None)


def _on_new_ranks(
    model: Any,
    checkpoint: ListedCheckpoint | None,
    settings: InferenceSettings,
    place: LauncherRank,
    is_optimized: bool,
) -> InferenceEngine:
    target, options = None if place.rank else _target(settings, checkpoint), _options(settings, place)
    if is_optimized:
        longest = settings.max_tokens
        context = longest and min(longest, getattr(model.config, "max_position_embeddings", longest))
        with as_folder(model, checkpoint) as folder:
            split: Any = sw.LLM(folder, max_context=context, **options)
    else:
        split = _with_own_code(model, checkpoint, options)
    with ExitStack() as on_failure:
        on_failure.callback(split.close)
        if target:
            split.save(target)
            add_listing(target, settings.ranks, settings.dtype)
        if settings.save_to is not None and distributed.is_initialized():
            distributed.barrier()  # the other processes may go on to read the save
        engine = InferenceEngine(split.as_transformers() if is_optimized else split, settings.max_tokens, split.close)
        on_failure.pop_all()
    return engine


def _with_own_code(model: Any, checkpoint: ListedCheckpoint | None, options: Mapping[str, Any]) -> Any:
    if checkpoint is None:
        return sw.parallelize(model, **options)
    with as_folder(model, checkpoint) as folder:
        return sw.load(folder, model_class=type(model), **options)


def _check_model(model: Any, settings: InferenceSettings, checkpoint: ListedCheckpoint | None) -> None:
    if not isinstance(model, torch.nn.Module):
        raise InvalidArgument(f"init_inference takes a torch module, not {model!r}. Load the model first.")
    if not settings.triangular_masking and hasattr(model, "generate"):
        raise InvalidArgument("triangular_masking=False is not supported: a model keeps its own mask. Leave it out.")
    if checkpoint is None:
        for name in (name for name, each in model.named_parameters() if each.is_meta):
            raise InvalidArgument(f"{name} is on the meta device, so it has no values. Give checkpoint too.")
    elif obstacle := obstacle_to_rebuilding(model):
        raise InvalidArgument(
            f"With checkpoint, the model is built again from its config, and this one cannot be. {obstacle} "
            "Load the weights into it yourself, and leave checkpoint out."
        )


def _check_launcher(settings: InferenceSettings, place: LauncherRank) -> None:
    if place.processes == 1:
        return
    started = f"a launcher started {place.processes} processes"
    advice = "Run the script with python alone, and init_inference starts the ranks."
    if settings.platform.has_one_process:
        raise InvalidArgument(f"One process drives all the XLA devices, but {started}. {advice}")
    if settings.ranks not in (1, place.processes):
        raise InvalidArgument(f"mp_size is {settings.ranks}, but {started}. Make them equal.")
    if settings.ranks > 1 and settings.dtype == "int8":
        raise InvalidArgument(f"dtype=torch.int8 is not supported on a launcher's ranks. {advice}")


def _options(settings: InferenceSettings, place: LauncherRank) -> dict[str, Any]:
    """Those that LLM, load and parallelize have in common."""
    options: dict[str, Any] = {"tp": settings.ranks, "devices": settings.devices, "dtype": settings.dtype}
    if settings.dtype == "int8":
        options |= {"dtype": "float16", "quantize": "int8"}
    if place.processes > 1:  # each has a model of its own, and must keep to its part of the host
        options["threads"] = torch.get_num_threads()
        if settings.devices in ("auto", "cuda") and torch.cuda.is_available():
            options["devices"] = f"cuda:{int(os.environ.get('LOCAL_RANK', place.rank)) % torch.cuda.device_count()}"
    return options


def _target(settings: InferenceSettings, checkpoint: ListedCheckpoint | None) -> Path | None:
    """Checked before the model is loaded."""
    if settings.save_to is None:
        return None
    target = check_destination(settings.save_to)
    if checkpoint and any(path.resolve().is_relative_to(target) for path in checkpoint.files.values()):
        raise InvalidArgument(
            f"save_mp_checkpoint_path is {settings.save_to}, which holds the checkpoint, perhaps its only copy. "
            "Give another folder."
        )
    return target


def _suits_decoder(model: Any, settings: InferenceSettings) -> bool:
    wants_own_code = settings.kernels is False and "generate_method" not in settings.platform.declined
    if wants_own_code or not is_of_optimized_family(model):
        return False
    if obstacle := obstacle_to_decoder(model, settings.platform.layer_features):
        warn(f"{type(model).__name__} runs its own code, which is slower than the optimized implementation. {obstacle}")
    return not obstacle
