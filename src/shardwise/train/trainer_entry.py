"""What goes before another Trainer class, so that its own code gets a model on a mesh and a divided batch."""

import contextlib
import inspect
import os
from collections.abc import Iterator
from typing import Any

from torch import nn
from transformers import TrainingArguments

from shardwise.distributed.mesh import Mesh
from shardwise.train.trainer_models import ModelPlacer
from shardwise.train.trainer_options import Layout


class Entry:
    """First among a trainer's bases. `Trainer` is the last, and so is reached only if the others call `super`."""

    _predict_with: Any

    def __init__(
        self,
        *args: Any,
        mesh: Mesh | None = None,
        tp: int | None = None,
        dp: int | None = None,
        zero: int = 0,
        sequence_parallel: bool = False,
        **keywords: Any,
    ) -> None:
        names = list(self._positional_names())[: len(args)]
        given = dict(zip(names, args, strict=False)) | keywords
        self._layout = Layout(zero, sequence_parallel)
        arguments = next((each for each in given.values() if isinstance(each, TrainingArguments)), None)
        placer = ModelPlacer(given.get("model"), mesh, tp, dp, on_cpus=bool(arguments and arguments.use_cpu))
        with self._constructing(given, placer):
            super().__init__(*map(given.get, names), *args[len(names) :], **{name: given[name] for name in keywords})

    @contextlib.contextmanager
    def _constructing(self, given: dict[str, Any], placer: ModelPlacer) -> Iterator[None]:
        """Replaces values of `given`, and surrounds the other classes' constructors."""
        if isinstance(model := given.get("model"), str | os.PathLike):
            given["model"] = placer.load(model)
        elif isinstance(model, nn.Module):
            given["model"] = placer.split(model)
        yield

    def _positional_names(self) -> Iterator[str]:
        """A constructor that takes *args is assumed to pass them on."""
        order, seen = type(self).__mro__, set[str]()
        for each in order[order.index(Entry) + 1 :]:
            if "__init__" in vars(each):
                _, *parameters = inspect.signature(vars(each)["__init__"]).parameters.values()
                names = [one.name for one in parameters if one.kind <= one.POSITIONAL_OR_KEYWORD]
                yield from (name for name in names if name not in seen)
                seen.update(names)
                if all(one.kind != one.VAR_POSITIONAL for one in parameters):
                    return

    def prediction_step(self, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        return self._predict_with(super().prediction_step, model, inputs, *args, **kwargs)  # type: ignore[misc]
