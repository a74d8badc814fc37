"""Dividing a module's layers into stages, and finding which other weights each stage needs, by trying without them."""

import contextlib
import functools
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from shardwise.errors import InvalidArgument
from shardwise.modules.outputs import tensors_in
from shardwise.modules.stage import Carried, Stage, Stages, withhold
from shardwise.modules.tree import copy_structure, named_tensors, repeated_layers, replace_tensors
from shardwise.probe.calls import Call, headline
from shardwise.probe.subject import Subject
from shardwise.sharding.ranges import Dealer
from shardwise.sharding.regions import paths_above

_Case = tuple[Call, bool]  # with whether the model is in training mode
_MOST_STATE = 1 << 16  # a larger buffer is taken for a constant


def find_stages(skeleton: nn.Module, subject: Subject, count: int) -> Stages:
    model, kind = subject.model, type(skeleton).__name__
    calls = [each for each in subject.calls_to_trace if not each.module and each.method in ("__call__", "forward")]
    order = max((_layers_in_order(model, call) for call in calls), key=len, default=[])
    if len(order) < count:
        raise InvalidArgument(f"pp is {count}, but {kind} has {len(order)} listed layers that run once each. Lower it.")
    layers = [order[run.start : run.stop] for run in Dealer([1] * count).deal(len(order))]
    trial = _Trial(model, [order], calls)
    expected, expected_buffers = trial.run(0), trial.buffers
    trial.layers = layers

    names_of: dict[int, list[str]] = {}
    for name, tensor in named_tensors(skeleton):
        names_of.setdefault(id(tensor), []).append(name)
    weights = [names_of[id(each)] for each in skeleton.parameters()]
    stage_of = {name: stage for stage, names in enumerate(layers) for name in names}

    def homes(names: list[str]) -> set[int]:
        return {stage_of[path] for name in names for path in paths_above(name) if path in stage_of}

    needs, stale, called = [], [], [set[str]() for _ in layers]
    for stage in range(count):
        try:
            outputs = trial.run(stage, on_call=called[stage].add)
        except Exception as error:
            raise InvalidArgument(
                f"{kind} cannot be cut after {layers[stage - 1][-1] if stage else 'its start'}: without the other "
                f"stages' layers, it raises {headline(error)} Use pp=1."
            ) from error
        works = functools.partial(trial.gives, outputs, stage)
        groups = [
            [each for each in weights if stage not in homes(each) and bool(homes(each)) == kept] for kept in (1, 0)
        ]
        spared = functools.reduce(lambda found, group: _spare(found, group, works), groups, list[str]())
        needs.append({name for names in weights for name in names} - set(spared))
        trial.run(stage, spared)
        stale.append({name for name, _ in _differing(trial.buffers, expected_buffers)})
        trial.carried = outputs
    if not _are_equal(outputs, expected):
        raise InvalidArgument(
            f"{kind} gives another result when it is cut into {count} stages: it uses more of an earlier layer than "
            "the output that the next one gets. Use pp=1."
        )

    holders: dict[str, tuple[int, ...]] = {}
    for names in names_of.values():
        stages = sorted(homes(names) | {stage for stage in range(count) if names[0] in needs[stage]})
        if not stages:  # a buffer, or a weight that the probe never ran
            first = next((at for path in paths_above(names[0]) for at in range(count) if path in called[at]), 0)
            stages = sorted(range(count), key=lambda stage: (names[0] in stale[stage], stage != first))
        holders |= dict.fromkeys(names, tuple(stages))
    return Stages(layers, holders)


class _Trial:
    """Runs one stage on each case. It leaves out those that the whole model cannot repeat in training mode."""

    def __init__(self, model: nn.Module, layers: list[list[str]], calls: list[Call]) -> None:
        self._model, self.layers = model, layers
        self.buffers: dict[tuple[str, int], Tensor] = {}  # as the last run left them, by name and case
        self._cases = [(call, is_training) for call in calls for is_training in (False, True)]
        self._cases = [case for case in self._cases if not case[1] or self._repeats(case)]
        self.carried: list[Carried] = [{} for _ in self._cases]

    def run(self, stage: int, without: list[str] | None = None, on_call: Callable[[str], Any] = str) -> list[Any]:
        cases = zip(self._cases, self.carried, strict=True)
        results = [self._run(case, carried, stage, without or [], on_call) for case, carried in cases]
        self.buffers = {(name, at): each for at, (_, buffers) in enumerate(results) for name, each in buffers.items()}
        return [output for output, _ in results]

    def gives(self, outputs: list[Any], stage: int, without: list[str]) -> bool:
        with contextlib.suppress(Exception):
            return _are_equal(self.run(stage, without), outputs)
        return False

    def _repeats(self, case: _Case) -> bool:
        with contextlib.suppress(Exception):
            return _are_equal(*(self._run(case, {}, 0, [], str)[0] for _ in range(2)))
        return False

    def _run(self, case: _Case, carried: Carried, index: int, without: list[str], on_call: Callable[[str], Any]) -> Any:
        """The output, and the buffers that may have changed."""
        model = replace_tensors(copy_structure(self._model), lambda _, each: each.clone() if _is_state(each) else each)
        model.train(case[1])
        withhold(model, without)
        stage, forward, buffers = Stage(model, self.layers, index), model.forward, dict[str, Tensor]()

        def run(*args: Any, **kwargs: Any) -> Any:
            output = stage.run(forward, args, kwargs, carried)
            buffers.update({name: each.clone() for name, each in model.named_buffers() if _is_state(each)})
            return output

        model.forward = run
        for path, module in model.named_modules():
            module.register_forward_pre_hook(functools.partial(_calling, on_call, path))
        for seed, name in enumerate(name for names in self.layers for name in names):
            # So that dropout draws the same numbers whether or not the earlier layers ran.
            model.get_submodule(name).register_forward_hook(
                functools.partial(_calling, torch.default_generator.manual_seed, seed)
            )
        return case[0].run(model), buffers


def _is_state(tensor: Tensor) -> bool:
    return not isinstance(tensor, nn.Parameter) and tensor.numel() <= _MOST_STATE


def _differing(ours: dict[tuple[str, int], Tensor], theirs: dict[tuple[str, int], Tensor]) -> list[tuple[str, int]]:
    return [key for key in ours.keys() & theirs.keys() if not _is_equal(ours[key], theirs[key])]


def _calling(function: Callable[[Any], Any], argument: Any, *_hook_arguments: Any) -> None:
    function(argument)


def _layers_in_order(model: nn.Module, call: Call) -> list[str]:
    model, order = copy_structure(model), list[str]()
    for name in repeated_layers(model):
        model.get_submodule(name).register_forward_pre_hook(functools.partial(_calling, order.append, name))
    call.run(model)
    return [name for name, times in Counter(order).items() if times == 1]


def _spare(spared: list[str], weights: list[list[str]], works: Callable[[list[str]], bool]) -> list[str]:
    """Adds the names of the weights that can go too, by halving."""
    if not weights or works(more := spared + [name for names in weights for name in names]):
        return more if weights else spared
    if len(weights) == 1:
        return spared
    half = len(weights) // 2
    return _spare(_spare(spared, weights[:half], works), weights[half:], works)


def _are_equal(first: Any, second: Any) -> bool:
    ours, theirs = list(tensors_in(first)), list(tensors_in(second))
    return len(ours) == len(theirs) and all(map(_is_equal, ours, theirs))


def _is_equal(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and bool(first.isclose(second, 1e-6, 0, equal_nan=True).all())
