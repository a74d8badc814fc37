"""The model that a run would train, without its weights."""

from typing import Any

from torch import nn

from shardwise.autoshard.modules.matrices import find_matrices
from shardwise.autoshard.planner import Planner
from shardwise.autoshard.skeleton_builder import skeleton_for_plan
from shardwise.config import Options
from shardwise.host import Host
from shardwise.planning.model_config import ModelConfig
from shardwise.quantization.methods.bitsandbytes import keep_nf4
from shardwise.sharding.regions import owner_of


def planner_for(model: str, loading: dict[str, Any]) -> Planner:
    """For CPUs, so that it also works away from the devices that will run it."""
    options = Options(devices="cpu", **loading)
    model_config = ModelConfig(model, options, Host())
    keep_nf4(model_config.config)
    skeleton = skeleton_for_plan(model_config, None)
    return Planner(skeleton.module, skeleton.quantized, options, trains=True)


def adapted_layers(model: nn.Module, targets: list[str] | None) -> list[str]:
    """Those that LoRA would adapt."""
    roles = {owner_of(name): use.role for name, use in find_matrices(model).items() if name.endswith(".weight")}
    if targets is None:
        return [path for path, role in roles.items() if role == "linear"]
    linears = (path for path in roles if not isinstance(model.get_submodule(path), nn.Embedding))
    return [path for path in linears if f".{path}".endswith(tuple(f".{each}" for each in targets))]
