"""Any adapter but a plain LoRA. PEFT puts it on a model without weights, and each adapted layer is then merged.

The usual layers become views that the ranks read a slice at a time. PEFT merges any other here, one at a time.
"""

import math
import warnings
from operator import attrgetter
from typing import Any

import peft
import torch
from peft.tuners import lora
from peft.tuners.trainable_tokens import TrainableTokensLayer
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from shardwise.checkpoint.adapters.base_model import Adaptable
from shardwise.checkpoint.adapters.files import Adapter, LoraUpdate, plain_name
from shardwise.checkpoint.adapters.merged import MergedMatrix, MergedStack, Renormalized, WithRows, with_lora
from shardwise.checkpoint.adapters.peft_config import read_config
from shardwise.checkpoint.adapters.settings import MERGE_IT, OTHER_MODEL
from shardwise.checkpoint.names import some_of
from shardwise.errors import ShardwiseError, explained
from shardwise.quantization.stacks import QuantizedStack
from shardwise.quantization.tensors import QuantizedTensor
from shardwise.tensors.sources import TensorSource, whole
from shardwise.tensors.stored import StoredTensor
from shardwise.tensors.torch_arrays import read_tensor, to_array

_NAME = "default"  # PEFT's for the adapter
_TOLERANCE = 1e-3


def merged_by_peft(adapter: Adapter, model: Adaptable) -> dict[str, TensorSource]:
    """The tensors that change. `model` has the adapter's whole tensors already."""
    config = read_config(adapter.config, adapter.name)
    start = str(getattr(config, "init_lora_weights", ""))
    if takes_from_base := start.lower() in ("pissa", "olora"):  # done later, when a layer has its weights
        config.init_lora_weights = True
    with (
        explained(f"PEFT cannot merge the adapter {adapter.name}"),
        warnings.catch_warnings(action="ignore"),
        torch.random.fork_rng(devices=[]),
        torch.device("cpu"),
        torch.no_grad(),
    ):
        torch.default_generator.manual_seed(0)  # every process must come to the same weights
        merger = _Merger(adapter, model, start if takes_from_base else None)
        layers = [each for each in merger.load(config).named_modules() if isinstance(each[1], BaseTunerLayer)]
        for path, layer in reversed(layers):  # one that wraps another comes after it
            if not model.is_elsewhere(name := plain_name(f"{path}.")):
                merger.merge(name.removesuffix("."), layer)
    return {name: each for name, each in merger.tensors.items() if each is not model.tensors.get(name)}


class _Absent(nn.Parameter):
    """Takes no memory, and spoils whatever is computed from it."""

    @staticmethod
    def of(shape: Any) -> "_Absent":
        return _Absent(torch.full((), math.nan, dtype=torch.float32).expand(tuple(shape)), requires_grad=False)

    def __deepcopy__(self, memo: Any) -> "_Absent":
        return _Absent.of(self.shape)


class _Merger:
    def __init__(self, adapter: Adapter, model: Adaptable, start: str | None) -> None:
        self._adapter, self._model, self._start = adapter, model, start
        self.tensors = dict(model.tensors)
        self._files: dict[object, tuple[Tensor, StoredTensor]] = {}  # holds each tensor, so that its address stays

    def load(self, config: Any) -> Any:
        module = self._model.build_module()
        if self._model.vocabulary and self._model.vocabulary != module.get_input_embeddings().weight.shape[0]:
            module.resize_token_embeddings(self._model.vocabulary, mean_resizing=False)
        absent = {id(each): _Absent.of(each.shape) for each in module.parameters()}
        for each in module.modules():
            each._parameters.update({name: absent[id(old)] for name, old in each.named_parameters(recurse=False)})
        adapted = peft.PeftModel(module, config, low_cpu_mem_usage=True).eval()
        if any(any(each.stride()) for each in absent.values()):
            raise ShardwiseError(f"The adapter {self._adapter.name} changes the weights as it is loaded. {MERGE_IT}")
        state = {
            name: _Absent.of(stored.shape).data if self._model.has(plain_name(name)) else self._read(stored)
            for name, stored in self._adapter.tensors.items()
        }
        loaded: Any = peft.set_peft_model_state_dict(adapted, state, low_cpu_mem_usage=True)
        prefix = f"The adapter {self._adapter.name}"
        unknown = [name for name in map(plain_name, loaded.unexpected_keys) if not self._model.has(name)]
        unknown = [name for name in unknown if not self._model.is_elsewhere(name)]
        if getattr(config, "trainable_token_indices", None):  # saved tables bring copies of those rows along
            unknown = [name for name in unknown if ".trainable_tokens_" not in name]
        if unknown:
            raise ShardwiseError(f"{prefix} holds {some_of(unknown)}, which the model lacks. {OTHER_MODEL}")
        if missing := [plain_name(name) for name, each in adapted.named_parameters() if each.is_meta]:
            raise ShardwiseError(f"{prefix} has nothing for {some_of(missing)}, which its settings call for.")
        return adapted

    def merge(self, path: str, layer: Any) -> None:
        variants = [type(each).__name__ for each in getattr(layer, "lora_variant", {}).values()]
        is_dora = variants == ["DoraLinearVariant"] and isinstance(layer.get_base_layer(), nn.Linear)
        if isinstance(layer, TrainableTokensLayer):
            self._replace_rows(self._model.our_name(f"{path}.weight"), layer)
        elif type(layer) is lora.ParamWrapper and not self._start:
            self._add_to_parameter(self._model.our_name(f"{path}.{layer.parameter_name}"), layer)
        elif type(layer) in (lora.Linear, lora.Embedding) and (is_dora or not variants) and not self._start:
            self._add_lora(path, layer)
        else:
            self._merge_whole(path, layer)

    def _replace_rows(self, name: str, layer: Any) -> None:
        rows = self._stored(layer.trainable_tokens_delta[_NAME])
        self.tensors[name] = WithRows(self.tensors[name], tuple(layer.token_indices[_NAME]), rows)

    def _add_lora(self, path: str, layer: Any) -> None:
        if is_of_table := isinstance(layer, lora.Embedding):
            a, b, bias = layer.lora_embedding_A[_NAME], layer.lora_embedding_B[_NAME], None
        else:
            a, b, bias = layer.lora_A[_NAME].weight, layer.lora_B[_NAME].weight, layer.lora_B[_NAME].bias
        update = LoraUpdate(self._stored(a), self._stored(b), None if bias is None else self._stored(bias), is_of_table)
        weight, bias_name = (self._model.our_name(f"{path}.{name}") for name in ("weight", "bias"))
        is_linear = isinstance(layer.get_base_layer(), nn.Linear)
        self.tensors |= with_lora(self.tensors, weight, bias_name, update, layer.scaling[_NAME], is_linear)
        if layer.use_dora[_NAME]:
            lengths = self._stored(layer.lora_magnitude_vector[_NAME].weight)
            self.tensors[weight] = Renormalized(self.tensors[weight], lengths)

    def _add_to_parameter(self, name: str, layer: Any) -> None:
        a, b, scale = layer.lora_A[_NAME].weight, layer.lora_B[_NAME].weight, layer.scaling[_NAME]
        if layer.get_param().ndim == 2:
            self.tensors[name] = MergedMatrix(self.tensors[name], self._stored(b), self._stored(a), scale)
            return
        left, right = (self._stored(each) for each in layer.get_delta_factors(_NAME)[:2])
        if name in self.tensors:
            self.tensors[name] = MergedStack(self.tensors[name], left, right, scale)
            return
        for part, expert, rows, transposed in self._model.stacks[name]:
            by_output, by_input = (right, left) if transposed else (left, right)
            factors = by_output.part(expert, rows, transposed), by_input.part(expert, range(right.shape[1]), transposed)
            self.tensors[part] = MergedMatrix(self.tensors[part], *factors, scale)

    def _merge_whole(self, path: str, layer: Any) -> None:
        base = layer.get_base_layer()
        names = {own: self._model.our_name(f"{path}.{own}") for own, _ in base.named_parameters(recurse=False)}
        for own, name in names.items():
            setattr(base, own, nn.Parameter(_whole(self.tensors[name]), requires_grad=False))
        if self._start:
            self._take_start_from_base(layer)
        is_linear = isinstance(base, nn.Linear | Conv1D)
        inputs = torch.randn(1, 4, base.weight.shape[isinstance(base, nn.Linear)]) if is_linear else None
        expected: Any = layer(inputs) if is_linear else None
        layer.merge()
        merged = layer.get_base_layer()
        values = {name: attrgetter(own)(merged).detach() for own, name in names.items()}
        differs = is_linear and not (merged(inputs) - expected).norm() <= _TOLERANCE * expected.norm()
        gained = {own for own, _ in merged.named_parameters(recurse=False)} - names.keys()
        if differs or gained or not values or not all(each.isfinite().all() for each in values.values()):
            raise ShardwiseError(
                f"Merged into {path}, the adapter {self._adapter.name} gives other results. Run it in PEFT."
            )
        for name, each in values.items():
            self.tensors[name] = self._adapter.scratch.store(to_array(each.float()), self._model.dtype)
        for own, name in names.items():
            setattr(base, own, _Absent.of(self.tensors[name].shape))

    def _take_start_from_base(self, layer: Any) -> None:
        """PiSSA and OLoRA begin with a part of the weight, which the base then lacks."""
        if not isinstance(layer.get_base_layer(), nn.Linear | Conv1D) or hasattr(layer, "parameter_name"):
            raise ShardwiseError(f"With init_lora_weights={self._start!r}, only linears can be merged. {MERGE_IT}")
        trained = [(each[_NAME].weight, each[_NAME].weight.data) for each in (layer.lora_A, layer.lora_B)]
        if self._start == "pissa":
            layer.pissa_init(_NAME, self._start)
        else:
            layer.olora_init(_NAME)
        for parameter, values in trained:
            parameter.data = values

    def _read(self, stored: StoredTensor) -> Tensor:
        tensor = _whole(stored)
        self._files[_address(tensor)] = tensor, stored
        return tensor

    def _stored(self, tensor: Tensor) -> StoredTensor:
        """In the adapter's own file, unless PEFT has rearranged it."""
        if _address(tensor) not in self._files:
            self._files[_address(tensor)] = tensor, self._adapter.scratch.store(to_array(tensor.float()), "float32")
        return self._files[_address(tensor)][1]


def _whole(source: TensorSource) -> Tensor:
    stored = "float32" if isinstance(source, QuantizedTensor | QuantizedStack) else getattr(source, "dtype", "float32")
    return read_tensor(source, whole(source.shape), torch.float32 if "float" in stored else getattr(torch, stored))


def _address(tensor: Tensor) -> object:
    return tensor.data_ptr(), tensor.shape, tensor.stride()
