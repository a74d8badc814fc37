"""A module made ready for probing: stand-in weights, calls that run, and their trace."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from torch import nn

from shardwise.autoshard.probe.calls import Call, headline
from shardwise.autoshard.probe.inputs import given_calls, made_up_calls, variations, with_encoder_states
from shardwise.autoshard.probe.stand_in import StandIn, noise, with_stand_ins
from shardwise.autoshard.probe.trace import Trace
from shardwise.errors import InvalidArgument
from shardwise.nn.watch import users_modules
from shardwise.sharding.regions import join
from shardwise.tensors.module_tree import copy_structure, list_weights


class Subject:
    def __init__(
        self, skeleton: nn.Module, example_inputs: Any, trains: bool = False, extra: Call | None = None
    ) -> None:
        self.weights = list_weights(skeleton)
        self.model = with_stand_ins(skeleton)
        self.matrices = [name for name, each in self.model.named_parameters() if isinstance(each, StandIn)]
        if example_inputs is None:
            calls = self._first_that_run(made_up_calls(self.model))
        else:
            calls = given_calls(self.model, example_inputs)
        if extra:
            calls += [call for call in given_calls(self.model, extra) if _runs(call, copy_structure(self.model))]
        self.trace = Trace(self.model, self.weights)
        try:
            self.trace.follow(calls)
        except Exception as error:
            raise InvalidArgument(
                f"{type(skeleton).__name__} raises {headline(error)} on example_inputs. The probe runs it on the "
                "CPU, in float32, with random weights."
            ) from error
        if example_inputs is None and not self.trace.usage.keys() >= set(self.matrices):
            crossing = with_encoder_states(self.model, calls[0])
            if crossing and _runs(crossing, copy_structure(self.model)):
                self.trace.follow([crossing])
                calls.append(crossing)
        experts = list(self._expert_calls())
        self.trace.follow(experts)
        if trains:
            self.trace.follow_in_training(calls)
        self.calls_to_trace = [*calls, *experts]
        self.calls_to_check = [*calls, *(each for call in calls for each in variations(self.model, call)), *experts]
        if trains and users_modules(self.model):  # a library's code adds only dropout, which the guard knows
            self.calls_to_check += [replace(call, training=True) for call in calls]

    def _first_that_run(self, groups: Sequence[Sequence[Call]]) -> list[Call]:
        """One call from each group of guesses."""
        calls, errors = [], []
        for guesses in groups:
            for guess in guesses:
                try:
                    guess.run(copy_structure(self.model))
                except Exception as error:
                    errors.append(error)
                else:
                    calls.append(guess)
                    break
        if not calls:
            tried = f" Made-up ones raise {headline(errors[0])}." if errors else ""
            raise InvalidArgument(
                f"Give example_inputs: shardwise cannot tell which inputs {type(self.model).__name__} takes.{tried}"
            ) from next(iter(errors), None)
        return calls

    def _expert_calls(self) -> Iterator[Call]:
        """A direct call for each expert in a list of modules, since a router may pass some over."""
        for path, container in self.model.named_modules():
            if not isinstance(container, nn.ModuleList | nn.ModuleDict):
                continue
            alike = defaultdict(list)
            for name, child in container.named_children():
                alike[type(child), *(each.shape for each in child.parameters())].append(join(path, name))
            for names in alike.values():
                seen = [self.trace.inputs[name] for name in names if name in self.trace.inputs]
                shape = seen[0][0] if seen and len(seen[0]) == 1 else None
                is_block = any(True for _ in self.model.get_submodule(names[0]).children())
                if shape and is_block and (len(shape) == 2 or len(seen) < len(names)):
                    x = noise((3, *shape[1:]), path)
                    yield from (call for name in names if _runs(call := Call(args=(x,), module=name), self.model))


def _runs(call: Call, model: nn.Module) -> bool:
    try:
        call.run(model)
    except Exception:
        return False
    return True
