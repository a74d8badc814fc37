"""The loop of `sample`: a column of tokens at a time, until every row has ended."""

from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.nn.utils.rnn import pad_sequence

from shardwise.compat.neuronx.running_model import RunningModel
from shardwise.compat.neuronx.token_choice import TokenChoice
from shardwise.errors import InvalidArgument


class _Step(NamedTuple):
    tokens: list[int]
    scores: torch.Tensor | None = None  # this and the next only where the caller chooses
    probabilities: torch.Tensor | None = None


@dataclass(frozen=True)
class SampleLoop:
    model: RunningModel
    prompts: list[list[int]]
    choices: list[TokenChoice]
    count: int  # the most new tokens
    eos_ids: tuple[int, ...]

    def run(
        self, ids: torch.Tensor, streamer: Any, criteria: Iterable[Callable[..., Any]], scores: list[Any] | None
    ) -> torch.Tensor:
        """`ids` with the new tokens. Each step's logits are added to `scores`, if that is a list."""
        longest, context = max(map(len, self.prompts)), self.model.llm.max_context
        if longest + self.count > context:
            raise InvalidArgument(
                f"sequence_length asks for {longest + self.count} tokens, but the model holds {context}. "
                "Lower it, or raise n_positions."
            )
        in_caller = criteria or scores is not None or any(choice.needs_caller for choice in self.choices)
        ended, stopped = torch.zeros(2, len(ids), dtype=torch.bool)
        with closing(self._in_caller() if in_caller else self._on_ranks(streamer is not None)) as steps:
            for _, step in zip(range(self.count), steps, strict=False):
                tokens = torch.tensor(step.tokens)
                if self.eos_ids:
                    tokens[ended] = self.eos_ids[0]
                    ended |= torch.isin(tokens, torch.tensor(self.eos_ids))
                column = tokens[:, None].to(ids.device)
                ids = torch.cat([ids, column], dim=1)
                if scores is not None:
                    scores.append(step.scores)
                if streamer is not None:
                    streamer.put(ids if getattr(streamer, "response_with_prefix", False) else column)
                for criterion in criteria:
                    stopped |= torch.as_tensor(criterion(ids, step.probabilities), dtype=torch.bool, device="cpu")
                if (ended | stopped).all():
                    break
        return ids

    def _on_ranks(self, streaming: bool) -> Generator[_Step]:
        llm, params = self.model.llm, [choice.params(self.count, self.eos_ids) for choice in self.choices]
        with ExitStack() as open_streams:
            rows: list[Iterator[int]]
            if streaming:
                streams = [
                    open_streams.enter_context(llm.stream(*each)) for each in zip(self.prompts, params, strict=True)
                ]
                rows = [(token for piece in stream for token in piece.token_ids) for stream in streams]
            else:
                rows = [iter(completion.token_ids) for completion in llm.generate(self.prompts, params)]
            while True:  # a row runs out only after an end-of-sequence token, and is then filled
                yield _Step([next(row, -1) for row in rows])

    def _in_caller(self) -> Generator[_Step]:
        prompts = self.prompts
        while True:
            rows = zip(self.choices, prompts, self.model.next_logits(prompts), strict=True)
            scores = torch.stack([choice.allowed(prompt, logits) for choice, prompt, logits in rows])
            tokens, probabilities = zip(*map(TokenChoice.draw, self.choices, scores), strict=True)
            yield _Step(list(tokens), scores, pad_sequence(list(probabilities), batch_first=True))
            prompts = [[*prompt, token] for prompt, token in zip(prompts, tokens, strict=True)]
