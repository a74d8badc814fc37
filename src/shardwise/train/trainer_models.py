"""Putting the models that a trainer is given on its mesh."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
from torch import nn

from shardwise.autoshard.api import load, parallelize
from shardwise.config import LoadArguments
from shardwise.declarations import keywords_of
from shardwise.distributed.mesh import Mesh, rank_mesh
from shardwise.errors import InvalidArgument
from shardwise.nn.layers import find_layers
from shardwise.nn.mesh_state import ATTRIBUTE, mesh_state_of

# from_pretrained's keywords that the mesh makes needless. transformers ignores torch_dtype beside dtype.
_IGNORED = ("device_map", "low_cpu_mem_usage", "max_memory", "torch_dtype", "use_safetensors")
_REFUSED = {
    "quantization_config": 'Give model_init_kwargs={"quantize": "int4"}, or name a quantized checkpoint.',
    "local_files_only": "Set HF_HUB_OFFLINE=1 instead.",
    "use_kernels": "The Hub's kernels do not work on a split model.",
}


class ModelPlacer:
    """The mesh is the model's if it has one, else the one asked for, else all the ranks as one replica."""

    def __init__(self, model: object, mesh: Mesh | None, tp: int | None, dp: int | None, on_cpus: bool) -> None:
        if mesh is not None and (tp is not None or dp is not None):
            raise InvalidArgument("Give the trainer either mesh, or tp and dp.")
        if mesh is None and (tp is not None or dp is not None or not _is_on_mesh(model)):
            mesh = Mesh(tp=tp, dp=1 if dp is None else dp)
        self._devices = "cpu" if on_cpus else "auto"
        if _is_on_mesh(model):
            state = mesh_state_of(model)
            own, self._devices = state.mesh, torch.device(state.device).type
            mesh = mesh or Mesh(tp=own.tp, dp=own.dp, pp=own.pp, **_grid_of(own))
        assert mesh is not None
        self._mesh, self.mesh = mesh, rank_mesh(mesh)
        self._check_mesh(model)

    def load(self, name: str | os.PathLike[str], model_class: type | None = None, **keywords: Any) -> Any:
        """Takes the keywords of `from_pretrained` and of `shardwise.load`. Any others change the config."""
        keywords = {key: value for key, value in keywords.items() if key not in _IGNORED and value is not None}
        if Path(name).is_dir() or huggingface_hub.is_offline_mode():
            keywords.pop("local_files_only", None)
        for key, advice in _REFUSED.items():
            if keywords.pop(key, None):
                raise InvalidArgument(f"A model on a mesh cannot be loaded with {key}. {advice}")
        attention = keywords.pop("attn_implementation", None)
        options: dict[str, Any] = {"devices": self._devices, "model_class": model_class, "mesh": self._mesh}
        options |= {key: keywords.pop(key) for key in keywords_of(LoadArguments) if key in keywords}
        if keywords:
            options["config_overrides"] = {**options.get("config_overrides", {}), **keywords}
        with _keeping_generator():
            model = load(name, **options)
        if attention not in (None, model.config._attn_implementation):
            model.set_attn_implementation(attention)
        return model

    def split(self, model: nn.Module) -> Any:
        """`model` itself then stands for the result, so that its owner does not go on to use the untrained weights."""
        if _is_on_mesh(model):
            self._check_mesh(model)
            return model
        with _keeping_generator():
            if any(each.__module__ == "peft.peft_model" for each in type(model).__mro__):
                result = self._split_peft_model(model)
            else:
                result = parallelize(model, mesh=self._mesh, devices=self._devices)
        model.__dict__ = vars(result)
        return result

    @torch.no_grad()
    def _split_peft_model(self, model: Any) -> Any:
        """Its base is split alone. PEFT then adds the adapters again, and they get their former values."""
        from shardwise.nn.adapters.settings import inexact_setting, refusal

        configs, active, former = dict(model.peft_config), model.active_adapter, dict(model.named_parameters())
        for setting in filter(None, map(inexact_setting, configs.values())):
            raise refusal(setting)
        if any(getattr(each, "merged_adapters", None) for each in model.modules()):
            raise refusal("merged adapters", "Call unmerge_adapter or merge_and_unload first.")
        base = model.unload()
        of_base = set(base.parameters())
        (name, config), *others = configs.items()
        result = type(model)(self.split(base), config, name)
        for name, config in others:
            result.add_adapter(name, config)
        result.set_adapter(active)
        for name, parameter in result.named_parameters():
            if former[name] not in of_base:
                parameter.copy_(former[name].to(parameter.device))
            parameter.requires_grad_(former[name].requires_grad)
        return result

    def _check_mesh(self, model: object) -> None:
        if _is_on_mesh(model) and repr(own := mesh_state_of(model).mesh) != repr(self.mesh):
            raise InvalidArgument(f"{type(model).__name__} is on {own}, and the trainer on {self.mesh}. Use one mesh.")


def _is_on_mesh(model: object) -> bool:
    if not isinstance(model, nn.Module):
        return False
    return any(ATTRIBUTE in vars(each) for each in model.modules()) or find_layers(model)[0] is not None


def _grid_of(mesh: Any) -> dict[str, Any]:
    return {"mode": mesh.mode, "depth": mesh.grid.depth if mesh.mode == "2.5d" else None}


@contextlib.contextmanager
def _keeping_generator() -> Iterator[None]:
    """Planning draws numbers. An adapter that is made next must start as it would in one process."""
    with torch.random.fork_rng(devices=[]):
        yield
