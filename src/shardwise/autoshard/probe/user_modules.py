"""What the caller checks about a module of the user's own, beyond its plan."""

import contextlib
import random
from collections import defaultdict
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from shardwise.autoshard.modules.outputs import tensors_in
from shardwise.autoshard.probe.calls import Call, plain_autograd, without_randomness
from shardwise.autoshard.probe.given_plan import checked
from shardwise.autoshard.probe.padding import paddable
from shardwise.autoshard.probe.subject import Subject
from shardwise.errors import InvalidArgument
from shardwise.nn.intercept import Intercept
from shardwise.nn.watch import origin_of
from shardwise.sharding.module_plan import ModulePlan
from shardwise.tensors.module_tree import copy_structure

_DROPOUTS = ("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout")


def check_for_xla(model: nn.Module, example_inputs: Any, plan: ModulePlan, call: Call) -> None:
    """A program has one path, and no guard runs inside it. So each kind of call is checked once, in the caller."""
    try:
        with plain_autograd():
            checked(plan, subject := Subject(model, example_inputs, extra=call))
            if paddable(plan, subject).regions != plan.regions:
                raise InvalidArgument("Its regions fail the check once they are padded to equal shapes.")
    except InvalidArgument as error:
        raise InvalidArgument(f"The plan does not hold for this call. {call.advice}") from error


def refuse_training_branches(model: nn.Module, in_training: Collection[str], subject: Callable[[], Subject]) -> None:
    """A handle is in eval mode. New modules are not, and mostly that only turns on random layers, which is harmless."""
    by_class = defaultdict(list)
    for path in in_training:
        by_class[type(model.get_submodule(path))].append(path)
    for kind, paths in by_class.items():
        if _asks_about_training(kind) and _has_other_result(subject, paths):
            raise InvalidArgument(
                f"{kind.__name__} is in training mode and computes something else there, but a handle runs in eval "
                "mode. Call eval() on the module first. To train it, use shardwise.launch and mesh=."
            )


def _asks_about_training(kind: type) -> bool:
    members = (each for base in kind.__mro__ if origin_of(base.__module__) == "user" for each in vars(base).values())
    codes = (getattr(getattr(each, "__wrapped__", each), "__code__", None) for each in members)
    return any(code and "training" in code.co_names for code in codes)


def _has_other_result(subject: Callable[[], Subject], paths: list[str]) -> bool:
    def attend(query: Tensor, key: Tensor, value: Tensor, attn_mask: Any = None, *rest: Any, **options: Any) -> Tensor:
        options.pop("dropout_p", None)
        return functional.scaled_dot_product_attention(query, key, value, attn_mask, 0.0, *rest[1:], **options)

    handlers = {getattr(functional, name): lambda input, *_args, **_kwargs: input for name in _DROPOUTS}
    results, state = [], random.getstate()
    with contextlib.suppress(Exception), plain_autograd():  # such as a branch that needs targets
        for is_training in (False, True):
            model = copy_structure(subject().model)
            for path in paths:
                model.get_submodule(path).training = is_training
            with (
                without_randomness() as steady,
                Intercept(handlers | {functional.scaled_dot_product_attention: attend}),
            ):
                results.append(list(tensors_in([call.run(model) for call in subject().calls_to_trace])))
        is_same = len(results[0]) == len(results[1]) and all(map(_is_close, *results))
        return not (is_same or steady.has_drawn or random.getstate() != state)
    return False


def _is_close(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and torch.allclose(first, second, 1e-4, 1e-5, equal_nan=True)
