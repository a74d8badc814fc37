"""Checking, while a call runs, the operations on split values that probing never ran."""

import contextlib
import linecache
import sys
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from shardwise.autoshard.modules.code_pickler import can_be_imported
from shardwise.autoshard.modules.outputs import is_cache, tensors_in
from shardwise.autoshard.probe.calls import Call, ProbeMode
from shardwise.autoshard.probe.check import Check
from shardwise.autoshard.probe.recorder import RETURNED
from shardwise.autoshard.probe.stand_in import with_stand_ins
from shardwise.autoshard.worker.guard import Guard
from shardwise.autoshard.worker.own_channels import is_elementwise
from shardwise.errors import InvalidArgument
from shardwise.nn.watch import ON_LAST_AXIS, ON_WHOLE, READS_VALUES, Operation, Site
from shardwise.nn.wiring import unviewed
from shardwise.sharding.module_plan import ModulePlan
from shardwise.sharding.regions import join
from shardwise.tensors.module_tree import copy_structure, named_tensors

_MOST_ITEMS = 1 << 22  # of a call's tensors; the check takes the first row of a larger batch, or else does not run
_MOST_CHECKS = 8  # of one line that keeps passing with other integers, such as the input's length
_MOST_KNOWN = 1 << 14
_OF_EVERY_MODULE = vars(nn.Module()).keys() - {"training"}
_CHOOSING = ("clamp", "clamp_min", "clamp_max", "minimum", "maximum", "where")
_SLICING = ("__getitem__", "__setitem__", "narrow", "split", "tensor_split")
_BY_HEAD = (ON_WHOLE, "cat", "scaled_dot_product_attention", "register_hook")
# Attention does these to its heads, but they could as well shuffle channels or scale by their number.
_OF_LAYOUT = (
    *("shape", "size", "numel", "stride", "__len__", "view", "reshape", "view_as", "reshape_as", "flatten"),
    *("unflatten", "squeeze", "unsqueeze", "expand", "expand_as", "transpose", "permute", "mT", "repeat_interleave"),
)


@contextlib.contextmanager
def guarding(model: nn.Module, plan: ModulePlan, is_sealed: bool = False) -> Iterator[None]:
    """Around turning a skeleton into a rank's part, whose calls then give the unsplit result or raise.

    `is_sealed` says that no program of the user's runs in this process, and so none can change the model.
    """
    outline = copy_structure(model) if plan.regions else None
    yield
    if outline is not None:
        verifier = _Verifier(outline, model, plan)
        Guard(model, plan.regions, verifier.known, verifier.verify, is_sealed)


class _Verifier:
    """It needs no other rank: as in probing, every rank's slices of stand-in weights run in turn."""

    def __init__(self, outline: nn.Module, model: nn.Module, plan: ModulePlan) -> None:
        self.known: set[Operation] = set(plan.checked)
        self._outline, self._modules, self._plan = outline, dict(model.named_modules()), plan
        self._by_rank = {path for region in plan.regions.values() for path in region.attributes}
        self._checks = Counter(set(map(_place, self.known)))

    def verify(self, new: dict[Operation, str], call: Call, entry: Call) -> None:
        doubtful = list(filter(self._is_doubtful, new))
        for each in doubtful:
            if each.by_user and each.name in READS_VALUES:  # the ranks could go different ways
                raise _refusal([each], new, entry)
        if doubtful:
            with ThreadPoolExecutor(1) as thread:  # it starts without this thread's autocast and torch modes
                passed = thread.submit(self._check, {new[each] for each in doubtful}, call).result()
            if passed is None:
                raise _refusal(doubtful, new, entry)
            # The check cannot repeat everything: it has no cache, and its weights may lead to another branch.
            may_have_cache = not passed or any(map(is_cache, (*call.args, *call.kwargs.values())))
            if unsafe := _unsafe([each for each in doubtful if each.by_user], self.known | passed, may_have_cache):
                raise _refusal(unsafe, new, entry)
            self.known |= passed
            self._checks.update(set(map(_place, doubtful)))
        # One that passed unchecked may come with other integers at every call.
        self.known.update(each for each in new if each in doubtful or len(self.known) < _MOST_KNOWN)

    def _is_doubtful(self, operation: Operation) -> bool:
        if operation.by_user:
            return self._checks[_place(operation)] < _MOST_CHECKS
        is_by_head = _keeps_channels_apart(operation.name) or operation.site[0] == "transformers.cache_utils"
        return not is_by_head and _place(operation) not in self._checks

    def _check(self, names: set[str], call: Call) -> set[Operation] | None:
        """The operations that ran and gave the unsplit result, or None if the result differs."""
        regions = {name: self._plan.regions[name] for name in sorted(names)}
        try:
            if (small := _small_copy(call)) is None:
                return set()
            self._follow_attributes(call.module)
            with _Leaky():  # type: ignore[no-untyped-call]
                check = Check(self._stand_in, self._plan.weights, regions, [small], records=True)
                failures = check.first_failures(regions, self._plan.tp)
        except Exception:  # the module's own code, on weights and arguments that it was not written for
            return set()
        # A submodule may hand the next one something with an entry for each head, as T5's do.
        failures = [each for each in failures if each.region or not each.is_mismatch]
        if check.differences - {"shape" if call.module else None} or any(each.is_mismatch for each in failures):
            return None
        return set() if failures else check.operations

    @cached_property
    def _stand_in(self) -> nn.Module:
        return with_stand_ins(self._outline)

    def _follow_attributes(self, scope: str) -> None:
        """Its mode, its config and whatever else the module has changed since it was loaded."""
        for path, module in list(self._stand_in.get_submodule(scope).named_modules(prefix=scope)):
            live = self._modules.get(path, module)
            for name, child in live.named_children():  # such as another activation
                if type(child) is not type(module._modules.get(name)) and not list(named_tensors(child)):
                    module._modules[name] = child
                    self._modules.pop(join(path, name), None)
            for name, value in list(vars(live).items()):
                is_method = hasattr(type(module), name) and callable(value)
                is_ours = name in _OF_EVERY_MODULE or name.startswith(("__", "_shardwise")) or name == "plan"
                if not (is_method or is_ours or join(path, name) in self._by_rank or list(tensors_in(value))):
                    vars(module)[name] = unviewed(value)


class _Leaky(ProbeMode):
    """Lets a little through of what a limit or a condition shuts out, since other values might get past it."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func.overloadpacket.__name__ in _CHOOSING and result.is_floating_point():
            for each in args:
                if isinstance(each, Tensor) and each.is_floating_point():
                    result = result + each.nan_to_num(0, 0, 0).asinh().abs() / 16
        return result


def _small_copy(call: Call) -> Call | None:
    def plain(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return None if is_cache(leaf) else leaf  # it has only this rank's heads
        with torch._C.DisableTorchFunctionSubclass():  # any part of a divided tensor will do
            values = leaf.detach().as_subclass(Tensor).cpu()
        return values.float().nan_to_num() if values.is_floating_point() else values

    args, kwargs = tree_map(plain, (call.args, call.kwargs))
    call = Call(kwargs, args, "__call__" if call.method == "forward" else call.method, call.module, steady=True)
    if _items(call) > _MOST_ITEMS:
        batch = next(tensors_in([args, kwargs])).shape[:1]
        call = call.with_tensors(lambda tensor: tensor[:1] if tensor.shape[:1] == batch else tensor)
    return call if _items(call) <= _MOST_ITEMS else None


def _items(call: Call) -> int:
    return sum(each.numel() for each in tensors_in([call.args, call.kwargs]))


def _place(operation: Operation) -> tuple[str, str, Site]:
    return operation.region, operation.name, operation.site


def _unsafe(operations: list[Operation], checked: set[Operation], may_have_cache: bool) -> list[Operation]:
    """By their looks: harmless are those that the region has on another line, and slices of positions."""
    kinds, places = {each[:3] for each in checked}, set(map(_place, checked))

    def is_harmless(each: Operation) -> bool:
        is_on_positions = each.name in ("__getitem__", "__setitem__") and ON_LAST_AXIS not in each.arguments
        has_other_length = each.name in _SLICING and _place(each) in places
        is_apart = _keeps_channels_apart(each.name) and (may_have_cache or each.name not in _OF_LAYOUT)
        return each[:3] in kinds or is_on_positions or has_other_length or is_apart

    return [each for each in operations if not is_harmless(each)]


def _keeps_channels_apart(name: str) -> bool:
    return name in _BY_HEAD or name in _OF_LAYOUT or is_elementwise(name)


def _refusal(operations: list[Operation], regions: dict[Operation, str], entry: Call) -> InvalidArgument:
    def innocence(each: Operation) -> tuple[bool, ...]:
        name = each.name
        return name == ON_WHOLE, is_elementwise(name), name == "linear", _keeps_channels_apart(name)

    culprit = min(operations, key=innocence)
    if culprit.name == RETURNED:
        what = "returns values"
    elif culprit.name == ON_WHOLE:
        what = f"uses,{_described(culprit.site)} or near it, the head count or the width"
    else:
        what = f"applies {culprit.name.strip('_')}{_described(culprit.site)} to values"
    return InvalidArgument(
        f"This call takes a branch that probing never ran. It {what} of the split region {regions[culprit]}, of which "
        f"each rank has only a part. {entry.advice}"
    )


def _described(site: Site) -> str:
    module, function, line = site
    file = getattr(sys.modules.get(module), "__file__", None) if module and can_be_imported(module) else None
    source = linecache.getline(file, line).strip() if file else ""
    return f" in {function}, line {line}" * bool(module) + f" (`{source}`)" * bool(source)
