"""Matching a checkpoint's tensors to a description. Every tensor on either side must be accounted for."""

from collections.abc import Collection, Iterator
from dataclasses import replace

from shardwise.checkpoint.adapters.base_model import ExpertPart
from shardwise.checkpoint.names import STALE_BUFFER, WRAPPER, some_of
from shardwise.errors import ShardwiseError, warn
from shardwise.models.shard_plan import plan_decoder
from shardwise.models.spec import ModelSpec
from shardwise.quantization.tensors import QuantizedTensor
from shardwise.tensors.dtypes import STORAGE
from shardwise.tensors.sources import ListedTensor, StoredTensor, same_values, whole


def match_checkpoint(
    description: ModelSpec, catalog: dict[str, ListedTensor], dropped: Collection[str] = (), is_strict: bool = False
) -> tuple[ModelSpec, dict[str, ListedTensor]]:
    """The tensors under the description's names. `dropped` are those that the user configured away."""
    found: dict[str, ListedTensor] = {}
    for stored_name, stored in catalog.items():
        for name, tensor in _unstack_experts(description, our_name(description, stored_name), stored):
            if name in found and not same_values(found[name], tensor):
                raise ShardwiseError(f"{tensor.path} holds {name} twice, under two spellings. Remove one.")
            found[name] = tensor
    if description.tied:
        description = _settle_tie(description, found)
    wanted = plan_decoder(description, [1]).tensors
    if missing := [name for name in wanted if name not in found]:
        instead = f" It holds {some_of(list(catalog))}." if len(missing) == len(wanted) and catalog else ""
        raise ShardwiseError(f"The checkpoint lacks {some_of(missing)}, which its config calls for.{instead}")
    transposed = description.transposed_weights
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
    known = {*wanted, *description.unused, *dropped}
    known |= {name for name in found.keys() - known if _is_idle_bias(name, found)}
    extra = [name for name in found if name not in known and not STALE_BUFFER.search(name)]
    layers = description.layers[0].name.rpartition(".")[0] + "."
    is_strict = is_strict or any(found[name].path.suffix.lower() == ".gguf" for name in extra)
    if suspect := [name for name in extra if is_strict or name.startswith(layers)]:
        raise ShardwiseError(
            f"The checkpoint holds {some_of(suspect)}, for which its config has no place. Running without "
            "that could give wrong answers. Correct config.json or config_overrides, or remove the tensors."
        )
    if extra:  # another task's head, such as TRL's value head
        stored_names = [name for name in catalog if our_name(description, name) in extra]
        warn(f"The model does not use {some_of(stored_names)} of the checkpoint.")
    return description, {name: found[name] for name in wanted}


def _is_idle_bias(name: str, found: dict[str, ListedTensor]) -> bool:
    """AutoGPTQ gave every quantized linear a bias, of zeros if it had none."""
    bias, weight = found[name], found.get(name.removesuffix("bias") + "weight")
    return isinstance(weight, QuantizedTensor) and bias.dtype in STORAGE and not bias.read(whole(bias.shape)).any()


def our_name(description: ModelSpec, name: str) -> str:
    name = WRAPPER.sub("", name)
    for theirs, ours in description.renames:
        name = name.replace(theirs, ours)
    head = description.head.weight.removesuffix("weight")
    return name if name.startswith((description.prefix, head)) else description.prefix + name


def _unstack_experts(description: ModelSpec, name: str, tensor: ListedTensor) -> Iterator[tuple[str, ListedTensor]]:
    """transformers keeps all the experts of a layer in two tensors, and may save them that way."""
    is_stack = len(tensor.shape) == 3 and name.endswith((".gate_up_proj", ".down_proj")) and tensor.dtype in STORAGE
    if not is_stack or not isinstance(tensor, StoredTensor):
        yield name, tensor
        return
    for part, expert, rows in expert_parts(description, name, *tensor.shape[:2]):
        yield part, tensor.part(expert, rows)


def expert_parts(description: ModelSpec, stack: str, count: int, rows: int) -> Iterator[ExpertPart]:
    (experts, _, kind), (gate, up, down) = stack.rpartition("."), description.expert_names
    parts = {down: range(rows)} if kind == "down_proj" else {gate: range(rows // 2), up: range(rows // 2, rows)}
    for index in range(count):
        for part, part_rows in parts.items():
            yield ExpertPart(f"{experts}.{index}.{part}.weight", index, part_rows)


def _settle_tie(description: ModelSpec, found: dict[str, ListedTensor]) -> ModelSpec:
    """A tied table may be saved under either name or both. If the two differ, transformers unties them."""
    head = found.get(description.head.weight)
    if head and not same_values(found.setdefault(description.embedding, head), head):
        warn(f"The config ties {description.head.weight} to the embedding, but they differ. Both are used.")
        return replace(description, tied=False)
    found.pop(description.head.weight, None)
    return description
