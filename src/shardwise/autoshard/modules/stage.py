"""Making a module run only some of its layers, with its own forward.

Every stage runs the forward from its start. An earlier stage's layer returns what the stage before sent for its list
of layers, and the stage's last layer ends the call. So masks, positions and the like are computed where they are used.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from shardwise.errors import InvalidArgument
from shardwise.sharding.regions import owner_of
from shardwise.tensors.module_tree import missing, takes_cache

Carried = dict[str, Any]  # for each list of layers, the output of the last one that has run
_FROM_EVERY_LAYER = ("output_hidden_states", "output_attentions", "output_router_logits")


@dataclass(frozen=True)
class Stages:
    layers: list[list[str]]  # by stage, in the order that they run
    holders: dict[str, tuple[int, ...]]  # of each tensor; the first has the values to save


class Ended(BaseException):
    """Leaves the forward once a stage has done its part. No `except Exception` of the model's stops it."""


class Stage:
    def __init__(self, model: nn.Module, layers: list[list[str]], index: int) -> None:
        self.is_last = index == len(layers) - 1
        self._model, self._takes_cache = model, takes_cache(model)
        self._own = {name: model.get_submodule(name) for name in layers[index]}
        self._carried: Carried | None = None
        for stage, names in enumerate(layers):
            for name in names if stage != index else ():
                layer = model.get_submodule(name)
                layer._forward_hooks.clear()
                layer._forward_pre_hooks.clear()
                layer.forward = functools.partial(self._stand_in, name, stage < index)

    def run(self, forward: Callable[..., Any], args: Any, kwargs: Mapping[str, Any], carried: Carried) -> Any:
        """The model's output on the last stage, and on the others what the next one needs."""
        self._check(kwargs)
        self._carried = carried = dict(carried)
        try:
            with contextlib.ExitStack() as hooks:  # added last, so that they see what FSDP's have done
                for name, layer in self._own.items():
                    hooks.enter_context(layer.register_forward_hook(functools.partial(self._note, name)))
                output = forward(*args, **{**kwargs, "use_cache": False} if self._takes_cache else kwargs)
        except Ended:
            return carried
        finally:
            self._carried = None
        if not self.is_last:
            raise InvalidArgument(f"This call never reaches {[*self._own][-1]}, so it cannot pass through the stages.")
        return output

    def _check(self, kwargs: Mapping[str, Any]) -> None:
        config = getattr(self._model, "config", None)
        for name in _FROM_EVERY_LAYER:
            if getattr(config, name, False) if kwargs.get(name) is None else kwargs[name]:
                raise InvalidArgument(f"{name} needs every layer, and with pp a rank has only some. Turn it off.")
        if kwargs.get("past_key_values") is not None:
            raise InvalidArgument("With pp, a model takes no past_key_values. Give it whole sequences.")
        if any(getattr(each, "gradient_checkpointing", False) for each in self._own.values()):
            raise InvalidArgument(
                "transformers' gradient checkpointing does not work with pp. "
                "Give activation_checkpointing=True to shardwise.train.prepare."
            )

    def _note(self, name: str, _layer: nn.Module, _args: Any, output: Any) -> None:
        assert self._carried is not None
        self._carried[owner_of(name)] = output
        if not self.is_last and name == next(reversed(self._own)):
            raise Ended

    def _stand_in(self, name: str, is_earlier: bool, /, *_args: Any, **_kwargs: Any) -> Any:
        if self._carried is None or (is_earlier and owner_of(name) not in self._carried):
            raise InvalidArgument(f"{name} is on another stage. With pp, call the model itself, and not a part of it.")
        if not is_earlier:
            raise Ended
        return tree_map_only(Tensor, lambda each: each.clone(), self._carried[owner_of(name)])


def withhold(model: nn.Module, names: Iterable[str]) -> None:
    """They become plain attributes, so that code which only asks for a dtype or a shape still runs."""
    for path, _, name in (each.rpartition(".") for each in names):
        module = model.get_submodule(path)
        if (weight := module._parameters.pop(name, None)) is not None:
            vars(module)[name] = missing(weight.shape, weight.dtype, str(weight.device))
        else:
            vars(module)[name] = module._buffers.pop(name)


def refuse_generating(*_args: Any, **_kwargs: Any) -> NoReturn:
    raise InvalidArgument("With pp, a model on a mesh does not generate. Save it, and open that with shardwise.LLM.")
