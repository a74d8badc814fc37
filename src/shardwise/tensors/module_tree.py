"""Walking, copying and listing a module's tensors."""

import copy
import inspect
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from shardwise.errors import InvalidArgument
from shardwise.sharding.regions import Weight, join

M = TypeVar("M", bound=nn.Module)


def is_transformers(module: nn.Module) -> bool:
    """Without importing that library."""
    return hasattr(module, "can_generate") and hasattr(module, "config")


def is_conv1d(module: nn.Module) -> bool:
    """transformers' linear layer with a transposed weight, or a model's own copy of that class."""
    return hasattr(module, "nf") and any(kind.__name__ == "Conv1D" for kind in type(module).__mro__)


def channel_axis(module: nn.Module) -> int:
    """Of a layer's input and output, counted from the end."""
    return -1 - len(module.kernel_size) if isinstance(module, nn.modules.conv._ConvNd) else -1


def set_config_dtype(config: Any, dtype: torch.dtype) -> None:
    for each in (config, *filter(None, (getattr(config, name, None) for name in config.sub_configs))):
        each.dtype = dtype


def takes_cache(model: Any) -> bool:
    takes = inspect.signature(model.forward).parameters
    has_option = is_transformers(model) and hasattr(model.config.get_text_config(), "use_cache")
    return has_option and bool({"use_cache", "kwargs"} & takes.keys())


def refuse_layer_drop(model: Any, why: str) -> None:
    for module in filter(is_transformers, model.modules()):
        for name, value in vars(module.config).items():
            if name.endswith("layerdrop") and value:
                raise InvalidArgument(f"With {name}={value}, {why}, or config_overrides={{{name!r}: 0.0}}.")


def named_tensors(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Parameters and buffers. A tied one comes once for each module that has it."""
    for path, each in module.named_modules():
        for name, tensor in (each._parameters | each._buffers).items():
            if tensor is not None:
                yield join(path, name), tensor


def replace_tensors(module: M, replacement: Callable[[str, Tensor], Tensor]) -> M:
    """In place. A tied tensor is replaced once, under its first name, and stays tied."""
    replaced: dict[int, tuple[Tensor, Tensor]] = {}  # holds the old tensor, so that its id is not reused
    for path, each in module.named_modules():
        for table in (each._parameters, each._buffers):
            for name, tensor in table.items():
                if tensor is not None:
                    if id(tensor) not in replaced:
                        replaced[id(tensor)] = tensor, replacement(join(path, name), tensor)
                    table[name] = replaced[id(tensor)][1]
        if isinstance(each, nn.RNNBase):  # keeps a list of its own
            each._init_flat_weights()
    return module


def move_plain_tensors(module: nn.Module, device: str) -> None:
    """Those that modules keep as ordinary attributes, which `Module.to` leaves behind."""
    for each in module.modules():
        plain = {name: value for name, value in vars(each).items() if type(value) is Tensor and not value.is_meta}
        vars(each).update({name: value.to(device) for name, value in plain.items()})


def like(original: Tensor, values: Tensor) -> Tensor:
    """`values` as a parameter, if the original is one."""
    return nn.Parameter(values, original.requires_grad) if isinstance(original, nn.Parameter) else values


def untie(model: nn.Module, name: str) -> None:
    """Makes it a tensor of its own, with the same values."""
    path, _, attribute = name.rpartition(".")
    tensor = getattr(owner := model.get_submodule(path), attribute)
    setattr(owner, attribute, like(tensor, tensor.detach()))


def missing(shape: Sequence[int], dtype: torch.dtype, device: str) -> Tensor:
    """It takes no memory, and spoils any result that depends on it."""
    return torch.full((), math.nan if dtype.is_floating_point else 0, dtype=dtype, device=device).expand(tuple(shape))


def copy_structure(module: M, share_configs: bool = True) -> M:
    """A copy that shares the original's parameters and buffers."""
    shared: list[object] = [tensor for _, tensor in named_tensors(module)]
    if share_configs:
        shared += [vars(each)["config"] for each in module.modules() if hasattr(vars(each).get("config"), "model_type")]
    return copy.deepcopy(module, {id(each): each for each in shared})


def repeated_layers(module: nn.Module, prefix: str = "") -> Iterator[str]:
    """The outermost blocks with matrices that are listed, or that have a sibling of their class."""
    classes = Counter(map(type, module.children()))
    for name, child in module.named_children():
        is_listed = isinstance(module, nn.ModuleList) or (
            isinstance(module, nn.Sequential | nn.ModuleDict) and classes[type(child)] > 1
        )
        is_block = not isinstance(child, nn.ModuleList | nn.ModuleDict) and any(True for _ in child.children())
        if is_listed and is_block and any(parameter.ndim > 1 for parameter in child.parameters()):
            yield join(prefix, name)
        else:
            yield from repeated_layers(child, join(prefix, name))


def list_weights(module: nn.Module) -> dict[str, Weight]:
    layers = [module.get_submodule(name) for name in repeated_layers(module)] or [module]
    counted = {id(parameter) for layer in layers for parameter in layer.parameters() if parameter.ndim > 1}
    first_names: dict[int, str] = {}
    weights = {}
    for name, tensor in named_tensors(module):
        tied_to = first_names.get(id(tensor))
        weights[name] = Weight(tuple(tensor.shape), tensor.itemsize, id(tensor) in counted and not tied_to, tied_to)
        first_names.setdefault(id(tensor), name)
    return weights
