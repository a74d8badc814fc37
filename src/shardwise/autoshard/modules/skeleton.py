"""A module without its weights, and turning it into one rank's part."""

import io
import pickle
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from shardwise.autoshard.modules.code import CodeSnapshot, Expected
from shardwise.autoshard.modules.code_pickler import CodePickler
from shardwise.autoshard.modules.experts import plug_in_experts
from shardwise.autoshard.modules.frozen_weight import FrozenWeight
from shardwise.autoshard.modules.held_matrices import HeldMatrices, MatrixReader
from shardwise.autoshard.modules.held_weight import HeldWeight
from shardwise.autoshard.modules.matrices import MatrixUse, choose_formats, find_matrices
from shardwise.autoshard.modules.outliers import norms_before
from shardwise.autoshard.modules.torch_encoder import without_nested_tensors
from shardwise.backends.tensor_kernels import TensorKernels
from shardwise.errors import InvalidArgument, explained
from shardwise.global_tensor.slicing import select
from shardwise.nn import onednn
from shardwise.nn.float32_matmul import widen_products
from shardwise.nn.wiring import Defer, Reduce, wire
from shardwise.sharding.module_plan import ModulePlan
from shardwise.sharding.ranges import Ranges
from shardwise.sharding.regions import Quantization
from shardwise.tensors.dtypes import MODEL_DTYPES, STORAGE, Array, dtype_name
from shardwise.tensors.module_tree import (
    copy_structure,
    is_transformers,
    like,
    missing,
    move_plain_tensors,
    named_tensors,
    replace_tensors,
    set_config_dtype,
)
from shardwise.tensors.sources import TensorSource
from shardwise.tensors.torch_arrays import read_tensor, to_array

_LEAST_HELD = 2**16  # weights; torch is done with fewer before the kernels have been called
_MODEL_DTYPES = "_shardwise_model_dtypes"  # an attribute of a module that has widened tensors
Narrow = Callable[[str, tuple[Ranges, ...]], tuple[Ranges, ...] | None]


@dataclass(frozen=True)
class InCaller:
    """A tensor of a module in memory. Pickled, it leaves the values behind, and a rank asks for its slices."""

    shape: tuple[int, ...]
    tensor: Tensor | None = None

    def read(self, selection: Sequence[Ranges]) -> Array:
        assert self.tensor is not None
        return to_array(select(self.tensor.detach(), selection))

    def __reduce__(self) -> Any:
        return InCaller, (self.shape,)


@dataclass
class Skeleton:
    module: Any
    sources: dict[str, TensorSource]  # for its meta tensors
    quantized: dict[str, Quantization] = field(default_factory=dict)
    untrained: list[str] = field(default_factory=list)  # the tensors of a new head
    in_training: list[str] = field(default_factory=list)  # the modules that were, when the user gave them
    expected: Expected | None = None  # on a rank

    def __post_init__(self) -> None:
        for each in self.module.eval().modules():
            if hasattr(vars(each).get("config"), "_experts_implementation"):
                each.config._experts_implementation = "eager"  # the fused kinds need aligned widths
            if isinstance(each, nn.TransformerEncoder):
                without_nested_tensors(each)
            _remove_capturing_hooks(each)

    @staticmethod
    def of(module: nn.Module, dtype: str, quantize: str | None = None) -> "Skeleton":
        """Leaves `module` as it is."""
        if any(isinstance(each, torch.jit.ScriptModule) for each in module.modules()):
            raise InvalidArgument("A TorchScript module cannot be split. Give the Python module that it was made from.")
        sources: dict[str, TensorSource] = {}

        def empty(name: str, tensor: Tensor) -> Tensor:
            if nn.parameter.is_lazy(tensor):
                raise InvalidArgument(f"{name} has no shape yet. Run the module once first.")
            wanted = getattr(torch, dtype) if dtype != "auto" and tensor.is_floating_point() else tensor.dtype
            if not isinstance(tensor, nn.Parameter) or dtype_name(tensor.dtype) not in STORAGE:
                return like(tensor, tensor.detach().to("meta" if tensor.is_meta else "cpu", wanted, copy=True))
            sources[name] = InCaller(tuple(tensor.shape), tensor)
            return like(tensor, torch.empty(tensor.shape, dtype=wanted, device="meta"))

        with explained(f"{type(module).__name__} cannot be copied", InvalidArgument):
            copied = replace_tensors(copy_structure(module, share_configs=False), empty)
        move_plain_tensors(copied, "cpu")
        in_training = [path for path, each in module.named_modules() if each.training]
        return Skeleton(copied, sources, choose_formats(copied, quantize), in_training=in_training)

    def fill(
        self,
        plan: ModulePlan,
        rank: int,
        device: str,
        reduce: Reduce,
        count_read: Callable[[int], None],
        defer: Defer | None = None,
        narrow: Narrow = lambda _name, selection: selection,
        kernels: TensorKernels | None = None,
        in_engine: bool = False,
        dense: Collection[torch.dtype] = (),
        trains: bool = False,
    ) -> Any:
        """Uses up the skeleton. `narrow` says what to read of the plan's slice, or None for nothing.

        `kernels` hold its matrices, and multiply by them. `in_engine`, its code runs in their `activation_dtype`.
        Elsewhere they hold only the quantized ones, and the large ones whose dtype is in `dense`.
        If it `trains`, gradients flow through those.
        """
        reader = kernels and MatrixReader(kernels, torch.empty(0, device=device).device, in_engine, count_read)
        held = self._to_hold(in_engine, dense) if kernels else {}
        assert held.keys() >= self.quantized.keys(), "quantized weights need kernels"
        widens = kernels is not None and in_engine and kernels.activation_dtype == torch.float32
        rounds_inputs = kernels is not None and getattr(kernels.backend, "rounds_inputs", False)
        norms = norms_before(self.module) if rounds_inputs and not in_engine else {}
        parts: dict[str, Tensor] = {}
        widened: dict[str, torch.dtype] = {}
        for name, tensor in named_tensors(self.module):
            dtype = torch.float32 if widens and _is_16_bit(tensor) else tensor.dtype
            if dtype != tensor.dtype:
                widened[name] = tensor.dtype
            if plan.weights[name].tied_to:
                continue
            selection, split = narrow(name, plan.tensor(name).selection(rank)), plan.splits.get(name)
            if selection is None:
                parts[name] = like(tensor, missing(plan.tensor(name).local_shape(rank), dtype, device))
            elif rank and split and split.style == "once":
                parts[name] = like(tensor, torch.zeros_like(tensor, dtype=dtype, device=device))
            elif reader and name in held:
                source = self.sources.pop(name) if tensor.is_meta else InCaller(tuple(tensor.shape), tensor)
                kind = self.quantized[name].kind if name in self.quantized else None
                norm = parts.get(norms.get(name, ""))
                matrices = HeldMatrices(reader, source, selection, held[name], kind, (tensor.dtype, dtype), norm)
                parts[name] = FrozenWeight.parameter(matrices, name) if trains else HeldWeight(matrices, held[name])
            elif tensor.is_meta:
                values = read_tensor(self.sources.pop(name), selection, tensor.dtype, device, count_read)
                parts[name] = like(tensor, values.to(dtype))
            else:
                parts[name] = like(tensor, select(tensor.detach(), selection).to(device, dtype, copy=True).contiguous())
        modules = dict(replace_tensors(self.module, lambda name, _: parts[name]).named_modules())
        move_plain_tensors(self.module, device)
        if widened:
            vars(self.module)[_MODEL_DTYPES] = widened
            _widen_the_rest(self.module)
        if kernels:
            plug_in_experts(self.module.requires_grad_(False))
        if device == "cpu" and not in_engine and onednn.is_faster_here():
            onednn.reroute_linears(self.module)
        if device == "cpu":
            widen_products(*{each.dtype for each in parts.values()})
        for region in plan.regions.values():
            wire(modules, region, plan.weights, rank, reduce, defer)
        refuse_attentions(self.module, plan)
        return self.module

    def _to_hold(self, in_engine: bool, dense: Collection[torch.dtype]) -> dict[str, bool]:
        """The weights that go to the kernels, and whether each has its inputs before its outputs."""
        tensors = dict(named_tensors(self.module))

        def is_wanted(tensor: Tensor, use: MatrixUse) -> bool:
            if in_engine:
                return dtype_name(tensor.dtype) in MODEL_DTYPES
            return tensor.dtype in dense and tensor.numel() >= _LEAST_HELD and use.role != "table"

        uses = find_matrices(self.module).items()
        return {
            name: use.is_transposed for name, use in uses if name in self.quantized or is_wanted(tensors[name], use)
        }

    @cached_property
    def code(self) -> CodeSnapshot:
        return CodeSnapshot(self.module)

    def pickled(self) -> bytes:
        """Classes from a script or a notebook travel by value."""
        file = io.BytesIO()
        with explained(f"{type(self.module).__name__} cannot be sent to the ranks", InvalidArgument):
            pickle.dump(sys.path, file)  # transformers extends it for a model's own code
            _Pickler(file).dump(replace(self, expected=self.code.expected()))
        return file.getvalue()

    @staticmethod
    def unpickled(data: bytes) -> "Skeleton":
        file = io.BytesIO(data)
        sys.path += [path for path in pickle.load(file) if path not in sys.path]
        skeleton: Skeleton = pickle.load(file)
        assert skeleton.expected is not None
        skeleton.expected.adopt()
        for each in skeleton.module.modules():
            register_recorders(each)
        return skeleton


def model_dtypes(module: nn.Module) -> Mapping[str, torch.dtype]:
    """Of the tensors that `fill` has widened."""
    dtypes: Mapping[str, torch.dtype] = vars(module).get(_MODEL_DTYPES, {})
    return dtypes


def weight_bytes(module: nn.Module, withheld: Collection[str] = ()) -> int:
    dtypes = model_dtypes(module)
    return sum(
        each.nbytes if isinstance(each, HeldWeight) else each.numel() * dtypes.get(name, each.dtype).itemsize
        for name, each in (*module.named_parameters(), *module.named_buffers())
        if name not in withheld
    )


def _is_16_bit(tensor: Tensor) -> bool:
    return tensor.dtype in (torch.bfloat16, torch.float16)


def _widen_the_rest(module: Any) -> None:
    """Tensors that are ordinary attributes, and the dtype that its code may read from a config."""
    for each in module.modules():
        plain = {name: value for name, value in vars(each).items() if type(value) is Tensor and _is_16_bit(value)}
        vars(each).update({name: value.float() for name, value in plain.items()})
        if is_transformers(each):
            set_config_dtype(each.config, torch.float32)


def refuse_attentions(model: nn.Module, plan: ModulePlan) -> None:
    if any(region.styled("row") for region in plan.regions.values()):
        for each in model.modules():
            if hasattr(each, "can_generate"):
                each.register_forward_pre_hook(_refuse_attentions, with_kwargs=True)


def _refuse_attentions(module: Any, _args: Any, kwargs: Mapping[str, Any]) -> None:
    asked = kwargs.get("output_attentions")
    if asked or (asked is None and getattr(module.config, "output_attentions", False)):
        raise InvalidArgument(
            "output_attentions is not supported on a split model, since each rank has only its own heads. "
            "Use tp=1, or a plan without the attention regions."
        )


def is_capturing_hook(hook: object) -> bool:
    """transformers adds those at the first output_hidden_states."""
    return getattr(hook, "__name__", "") == "output_capturing_hook"


def _remove_capturing_hooks(module: nn.Module) -> None:
    """They cannot be pickled, and transformers adds them again."""
    vars(module).pop("_output_capturing_hooks_installed", None)
    for key, hook in list(module._forward_hooks.items()):
        if is_capturing_hook(hook):
            del module._forward_hooks[key]


def register_recorders(model: Any) -> None:
    """As its constructor does, which unpickling skips. Without this, output_hidden_states gives nothing."""
    if not hasattr(model, "_can_record_outputs") or not hasattr(model, "can_generate"):
        return
    registry = sys.modules["transformers.modeling_utils"]._CAN_RECORD_REGISTRY
    registry[str(type(model)) if type(registry) is dict else model] = model._can_record_outputs


class _Pickler(CodePickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, nn.Module) and parametrize.is_parametrized(value):  # such as weight_norm; torch refuses
            return _parametrized, (type(value).__bases__[0], vars(value))
        return super().reducer_override(value)


def _parametrized(kind: Any, state: dict[str, Any]) -> Any:
    module = kind.__new__(kind)
    vars(module).update(state)
    parametrize._inject_new_class(module)
    for name in module.parametrizations:
        parametrize._inject_property(module, name)
    return module
