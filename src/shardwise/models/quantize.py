"""Which of a decoder's matrices are quantized, and how."""

from collections.abc import Mapping, Sequence

from shardwise.models.shard_plan import DecoderPlan
from shardwise.models.spec import ModelSpec
from shardwise.quantization.codes import QuantFormat
from shardwise.quantization.input_scales import InputScales
from shardwise.quantization.random_matrices import rounded_from_pools
from shardwise.quantization.schemes import check_scheme, head_format, layer_format, table_format
from shardwise.quantization.tensors import QuantizedTensor, RoundedTensor
from shardwise.tensors.sources import TensorSource
from shardwise.tensors.views import Transposed


def formats_of(spec: ModelSpec, tensors: Mapping[str, TensorSource], scheme: str | None) -> dict[str, QuantFormat]:
    """Those that the checkpoint has, and with a `scheme`, those that loading gives to the other matrices."""
    stored = {name: each.quant_format for name, each in tensors.items() if isinstance(each, QuantizedTensor)}
    if scheme is None:
        return stored
    layers = [linear.weight for linear in spec.layer_linears]
    check_scheme(scheme, {stored[name].kind for name in layers if name in stored})
    formats = {name: layer_format(scheme, name, spec.hidden) for name in layers}
    formats |= {name: formats[names[0]] for names in _multiplied_together(spec) for name in names}
    formats |= dict.fromkeys(spec.token_tables, table_format(scheme))
    formats[spec.head_weight] = head_format(scheme, _head_norm(spec) is not None)
    return {name: each for name, each in formats.items() if name not in spec.borrowed} | stored


def quantized(
    spec: ModelSpec, tensors: Mapping[str, TensorSource], quant_formats: Mapping[str, QuantFormat]
) -> dict[str, TensorSource]:
    transposed = spec.transposed_weights
    matrices = {
        name: Transposed(tensors[name], 0, 1) if name in transposed else tensors[name]
        for name in quant_formats
        if not isinstance(tensors[name], QuantizedTensor)
    }
    scaled = {name: each for name, each in matrices.items() if quant_formats[name].has_input_scales}
    scales = {name: InputScales.of_weights([each]) for name, each in scaled.items()}
    for names in _multiplied_together(spec):
        if scaled.keys() >= set(names):
            scales |= dict.fromkeys(names, InputScales.of_weights([scaled[name] for name in names]))
    if spec.head_weight in scaled and (norm := _head_norm(spec)):
        scales[spec.head_weight] = InputScales.of_norm(tensors[norm[0]], norm[1])
    rounded = {name: RoundedTensor(each, quant_formats[name].kind, scales.get(name)) for name, each in matrices.items()}
    return dict(tensors) | rounded | rounded_from_pools(rounded)


def shapes_read(spec: ModelSpec, plan: DecoderPlan) -> dict[str, tuple[int, ...]]:
    """A stage's own tensors, and the norm that a tied embedding is rounded by, which is the last stage's."""
    shapes = {name: each.shape for name, each in plan.tensors.items()}
    norm = _head_norm(spec)
    return shapes | {norm[0]: (spec.hidden,)} if norm and spec.tied and spec.head_weight in shapes else shapes


def _multiplied_together(spec: ModelSpec) -> list[Sequence[str]]:
    """An expert's gate and up projections, which transformers holds as one matrix."""
    linears = {linear.weight for linear in spec.layer_linears}  # a stack may hold their biases
    return [names for stack in spec.stacks.values() for names in stack.names if len(names) > 1 and names[0] in linears]


def _head_norm(spec: ModelSpec) -> tuple[str, float] | None:
    """The weight of the norm whose result the output head takes, and its offset."""
    norm = spec.final_norm
    return (norm.weight, norm.weight_offset) if norm and norm.weight and not spec.narrow_embedding else None
