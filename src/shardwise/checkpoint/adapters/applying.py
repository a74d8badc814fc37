"""Laying an adapter over a model's tensors. The result computes what PEFT's unmerged model does."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from shardwise.checkpoint.adapters.files import Adapter, Update
from shardwise.checkpoint.adapters.merged import MergedBias, MergedMatrix
from shardwise.checkpoint.adapters.settings import MERGE_IT
from shardwise.checkpoint.names import some_of
from shardwise.checkpoint.tensors import ListedTensor, StoredTensor, TensorSource, same_values
from shardwise.checkpoint.views import ListedView, Transposed
from shardwise.errors import ShardwiseError, explained

Kind = Literal["linear", "transposed", "table"]  # only the first is stored [outputs, inputs]
_OTHER_MODEL = "Is it for another model?"


@dataclass(frozen=True)
class Adaptable:
    """A model, as an adapter sees it."""

    tensors: Mapping[str, TensorSource]  # a tied one under each of its names
    kinds: Mapping[str, Kind]  # of the matrices that can take an update
    ties: Sequence[Sequence[str]]
    our_name: Callable[[str], str]

    def tied_to(self, name: str) -> Sequence[str]:
        """With the name itself."""
        return next((names for names in self.ties if name in names), [name])


def changed_tensors(adapter: Adapter, model: Adaptable) -> dict[str, ListedTensor]:
    """Tied names stay tied if they have the same object here, or are all absent."""
    with explained(f"The settings of the adapter {adapter.name} are not valid"):
        _check_names(adapter, model)
        changed: dict[str, ListedTensor] = dict(_replacements(adapter, model))
        replaced = {**model.tensors, **changed}
        for module, update in adapter.updates.items():
            changed |= _merged(adapter, module, update, model, replaced)
    for names in model.ties:
        first, *others = (changed.get(name) for name in names)
        if first and all(each and same_values(first, each) for each in others):
            changed |= dict.fromkeys(names, first)
    return changed


def _check_names(adapter: Adapter, model: Adaptable) -> None:
    settings, prefix = adapter.settings, f"The adapter {adapter.name}"
    weights = [f"{module}.weight" for module in adapter.updates]
    biases = [f"{module}.bias" for module, update in adapter.updates.items() if update.bias]
    if unknown := [name for name in (*weights, *adapter.replacements) if model.our_name(name) not in model.tensors]:
        raise ShardwiseError(f"{prefix} changes {some_of(unknown)}, which the model lacks. {_OTHER_MODEL}")
    if unknown := [name for name in biases if model.our_name(name) not in model.tensors]:
        raise ShardwiseError(f"{prefix} adds {some_of(unknown)} by lora_bias, and the model has no place for that.")
    if others := [name for name in weights if model.our_name(name) not in model.kinds]:
        raise ShardwiseError(f"{prefix} updates {some_of(others)}, which is no linear or embedding. {MERGE_IT}")
    targets = {name for name in model.kinds if settings.names_its_targets and settings.targets(_module(name))}
    by_tie = {tied for name in targets for tied in model.tied_to(name) if settings.ensure_weight_tying}
    if idle := [name for name in weights if not settings.targets(_module(name)) and model.our_name(name) not in by_tie]:
        raise ShardwiseError(
            f"{prefix} has matrices for {some_of(idle)}, which its target_modules, exclude_modules or "
            "layers_to_transform leave out. Correct adapter_config.json."
        )
    updated, replaced = set(map(model.our_name, weights)), set(map(model.our_name, adapter.replacements))
    copies = {name for name in model.tensors if settings.has_own_copy(_module(name))}
    if missing := sorted(((targets | by_tie) - updated) | (copies - replaced)):
        raise ShardwiseError(
            f"{prefix} has nothing for {some_of(missing)}, which its target_modules or modules_to_save call for. "
            + _OTHER_MODEL
        )


def _replacements(adapter: Adapter, model: Adaptable) -> Iterator[tuple[str, StoredTensor]]:
    """A module's own copy comes last, since it overrules what the module got through a tie."""
    copies = {name for name in adapter.replacements if adapter.settings.has_own_copy(_module(name))}
    for theirs in sorted(adapter.replacements, key=copies.__contains__):
        name, tensor = model.our_name(theirs), adapter.replacements[theirs]
        _check_shape(theirs, tensor, model.tensors[name].shape, f"If training added tokens: {MERGE_IT}")
        is_alone = theirs in copies and not adapter.settings.ensure_weight_tying
        yield from ((each, tensor) for each in ([name] if is_alone else model.tied_to(name)))


def _merged(
    adapter: Adapter, module: str, update: Update, model: Adaptable, tensors: Mapping[str, TensorSource]
) -> dict[str, ListedTensor]:
    weight, bias = (model.our_name(f"{module}.{name}") for name in ("weight", "bias"))
    base, kind = tensors[weight], model.kinds[weight]
    if update.is_of_table != (kind == "table"):
        raise ShardwiseError(f"The adapter and the model disagree on whether {module} is an embedding. {_OTHER_MODEL}")
    outputs, inputs = base.shape if kind == "linear" else base.shape[::-1]
    rank, scale = adapter.settings.rank(module), adapter.settings.scale(module)
    advice = f"Check r and rank_pattern. {_OTHER_MODEL}"
    _check_shape(f"The A of {module}", update.a, (rank, inputs), advice)
    _check_shape(f"The B of {module}", update.b, (outputs, rank), advice)
    if kind == "linear":
        matrix = MergedMatrix(base, update.b, update.a, scale)
    else:
        matrix = MergedMatrix(base, Transposed(update.a, 0, 1), Transposed(update.b, 0, 1), scale)
    merged = {weight: _listed(matrix, update.a.path)}
    if update.bias:
        _check_shape(f"The bias of {module}", update.bias, (outputs,), _OTHER_MODEL)
        merged[bias] = _listed(MergedBias(tensors[bias], update.bias, scale), update.a.path)
    return merged


def _listed(source: TensorSource, path: Path) -> ListedTensor:
    return ListedView(source, path, "float32")


def _module(tensor: str) -> str:
    return tensor.rpartition(".")[0]


def _check_shape(what: str, tensor: StoredTensor, shape: tuple[int, ...], advice: str) -> None:
    if tensor.shape != shape:
        raise ShardwiseError(f"{what} in {tensor.path} has the shape {list(tensor.shape)}, not {list(shape)}. {advice}")
