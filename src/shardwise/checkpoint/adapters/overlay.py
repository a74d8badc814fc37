"""Laying an adapter over a model's tensors. The result computes what PEFT's unmerged model does."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from shardwise.checkpoint.adapters.base_model import Adaptable
from shardwise.checkpoint.adapters.files import Adapter, LoraUpdate
from shardwise.checkpoint.adapters.merged import with_lora
from shardwise.checkpoint.adapters.settings import OTHER_MODEL
from shardwise.checkpoint.adapters.vocabulary import with_vocabulary_of
from shardwise.checkpoint.names import some_of
from shardwise.errors import ShardwiseError, explained
from shardwise.tensors.sources import ListedTensor, TensorSource, same_values
from shardwise.tensors.stored import StoredTensor
from shardwise.tensors.views import ListedView


def changed_tensors(adapter: Adapter, model: Adaptable) -> dict[str, ListedTensor]:
    """Tied names stay tied if they have the same object here, or are all absent. New names are biases."""
    with explained(f"The settings of the adapter {adapter.name} are not valid"):
        adapted = with_vocabulary_of(adapter, model)
        adapted = replace(adapted, tensors={**adapted.tensors, **dict(_replacements(adapter, adapted))})
        tensors = dict(adapted.tensors)
        if _needs_peft(adapter, adapted):
            from shardwise.checkpoint.adapters.peft_merge import merged_by_peft  # peft takes seconds to import

            tensors |= merged_by_peft(adapter, adapted)
        else:
            adapter = _own_part(adapter, adapted)
            _check_names(adapter, adapted)
            for module, update in adapter.updates.items():
                tensors |= _merged(adapter, module, update, adapted)
    changed: dict[str, ListedTensor] = {
        name: each if isinstance(each, StoredTensor) else ListedView(each, adapter.path, "float32")
        for name, each in tensors.items()
        if each is not model.tensors.get(name)
    }
    for names in model.ties:
        first, *others = (changed.get(name) for name in names)
        if first and all(each and same_values(first, each) for each in others):
            changed |= dict.fromkeys(names, first)
    return changed


def _needs_peft(adapter: Adapter, model: Adaptable) -> bool:
    """Also for a LoRA on a convolution or a router, or on single experts where the model has them stacked."""
    others = {model.our_name(f"{module}.weight") for module in adapter.updates} - model.kinds.keys()
    return not adapter.updates or any(name in model.tensors or ".experts." in name for name in others)


def _own_part(adapter: Adapter, model: Adaptable) -> Adapter:
    updates = {module: each for module, each in adapter.updates.items() if not model.is_elsewhere(f"{module}.")}
    named = {name: each for name, each in adapter.named_tensors.items() if not model.is_elsewhere(name)}
    return replace(adapter, updates=updates, named_tensors=named)


def _check_names(adapter: Adapter, model: Adaptable) -> None:
    settings, prefix = adapter.settings, f"The adapter {adapter.name}"
    weights = [f"{module}.weight" for module in adapter.updates]
    if unknown := [name for name in (*weights, *adapter.replacements) if not model.has(name)]:
        raise ShardwiseError(f"{prefix} changes {some_of(unknown)}, which the model lacks. {OTHER_MODEL}")
    updated = set(map(model.our_name, weights))
    biased = [module for module, update in adapter.updates.items() if update.bias]
    if biased and not adapter.config.get("lora_bias"):
        raise ShardwiseError(f"{prefix} has a bias for {some_of(biased)}, but does not set lora_bias.")
    modules = {name: _module(model.their_name(name)) for name in (*model.kinds, *model.tensors)}
    targets = {name for name in model.kinds if settings.names_its_targets and settings.targets(modules[name])}
    if not updated & (of_experts := {part.name for parts in model.stacks.values() for part in parts}):
        targets -= of_experts  # PEFT sees no modules in a stack
    by_tie = {tied for name in targets for tied in model.tied_to(name) if settings.ensure_weight_tying}
    if idle := [name for name in weights if not settings.targets(_module(name)) and model.our_name(name) not in by_tie]:
        raise ShardwiseError(
            f"{prefix} has matrices for {some_of(idle)}, which its target_modules, exclude_modules or "
            "layers_to_transform leave out. Correct adapter_config.json."
        )
    copies = {name for name in model.tensors if settings.has_own_copy(modules[name])}
    replaced = set(map(model.our_name, adapter.replacements))
    replaced |= {part.name for name in replaced for part in model.stacks.get(name, ())}
    if missing := sorted(((targets | by_tie) - updated) | (copies - replaced)):
        raise ShardwiseError(
            f"{prefix} has nothing for {some_of(missing)}, which its target_modules or modules_to_save call for. "
            + OTHER_MODEL
        )


def _replacements(adapter: Adapter, model: Adaptable) -> Iterator[tuple[str, TensorSource]]:
    """A module's own copy comes last, since it overrules what the module got through a tie."""
    copies = {name for name in adapter.replacements if adapter.settings.has_own_copy(_module(name))}
    for theirs in sorted(adapter.replacements, key=copies.__contains__):
        name, tensor = model.our_name(theirs), adapter.replacements[theirs]
        if name in model.tensors:
            _check_shape(theirs, tensor, model.tensors[name].shape, OTHER_MODEL)
            is_alone = theirs in copies and not adapter.settings.ensure_weight_tying
            yield from ((each, tensor) for each in ([name] if is_alone else model.tied_to(name)))
        for part, expert, rows, transposed in model.stacks.get(name, ()):
            _check_shape(
                theirs, matrix := tensor.part(expert, rows, transposed), model.tensors[part].shape, OTHER_MODEL
            )
            yield part, matrix


def _merged(adapter: Adapter, module: str, update: LoraUpdate, model: Adaptable) -> Mapping[str, TensorSource]:
    weight, bias = (model.our_name(f"{module}.{name}") for name in ("weight", "bias"))
    shape, kind = model.tensors[weight].shape, model.kinds[weight]
    if update.is_of_table != (kind == "table"):
        raise ShardwiseError(f"The adapter and the model disagree on whether {module} is an embedding. {OTHER_MODEL}")
    outputs, inputs = shape if kind == "linear" else shape[::-1]
    rank, advice = adapter.settings.rank(module), f"Check r and rank_pattern. {OTHER_MODEL}"
    _check_shape(f"The A of {module}", update.a, (rank, inputs), advice)
    _check_shape(f"The B of {module}", update.b, (outputs, rank), advice)
    if update.bias:
        _check_shape(f"The bias of {module}", update.bias, (outputs,), OTHER_MODEL)
    return with_lora(model.tensors, weight, bias, update, adapter.settings.scale(module), kind == "linear")


def _module(tensor: str) -> str:
    return tensor.rpartition(".")[0]


def _check_shape(what: str, tensor: StoredTensor, shape: tuple[int, ...], advice: str) -> None:
    if tensor.shape != shape:
        raise ShardwiseError(f"{what} in {tensor.path} has the shape {list(tensor.shape)}, not {list(shape)}. {advice}")
