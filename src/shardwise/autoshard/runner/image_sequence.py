"""One request with images, stepped by the hooks that transformers' own `generate` calls."""

import contextlib
import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from shardwise.tensors.dtypes import Array

# What models with M-RoPE keep on themselves between the steps of one sequence. It is None between sequences.
_STATE = "rope_deltas"


class ImageSequence:
    """The hooks know each family's positions, token types and masks, and which inputs only the first step takes."""

    def __init__(self, model: Any, device: str, inputs: Mapping[str, Array]) -> None:
        self._model = model
        self._ids = torch.zeros(1, 0, dtype=torch.long, device=device)
        self._state: dict[Any, Any] = dict.fromkeys(each for each in model.modules() if _STATE in vars(each))
        self._keywords: dict[str, Any] = {"use_cache": True}
        for name, values in inputs.items():
            dtype = model.dtype if values.dtype.kind == "f" else None
            self._keywords[name] = torch.tensor(values, dtype=dtype, device=device)

    def extend(self, tokens: list[int], options: Mapping[str, Any]) -> Any:
        """The logits. The first call takes the prompt, and each later one a single token."""
        model, is_first = self._model, self._ids.shape[1] == 0
        self._ids = torch.cat([self._ids, self._ids.new_tensor([tokens])], dim=1)
        with self._own_state(is_first):
            if is_first:
                self._add_positions(self._ids)
            inputs = model.prepare_inputs_for_generation(
                self._ids, next_sequence_length=len(tokens), is_first_iteration=is_first, **self._keywords, **options
            )
            output = model(**inputs, return_dict=True)
            self._keywords = model._update_model_kwargs_for_generation(output, self._keywords)
        return output.logits

    def _add_positions(self, ids: Tensor) -> None:
        accepted = inspect.signature(self._model.forward).parameters
        if "attention_mask" in accepted:
            self._keywords.setdefault("attention_mask", torch.ones_like(ids))
        if "position_ids" in accepted and "position_ids" not in self._keywords:
            self._keywords["position_ids"] = self._model._prepare_position_ids_for_generation(ids, self._keywords)

    @contextlib.contextmanager
    def _own_state(self, is_first: bool) -> Iterator[None]:
        """Later steps only read it, and before they can pause for another sequence."""
        for module, value in self._state.items():
            setattr(module, _STATE, value)
        try:
            yield
        finally:
            for module in self._state:
                if is_first:
                    self._state[module] = getattr(module, _STATE)
                setattr(module, _STATE, None)
