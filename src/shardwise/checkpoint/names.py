"""What saving does to tensors' names."""

import re
from collections.abc import Sequence

from shardwise.errors import ShardwiseError

# Masks and tables that older versions of transformers saved. They follow from the config.
STALE_BUFFER = re.compile(
    r"\.(attn|attention)\.(bias|masked_bias|embed_positions)$|\.rotary_emb\.(inv_freq|cos_cached|sin_cached)$"
    r"|\.position_ids$"
)
# What torch.compile and DistributedDataParallel put before the names of a state_dict.
WRAPPER = re.compile(r"^((_orig_mod|module)\.)+")


def some_of(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more tensors" if len(names) > 3 else "")


def refuse_added_biases(names: Sequence[str]) -> None:
    if names:
        raise ShardwiseError(
            f"The adapter's lora_bias adds {some_of(names)}, which a saved model has no place for. "
            "Keep the base model and the adapter."
        )
