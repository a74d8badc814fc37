"""Dividing a module's layers into stages, and finding which other weights each stage needs, by trying without them."""

import contextlib
import functools
import random
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from shardwise.autoshard.modules.outputs import tensors_in
from shardwise.autoshard.modules.stage import Carried, Stage, Stages, withhold
from shardwise.autoshard.probe.calls import Call, cloned, headline
from shardwise.autoshard.probe.subject import Subject
from shardwise.errors import InvalidArgument
from shardwise.nn.randomness import other_states, set_other_states
from shardwise.sharding.ranges import Dealer
from shardwise.sharding.regions import join, paths_above
from shardwise.tensors.module_tree import copy_structure, named_tensors, repeated_layers, replace_tensors

_Case = tuple[Call, bool]  # with whether the model is in training mode
_State = Mapping[str, Any]
_OnCall = Callable[[str], Any]
_NONE: _State = {}
_POISON = (1 << 30) + 1  # past any count of steps


class _Listed(NamedTuple):
    """A tensor of the model."""

    names: list[str]  # several, if it is tied
    homes: set[int]  # the stages whose layers have it
    is_weight: bool


class _Use(NamedTuple):
    """What the trials of one stage showed."""

    needed: set[str]  # weights
    stale: set[str]  # buffers and attributes that it leaves otherwise than the whole model does
    called: set[str]  # modules


def find_stages(skeleton: nn.Module, subject: Subject, count: int) -> Stages:
    model, kind = subject.model, type(skeleton).__name__
    calls = [each for each in subject.calls_to_trace if not each.module and each.method in ("__call__", "forward")]
    order = max((_layers_in_order(model, call) for call in calls), key=len, default=[])
    if len(order) < count:
        raise InvalidArgument(f"pp is {count}, but {kind} has {len(order)} listed layers that run once each. Lower it.")
    layers = [order[run.start : run.stop] for run in Dealer([1] * count).deal(len(order))]
    tensors = _list_tensors(skeleton, layers)
    generators = other_states()
    try:
        uses = _try_stages(_Trial(model, [order], calls), layers, [each for each in tensors if each.is_weight], kind)
    finally:
        set_other_states(generators)
    return Stages(layers, {name: _holders(each, uses) for each in tensors for name in each.names})


def _list_tensors(skeleton: nn.Module, layers: list[list[str]]) -> list[_Listed]:
    stage_of = {name: stage for stage, names in enumerate(layers) for name in names}
    found: dict[int, _Listed] = {}
    for name, tensor in named_tensors(skeleton):
        listed = found.setdefault(id(tensor), _Listed([], set(), isinstance(tensor, nn.Parameter)))
        listed.names.append(name)
        listed.homes.update(stage_of[path] for path in paths_above(name) if path in stage_of)
    return list(found.values())


def _try_stages(trial: "_Trial", layers: list[list[str]], weights: list[_Listed], kind: str) -> list[_Use]:
    """`trial` starts with the whole model as one stage, whose result the last of `layers` must give."""
    expected, expected_state = trial.run(0), trial.state
    trial.layers, uses = layers, []
    for stage in range(len(layers)):
        called: set[str] = set()
        try:
            outputs = trial.run(stage, on_call=called.add)
        except Exception as error:
            raise InvalidArgument(
                f"{kind} cannot be cut after {layers[stage - 1][-1] if stage else 'its start'}: without the other "
                f"stages' layers, it raises {headline(error)} Use pp=1."
            ) from error
        works = functools.partial(trial.gives, outputs, stage)
        of_other_stages = [each.names for each in weights if each.homes and stage not in each.homes]
        outside_layers = [each.names for each in weights if not each.homes]
        spared = _spare(_spare([], of_other_stages, works), outside_layers, works)
        trial.run(stage, spared)
        needed = {name for each in weights for name in each.names} - set(spared)
        stale = {key[0]: each for key, each in expected_state.items() if not _is_same(trial.state.get(key), each)}
        for name in () if not stale or works(spared, stale) else stale:
            if not works(spared, {name: stale[name]}):
                raise InvalidArgument(
                    f"Stage {stage} of {kind} would read {name}, which another stage changes. The stages overlap their "
                    "micro-batches, so it would see an old value. Use pp=1."
                )
        uses.append(_Use(needed, set(stale), called))
        trial.carried = outputs
    if not _are_equal(outputs, expected):
        raise InvalidArgument(
            f"{kind} gives another result when it is cut into {len(layers)} stages: it uses more of an earlier layer "
            "than the output that the next one gets. Use pp=1."
        )
    return uses


def _holders(tensor: _Listed, uses: list[_Use]) -> tuple[int, ...]:
    name, stages = tensor.names[0], range(len(uses))
    if holders := tuple(stage for stage in stages if stage in tensor.homes or name in uses[stage].needed):
        return holders
    # A buffer, or a weight that the probe never ran.
    first = next((stage for path in paths_above(name) for stage in stages if path in uses[stage].called), 0)
    return tuple(sorted(stages, key=lambda stage: (name in uses[stage].stale, stage != first)))


class _Trial:
    """Runs one stage on each case. It leaves out those that the whole model cannot repeat in training mode."""

    def __init__(self, model: nn.Module, layers: list[list[str]], calls: list[Call]) -> None:
        self._model, self.layers = model, layers
        self.state: dict[tuple[str, int], Any] = {}  # what calls change, as the last run left it, by name and case
        self._written: set[str] | None = None  # its names
        self._cases = [(call, is_training) for call in calls for is_training in (False, True)]
        self._cases = [case for case in self._cases if not case[1] or self._repeats(case)]
        self.carried: list[Carried] = [{} for _ in self._cases]
        self.run(0)
        before = _state_of(model)
        self._written = {name for (name, _), each in self.state.items() if not _is_same(before.get(name), each)}

    def run(self, stage: int, without: Sequence[str] = (), stale: _State = _NONE, on_call: _OnCall = str) -> list[Any]:
        cases = zip(self._cases, self.carried, strict=True)
        results = [self._run(case, carried, stage, without, stale, on_call) for case, carried in cases]
        self.state = {(name, at): each for at, (_, state) in enumerate(results) for name, each in state.items()}
        return [output for output, _ in results]

    def gives(self, outputs: list[Any], stage: int, without: list[str], stale: _State = _NONE) -> bool:
        with contextlib.suppress(Exception):
            return _are_equal(self.run(stage, without, stale), outputs)
        return False

    def _repeats(self, case: _Case) -> bool:
        with contextlib.suppress(Exception):
            return _are_equal(*(self._run(case, {}, 0, [], {}, str)[0] for _ in range(2)))
        return False

    def _run(
        self, case: _Case, carried: Carried, index: int, without: Sequence[str], stale: _State, on_call: _OnCall
    ) -> Any:
        """The output, and the state that may have changed. That in `stale` starts with wrong values."""

        def is_written(name: str) -> bool:
            return self._written is None or name in self._written

        def own(name: str, tensor: Tensor) -> Tensor:
            return tensor.clone() if is_written(name) and not isinstance(tensor, nn.Parameter) else tensor

        model = replace_tensors(copy_structure(self._model), own).train(case[1])
        for name, value in stale.items():
            is_flag = torch.as_tensor(value).dtype == torch.bool
            path, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(path), attribute, value if is_flag else value + _POISON)
        withhold(model, without)
        stage, forward, state = Stage(model, self.layers, index), model.forward, dict[str, Any]()

        def run(*args: Any, **kwargs: Any) -> Any:
            _seed(0)
            output = stage.run(forward, args, kwargs, carried)
            state.update(cloned({name: each for name, each in _state_of(model).items() if is_written(name)}))
            return output

        model.forward = run
        for path, module in model.named_modules():
            module.register_forward_pre_hook(functools.partial(_calling, on_call, path))
        for seed, name in enumerate((name for names in self.layers for name in names), 1):
            # So that dropout draws the same numbers whether or not the earlier layers ran.
            model.get_submodule(name).register_forward_hook(functools.partial(_calling, _seed, seed))
        return case[0].run(model), state


def _seed(seed: int) -> None:
    for each in (torch.default_generator.manual_seed, random.seed, np.random.seed):
        each(seed)


def _state_of(model: nn.Module) -> _State:
    """Buffers, and attributes that are numbers or tensors."""
    return {
        join(path, name): each
        for path, module in model.named_modules()
        for name, each in (vars(module) | module._buffers).items()
        if isinstance(each, Tensor | int | float) and name != "training"
    }


def _is_same(ours: Any, theirs: Any) -> bool:
    are_tensors = isinstance(ours, Tensor) and isinstance(theirs, Tensor)
    if are_tensors and not theirs.is_meta and theirs.layout == torch.strided:
        return bool(ours.dtype == theirs.dtype and _is_equal(ours, theirs))
    return are_tensors or (type(ours) is type(theirs) and bool(ours == theirs))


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
