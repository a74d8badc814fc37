"""Dynamic rotary positions, for a model that serves several sequences in turn."""

from typing import Any


def forget_earlier_lengths(model: Any) -> None:
    """transformers keeps the frequencies of the longest sequence so far, so one request would change the next."""
    for module in model.modules():
        if hasattr(module, "max_seq_len_cached") and "dynamic" in str(getattr(module, "rope_type", "")):
            module.register_forward_pre_hook(_compute_anew)


def _compute_anew(module: Any, _args: Any) -> None:
    """Any length then counts as a new longest one. Below the original length, that gives the original frequencies."""
    for name in [name for name in vars(module) if name.endswith("max_seq_len_cached")]:
        setattr(module, name, 0)
