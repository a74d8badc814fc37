"""Matching a checkpoint's tensors to a spec. Every tensor on either side must be accounted for."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace

from shardwise.checkpoint.latent_halves import halved, name_of_whole, planned_whole
from shardwise.checkpoint.names import STALE_BUFFER, WRAPPER, mtp_tensors, some_of
from shardwise.checkpoint.wrapped import unwrapped_name
from shardwise.errors import ShardwiseError
from shardwise.logger import warn
from shardwise.models.shard_plan import plan_decoder
from shardwise.models.spec import ModelSpec
from shardwise.models.stacks import Stack
from shardwise.quantization.stacks import QuantizedStack
from shardwise.quantization.tensors import QuantizedTensor
from shardwise.sharding.tensor_plan import TensorPlan
from shardwise.tensors.dtypes import STORAGE
from shardwise.tensors.sources import ListedTensor, same_values, whole
from shardwise.tensors.stored import StoredTensor


def match_checkpoint(
    spec: ModelSpec, catalog: dict[str, ListedTensor], dropped: Collection[str] = (), is_strict: bool = False
) -> tuple[ModelSpec, dict[str, ListedTensor]]:
    """The tensors under the spec's names. `dropped` are those that the user configured away."""
    found: dict[str, ListedTensor] = {}
    stacks, of_drafts = spec.stacks, set(mtp_tensors(catalog))
    catalog = {name: tensor for name, tensor in catalog.items() if name not in of_drafts}
    held = plan_decoder(spec, [1]).tensors
    wanted = planned_whole(held)
    for stored_name, stored in catalog.items():
        ours = our_name(spec, stored_name)
        for name, tensor in _unstacked(ours, stored, stacks.get(ours), wanted):
            if name in found and not same_values(found[name], tensor):
                raise ShardwiseError(f"{tensor.path} holds {name} twice, under two spellings. Remove one.")
            found[name] = tensor
    if spec.tied:
        spec = _settle_tie(spec, found)
        wanted = wanted if spec.tied else planned_whole(plan_decoder(spec, [1]).tensors)
    if missing := [name for name in wanted if name not in found]:
        instead = f" It holds {some_of(list(catalog))}." if len(missing) == len(wanted) and catalog else ""
        raise ShardwiseError(f"The checkpoint lacks {some_of(missing)}, which its config calls for.{instead}")
    transposed = spec.transposed_weights
    for name, planned in wanted.items():
        tensor = found[name]
        is_quantized = isinstance(tensor, QuantizedTensor)
        if tensor.dtype not in STORAGE and not is_quantized:
            raise ShardwiseError(f"{name} in {tensor.path} has the dtype {tensor.dtype}, which is not supported.")
        if tensor.shape != planned.shape[:: -1 if is_quantized and name in transposed else 1]:
            raise ShardwiseError(
                f"{name} in {tensor.path} has the shape {list(tensor.shape)}, "
                f"but the config calls for {list(planned.shape)}."
            )
    known = {*wanted, *spec.unused, *map(name_of_whole, dropped)}
    known |= {name for name in found.keys() - known if is_idle_bias(name, found) or 0 in found[name].shape}
    extra = [name for name in found if name not in known and not STALE_BUFFER.search(name)]
    layers = our_name(spec, spec.layers[0].name).rpartition(".")[0] + "."
    is_strict = is_strict or any(found[name].path.suffix.lower() == ".gguf" for name in extra)
    if suspect := [name for name in extra if is_strict or name.startswith(layers)]:
        raise ShardwiseError(
            f"The checkpoint holds {some_of(suspect)}, for which its config has no place. Running without "
            "that could give wrong answers. Correct config.json or config_overrides, or remove the tensors."
        )
    if extra:  # another task's head, such as TRL's value head
        stored_names = [name for name in catalog if our_name(spec, name) in extra]
        warn(f"The model does not use {some_of(stored_names)} of the checkpoint.")
    return spec, halved({name: found[name] for name in wanted}, held)


def is_idle_bias(name: str, found: dict[str, ListedTensor]) -> bool:
    """AutoGPTQ gave every quantized linear a bias, of zeros if it had none."""
    bias, weight = found[name], found.get(name.removesuffix("bias") + "weight")
    return isinstance(weight, QuantizedTensor) and bias.dtype in STORAGE and not bias.read(whole(bias.shape)).any()


def our_name(spec: ModelSpec, name: str) -> str:
    name = unwrapped_name(WRAPPER.sub("", name))
    for theirs, ours in spec.renames:
        name = name.replace(theirs, ours)
    head = spec.head.weight.removesuffix("weight")
    return name if name.startswith((spec.prefix, head)) else spec.prefix + name


def _unstacked(
    name: str, tensor: ListedTensor, stack: Stack | None, planned: Mapping[str, TensorPlan]
) -> Iterator[tuple[str, ListedTensor]]:
    """transformers keeps all the experts of a layer in a few tensors, and may save them that way."""
    if not stack or not (
        isinstance(tensor, QuantizedStack) or (isinstance(tensor, StoredTensor) and tensor.dtype in STORAGE)
    ):
        yield name, tensor
        return
    shape = (len(stack.names), *stack.expert_shape(planned[stack.names[0][0]].shape))
    is_swapped = stack.layout.either_way and tensor.shape != shape
    if tensor.shape != ((shape[0], *shape[:0:-1]) if is_swapped else shape):
        raise ShardwiseError(
            f"{name} in {tensor.path} has the shape {list(tensor.shape)}, "
            f"but the config has {shape[0]} experts of the shape {list(shape[1:])}."
        )
    transposed = stack.layout.transposed != is_swapped
    for part in stack.parts(tensor.shape[2 if transposed else 1], transposed):
        yield part.name, tensor.part(part.expert, part.rows, transposed)


def _settle_tie(spec: ModelSpec, found: dict[str, ListedTensor]) -> ModelSpec:
    """A tied table may be saved under either name or both. If the two differ, transformers unties them."""
    head = found.get(spec.head.weight)
    if head and not same_values(found.setdefault(spec.embedding, head), head):
        warn(f"The config ties {spec.head.weight} to the embedding, but they differ. Both are used.")
        return replace(spec, tied=False)
    found.pop(spec.head.weight, None)
    return spec
