"""The decoder and most quantizers save experts one by one. For some families, transformers reads only their stacks."""

import contextlib
from typing import Any

from shardwise.errors import ShardwiseError
from shardwise.models.stacks import as_saved
from shardwise.models.weight_map import our_name
from shardwise.quantization.joined import join_rows
from shardwise.quantization.stacks import QuantizedStack
from shardwise.quantization.tensors import QuantizedTensor
from shardwise.tensors.sources import Catalog
from shardwise.tensors.views import ListedView


def with_stacked_experts(config: Any, catalog: Catalog) -> Catalog:
    """Dequantized only if the parts of an expert are quantized in different ways."""
    of_experts = [name for name in catalog if ".experts." in name]  # a GGUF file's biases come one by one too
    if not any(isinstance(catalog[name], QuantizedTensor) for name in of_experts):
        return catalog
    from shardwise.models.families.registry import describe, family_of

    spec = None
    with contextlib.suppress(ShardwiseError):  # config_overrides may ask for what the decoder lacks
        spec = describe(config) if family_of(config) else None
    if spec is None:
        return catalog
    catalog, stored = dict(catalog), {our_name(spec, name): name for name in of_experts}
    for name, stack in spec.stacks.items():
        names = [each for expert in stack.names for each in expert]
        if stack.layout.is_saved and stored.keys() >= set(names):
            first = stored[names[0]]
            prefix, path = first.removesuffix(names[0].removeprefix(spec.prefix)), catalog[first].path
            parts = {each: catalog.pop(stored[each]) for each in names}
            joined = [join_rows([parts[each] for each in expert], stack.layout.interleaved) for expert in stack.names]
            if len(experts := [each for each in joined if each]) == len(joined):
                catalog[prefix + name.removeprefix(spec.prefix)] = QuantizedStack.of(
                    experts, stack.layout.transposed, path
                )
                continue
            floats = {each: ListedView(part, path, "float32") for each, part in parts.items()}
            [(saved_name, stacked)] = as_saved({name: stack}, floats).items()
            catalog[prefix + saved_name.removeprefix(spec.prefix)] = ListedView(stacked, path, "float32")
    return catalog
