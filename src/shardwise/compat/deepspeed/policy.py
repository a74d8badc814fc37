"""Checking an injection policy, which names the row-parallel linear layers, against the probed plan."""

import json
from collections.abc import Iterator, Mapping

from torch import nn

import shardwise as sw
from shardwise.errors import InvalidArgument

_NEVER_NEEDED = "Correct it, or leave injection_policy out: it is never needed."


def check_policy(model: nn.Module, policy: object) -> None:
    if not isinstance(policy, Mapping):
        raise InvalidArgument(f"injection_policy must be a dict from layer classes to names, not {policy!r}.")
    inside = {kind: _modules_inside(model, kind) for kind in policy}
    named = {path: name for kind in policy for name, path in _matches(kind, policy[kind], inside[kind])}
    regions = json.loads(sw.plan(model, tp=2).to_json())["regions"].values()
    styles = {name: split["style"] for region in regions for name, split in region["weights"].items()}
    rows = [path for paths in inside.values() for path in paths if styles.get(f"{path}.weight") == "row"]
    endings = tuple(dict.fromkeys(".".join(path.split(".")[-2:]) for path in rows))
    advice = f"The layers whose outputs are all-reduced are {endings}. {_NEVER_NEEDED}"
    for path, name in named.items():
        if styles.get(f"{path}.weight") == "column":
            raise InvalidArgument(
                f"injection_policy names {name!r}, but {path} is column-parallel, so an all-reduce of its outputs "
                f"would give wrong answers. {advice}"
            )
    for path in (path for path in rows if path not in named):
        raise InvalidArgument(f"injection_policy lacks {path}, of whose output each rank has only a part. {advice}")


def _modules_inside(model: nn.Module, kind: object) -> dict[str, nn.Module]:
    if not isinstance(kind, type) or not issubclass(kind, nn.Module):
        raise InvalidArgument(f"The keys of injection_policy must be module classes, not {kind!r}. {_NEVER_NEEDED}")
    blocks = [(path, each) for path, each in model.named_modules() if isinstance(each, kind)]
    if not blocks:
        raise InvalidArgument(
            f"injection_policy is for {kind.__name__}, which {type(model).__name__} has none of. {_NEVER_NEEDED}"
        )
    return {path: each for prefix, block in blocks for path, each in block.named_modules(prefix=prefix)}


def _matches(kind: type, names: object, modules: Mapping[str, nn.Module]) -> Iterator[tuple[str, str]]:
    """Each name, with the path of each matrix that it ends."""
    names = (names,) if isinstance(names, str) else names
    if not isinstance(names, tuple | list | set) or not all(isinstance(name, str) for name in names):
        raise InvalidArgument(f"injection_policy must give {kind.__name__} names, not {names!r}. {_NEVER_NEEDED}")
    matrices = [path for path, each in modules.items() if any(one.ndim > 1 for one in each.parameters(recurse=False))]
    for name in names:
        paths = [path for path in matrices if f".{path}".endswith(f".{name.lstrip('.')}")]
        if not paths:
            raise InvalidArgument(
                f"injection_policy names {name!r}, which is no linear layer of {kind.__name__}. {_NEVER_NEEDED}"
            )
        yield from ((name, path) for path in paths)
