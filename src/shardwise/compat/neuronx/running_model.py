"""Logits for sequences of unequal lengths, from a running model."""

from typing import Any

import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

from shardwise.compat.neuronx.slots import SlotRow
from shardwise.frontend.llm import LLM, engine_of


class RunningModel:
    def __init__(self, llm: LLM) -> None:
        self.llm = llm
        engine = engine_of(llm)
        engine.defaults = engine.defaults.without_rules()  # the old tool never read generation_config.json
        self._model: Any = llm.as_transformers()
        # One step of generate is the public way to the last logits alone. The checkpoint's settings must not shape it.
        self._model.generation_config = transformers.GenerationConfig(
            max_new_tokens=1, output_logits=True, return_dict_in_generate=True
        )

    def next_logits(self, prompts: list[list[int]]) -> torch.Tensor:
        """[rows, vocabulary]"""
        ids = pad_sequence(list(map(torch.tensor, prompts)), batch_first=True, padding_value=-1, padding_side="left")
        step = self._model.generate(ids.clamp(min=0), attention_mask=(ids >= 0).long())
        return torch.as_tensor(step.logits[0])

    def all_logits(self, rows: list[SlotRow], width: int) -> torch.Tensor:
        """[rows, width, vocabulary], and zero at the padding."""
        logits = torch.zeros(len(rows), width, self._model.config.vocab_size, dtype=torch.float32)
        for own, row in zip(logits, rows, strict=True):
            found = self.llm.logits(row.prompt)[-row.given :]
            own[row.given - len(found) : row.given] = found
        return logits
