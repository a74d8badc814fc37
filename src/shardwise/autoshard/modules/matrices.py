"""Which of a module's weights a backend can hold, and which of those are quantized."""

from collections.abc import Iterator, Mapping
from typing import Any, Literal, NamedTuple

from torch import Tensor, nn

from shardwise.quantization.codes import QuantFormat
from shardwise.quantization.schemes import check_scheme, head_format, layer_format, table_format
from shardwise.sharding.regions import Quantization
from shardwise.tensors.dtypes import STORAGE, dtype_name
from shardwise.tensors.module_tree import is_conv1d, is_transformers, named_tensors

Role = Literal["linear", "router", "head", "table"]  # a "head" may be tied to a table


class MatrixUse(NamedTuple):
    role: Role
    is_transposed: bool = False  # its last axes are [inputs, outputs]


def find_matrices(module: nn.Module) -> dict[str, MatrixUse]:
    """Under every name of each."""
    uses: dict[int, MatrixUse] = {}
    for weight, use in _uses(module):
        if weight is not None and dtype_name(weight.dtype) in STORAGE:
            uses.setdefault(id(weight), use)
    return {name: uses[id(tensor)] for name, tensor in named_tensors(module) if id(tensor) in uses}


def choose_formats(
    module: nn.Module, scheme: str | None, stored: Mapping[str, QuantFormat] | None = None
) -> dict[str, Quantization]:
    """Those that the checkpoint has `stored`, and with a `scheme`, those that the decoder would give the others."""
    uses, stored = find_matrices(module), stored or {}
    check_scheme(scheme, {stored[name].kind for name, use in uses.items() if name in stored and use.role == "linear"})
    chosen, tensors = {}, dict(named_tensors(module))
    for name, use in uses.items():
        if (quant_format := stored.get(name)) is None and scheme and use.role != "router":
            inputs = tensors[name].shape[-2 if use.is_transposed else -1]
            of_vocabulary = head_format(scheme, knows_norm=False) if use.role == "head" else table_format(scheme)
            quant_format = layer_format(scheme, name, inputs) if use.role == "linear" else of_vocabulary
        if quant_format:
            chosen[name] = Quantization(quant_format.kind, quant_format.block_bytes, use.is_transposed)
    return chosen


def _uses(module: nn.Module) -> Iterator[tuple[Tensor | None, MatrixUse]]:
    """The first one of a weight counts."""
    tables = [each for each in module.modules() if isinstance(each, nn.Embedding) and each.max_norm is None]
    vocabularies = {each.num_embeddings for each in _input_embeddings(module)}
    of_tokens = [_matrix(each) for each in tables if each.num_embeddings in vocabularies]
    looked_up = {id(_matrix(each)) for each in tables}
    for parent in (nn.ModuleList([module]), *module.modules()):
        has_experts = any("expert" in name for name in parent._modules)
        for name, each in parent._modules.items():
            if each is not None and has_experts and (name == "gate" or "router" in name or name.endswith("_gate")):
                yield from ((_matrix(part), MatrixUse("router")) for part in each.modules() if _is_router(part))
    for each in module.modules():
        if is_conv1d(each):
            yield _matrix(each), MatrixUse("linear", is_transposed=True)
        elif isinstance(each, nn.Linear):
            is_head = id(_matrix(each)) in looked_up or each.out_features in vocabularies
            yield _matrix(each), MatrixUse("head" if is_head else "linear")
        elif "Experts" in type(each).__name__ or has_experts_interface(each):
            yield from _stacks(each)
    yield from ((each, MatrixUse("table")) for each in of_tokens)


def has_experts_interface(module: nn.Module) -> bool:
    return {"has_gate", "is_transposed", "config"} <= vars(module).keys() and "down_proj" in module._parameters


def _stacks(experts: Any) -> Iterator[tuple[Tensor, MatrixUse]]:
    stacks = {name: each for name, each in experts._parameters.items() if each is not None and each.ndim == 3}
    if has_experts_interface(experts):
        is_transposed = experts.is_transposed
    elif stacks.keys() == {"gate_up_proj", "down_proj"}:  # as in Llama 4
        is_transposed = stacks["gate_up_proj"].shape[2] == 2 * stacks["down_proj"].shape[1]
    elif stacks.keys() == {"weight"}:  # as in JetMoE
        is_transposed = False
    else:
        return
    for name in ("gate_up_proj", "up_proj", "down_proj", "weight"):
        if name in stacks:
            yield stacks[name], MatrixUse("linear", is_transposed)


def _is_router(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) or (not module._modules and "Router" in type(module).__name__)


def _matrix(module: nn.Module) -> Tensor | None:
    weight = module._parameters.get("weight")
    return weight if weight is not None and weight.ndim == 2 else None


def _input_embeddings(module: nn.Module) -> Iterator[nn.Embedding]:
    for model in filter(is_transformers, module.modules()):
        try:
            table = model.get_input_embeddings()  # type: ignore[operator]
        except (NotImplementedError, AttributeError):  # it takes no tokens
            continue
        if isinstance(table, nn.Embedding):
            yield table
