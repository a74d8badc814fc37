"""Logits for sequences of unequal lengths, from a running model."""

import torch

from shardwise.compat.neuronx.slots import SlotRow
from shardwise.frontend.as_transformers.rows import RemoteDecoder
from shardwise.frontend.llm import LLM, engine_of


class RunningModel:
    def __init__(self, llm: LLM) -> None:
        self.llm, engine = llm, engine_of(llm)
        engine.require_optimized("shardwise.compat.neuronx")
        engine.defaults = engine.defaults.without_rules()  # the old tool never read generation_config.json
        self._decoder = RemoteDecoder(engine.client, engine.prompts)

    def next_logits(self, prompts: list[list[int]]) -> torch.Tensor:
        """[rows, vocabulary]"""
        read = self._decoder.prompts.read_prompt
        found = self._decoder.next_logits([read(each, f"Row {i} of input_ids", 0) for i, each in enumerate(prompts)])
        return torch.stack(list(map(torch.from_numpy, found))).float()

    def all_logits(self, rows: list[SlotRow], width: int) -> torch.Tensor:
        """[rows, width, vocabulary], and zero at the padding."""
        logits = torch.zeros(len(rows), width, self._decoder.prompts.vocabulary, dtype=torch.float32)
        for own, row in zip(logits, rows, strict=True):
            found = self.llm.logits(row.prompt)[-row.given :]
            own[row.given - len(found) : row.given] = found
        return logits
