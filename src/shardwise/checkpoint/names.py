"""What saving does to tensors' names."""

import re
from collections.abc import Collection, Sequence

from shardwise.errors import ShardwiseError

# Masks and tables that older versions of transformers saved. They follow from the config.
STALE_BUFFER = re.compile(
    r"\.(attn|attention)\.(bias|masked_bias|embed_positions)$|\.rotary_emb\.(inv_freq|cos_cached|sin_cached)$"
    r"|\.position_ids$"
)
# What torch.compile and DistributedDataParallel put before the names of a state_dict.
WRAPPER = re.compile(r"^((_orig_mod|module)\.)+")
_IN_MTP = re.compile(r"(^|\.)mtp\.")


def mtp_tensors(names: Collection[str]) -> list[str]:
    """Those of multi-token prediction layers, which lie apart or follow the model's own. Only drafts use them."""
    following = tuple(name.removesuffix("enorm.weight") for name in names if name.endswith(".enorm.weight"))
    return [name for name in names if name.startswith(following) or _IN_MTP.search(name)]


def some_of(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more tensors" if len(names) > 3 else "")


def refuse_added_biases(names: Sequence[str]) -> None:
    if names:
        raise ShardwiseError(
            f"The adapter's lora_bias adds {some_of(names)}, which a saved model has no place for. "
            "Keep the base model and the adapter."
        )
