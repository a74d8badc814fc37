"""Opening an adapter on a mesh as PEFT's own model, so that it can be trained further."""

from typing import Any

import peft

from shardwise.autoshard.skeleton_builder import skeleton_from_config
from shardwise.checkpoint.adapters.files import Adapter
from shardwise.errors import explained
from shardwise.logger import warn
from shardwise.nn.adapters.settings import inexact_setting
from shardwise.planning.model_config import ModelConfig


def can_stay_apart(adapter: Adapter, base: ModelConfig, model_class: Any) -> bool:
    """Otherwise it is merged, with a warning."""
    obstacle = inexact_setting(peft.PeftConfig.from_pretrained(str(adapter.path.parent)))
    if obstacle is None and adapter.replacements:
        tensors = skeleton_from_config(base, model_class).module.state_dict()
        if any(name in tensors and tensors[name].shape != each.shape for name, each in adapter.replacements.items()):
            obstacle = "another vocabulary than the model"
    if obstacle:
        warn(
            f"The adapter {adapter.name} has {obstacle}, so it cannot be trained further on a mesh. It is merged into "
            "the weights instead."
        )
    return obstacle is None


def with_adapter(model: Any, adapter: Adapter) -> Any:
    with explained(f"The adapter {adapter.name} cannot be added to {type(model).__name__}"):
        adapted = peft.PeftModel.from_pretrained(
            model, adapter.path.parent, is_trainable=True, torch_device="cpu", strict_adapter_check="error"
        )
    return adapted.eval()
