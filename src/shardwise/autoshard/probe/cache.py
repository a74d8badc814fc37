"""Keeping what probing found on disk, under a key that covers everything it depends on."""

import hashlib
import json
import logging
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import nn
from torch.overrides import _get_current_function_mode_stack
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from shardwise.autoshard.modules.code_search import CodeSearch, home_of, names_in
from shardwise.autoshard.modules.state import is_plain
from shardwise.autoshard.probe.value_hash import Unhashable, ValueHash
from shardwise.checkpoint.code_version import code_version
from shardwise.checkpoint.result_cache import kept
from shardwise.nn.watch import Operation
from shardwise.sharding import plan_json
from shardwise.sharding.module_plan import ModulePlan


def probe_key(module: nn.Module, *more: Any) -> str | None:
    """For `kept`: the same in any process, and only for the same module, code, versions and `more`.

    It covers all of the module's attributes, hooks, configs and buffers, but not its weights' values. Start `more` with
    a word for what is kept. None if there is no telling, as when any of them holds or runs code of the user's own.
    """
    if (version := code_version()) is None:
        return None
    try:
        _refuse_global_hooks()
        values = ValueHash(each for each in module.parameters() if each.is_floating_point())  # those get stand-ins
        values.add((module, more, torch.get_default_dtype(), version))
        code = sorted(_code_hashes(module, values.homes))
        values.add((code, [_source_of(sys.modules[name]) for name in sorted(_with_files(values.homes))]))
    except Exception:  # also from an object that cannot be copied, or a file that cannot be read
        return None
    return values.hexdigest()


def kept_plan(key: str | None, find: Callable[[], ModulePlan]) -> ModulePlan:
    def as_json() -> dict[str, Any]:
        plan = find()
        return {"plan": plan_json.write(plan), "checked": json.loads(json.dumps(list(plan.checked)))}

    if key is None:
        return find()
    entry = kept(key, as_json)
    checked = frozenset(Operation(*_as_tuples(each)) for each in entry["checked"])
    return replace(plan_json.read(entry["plan"]), checked=checked)


def _as_tuples(value: Any) -> Any:
    return tuple(map(_as_tuples, value)) if isinstance(value, list) else value


def _refuse_global_hooks() -> None:
    hooks = (each for name, each in vars(nn.modules.module).items() if name.startswith("_global_"))
    if any(hooks) or _get_current_function_mode_stack() or _get_current_dispatch_mode_stack():
        raise Unhashable


def _code_hashes(module: nn.Module, homes: set[str]) -> Iterator[str]:
    """What is in memory, which a patch or an edit after the import makes differ from the files."""

    def hashed(place: object, add: Callable[[ValueHash, Any], None], value: Any) -> str:
        add(values := ValueHash(), value)
        homes.update(values.homes)
        return f"{place} {values.hexdigest()}"

    search = CodeSearch(module)
    for place in search.code:
        yield hashed((place.owner, place.name), ValueHash.add_code, place.getter()())
    for place in search.variables:
        if not isinstance(value := place.getter()(), logging.Logger):
            yield hashed(place, ValueHash.add, value)
    for kind in search.classes:
        settings = {name: each for name, each in vars(kind).items() if name in search.names and is_plain(each)}
        yield hashed(kind, ValueHash.add, settings)
    for function in search.functions:
        for name in sorted(function.__globals__.keys() & names_in(function)):
            if is_plain(value := function.__globals__[name]):
                yield hashed((home_of(function), name), ValueHash.add, value)


def _with_files(homes: set[str]) -> set[str]:
    """With the package of each, which states its version. Python's own are known by Python's."""
    names = homes | {name.partition(".")[0] for name in homes}
    outside = (name for name in names if name.partition(".")[0] not in ("shardwise", *sys.stdlib_module_names))
    return {name for name in outside if getattr(sys.modules.get(name), "__file__", None)}


def _source_of(module: ModuleType) -> tuple[str, str, str]:
    path = Path(str(module.__file__))
    digest = hashlib.sha256(path.read_bytes()).hexdigest() if path.suffix == ".py" else ""
    return module.__name__, str(vars(module).get("__version__")), digest
