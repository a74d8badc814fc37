"""The configs of a module and its parts: the caller's changes to them reach the ranks with the next call."""

from typing import Any

from torch import nn

from shardwise.autoshard.protocol.serialization import Packer, unpack
from shardwise.nn.wiring import unviewed

SETTINGS = ("config", "generation_config")
SettingKey = tuple[str, str]  # a module's path, and its attribute


def setting_keys(model: nn.Module) -> list[SettingKey]:
    """One for each object, since modules share them."""
    places: dict[int, SettingKey] = {}
    for path, module in model.named_modules():
        for name in SETTINGS:
            if isinstance(value := vars(module).get(name), dict) or hasattr(value, "__dict__"):
                places.setdefault(id(value), (path, name))
    return list(places.values())


def pack_settings(model: nn.Module, places: list[SettingKey]) -> dict[SettingKey, bytes]:
    return {(path, name): Packer().pack(getattr(model.get_submodule(path), name)) for path, name in places}


def apply_settings(model: nn.Module, packed: dict[SettingKey, bytes]) -> None:
    for (path, name), data in packed.items():
        _update(unviewed(getattr(model.get_submodule(path), name)), unpack(data))


def _update(settings: Any, changed: Any) -> None:
    """In place, so that it stays shared."""
    old, new = (each if isinstance(each, dict) else vars(each) for each in (settings, changed))
    for name in old.keys() - new.keys():
        del old[name]
    for name, value in new.items():
        if hasattr(value, "sub_configs") and hasattr(old.get(name), "sub_configs"):
            _update(old[name], value)
        else:
            old[name] = value
