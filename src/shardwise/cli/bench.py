"""`shardwise bench`."""

import random
import statistics
import time
from typing import Annotated

from shardwise.cli.flags import Keywords, Model, flag
from shardwise.errors import InvalidArgument
from shardwise.frontend.llm import LLM, engine_of
from shardwise.sharding.sizes import format_bytes


def bench(
    model: Model,
    prompt_tokens: Annotated[int, flag("N", "The length of the prompt whose prefill is timed.", min=1)] = 512,
    max_tokens: Annotated[int, flag("N", "The tokens to decode for each sequence.", min=1)] = 64,
    batch: Annotated[int, flag("N", "How many sequences decode together.", min=1)] = 1,
    repeats: Annotated[int, flag("N", "How many runs to take the median of.", min=1)] = 3,
    *,
    options: Keywords,
) -> None:
    """Measure prefill and decode speed, in tokens per second.

    With --random-weights, only the config is downloaded.
    """
    started = time.perf_counter()
    with LLM(model, **options) as llm:
        weights = format_bytes(sum(rank.weight_bytes for rank in llm.ranks))
        engine = engine_of(llm)
        info, grid = engine.info, engine.client.grid
        if engine.platform.has_one_process:
            grid = grid._replace(tp=len(llm.ranks))
        print(f"Model    {weights} in {info.dtype}, {grid}, {info.backend} backend")
        print(f"Load     {time.perf_counter() - started:.1f} s")
        if max_tokens >= llm.max_context:
            raise InvalidArgument(f"--max-tokens is {max_tokens}, but the context holds {llm.max_context} tokens.")

        def seconds(sequences: int, length: int, new: int) -> float:
            # Fresh prompts, so that no prefix is reused.
            prompts = [random.choices(range(info.vocabulary), k=length) for _ in range(sequences)]
            start = time.perf_counter()
            llm.generate(prompts, max_tokens=new, temperature=0, ignore_eos=True, stop=[])
            return time.perf_counter() - start

        length = min(prompt_tokens, llm.max_context - 1)
        seconds(1, length, 1)  # touches the buffers
        prefill = statistics.median(seconds(1, length, 1) for _ in range(repeats))
        print(f"Prefill  {length / prefill:.1f} tokens/s ({length} tokens)")
        if engine.platform.compiles_ahead:
            seconds(batch, 1, max_tokens)
        decode = statistics.median(seconds(batch, 1, max_tokens) for _ in range(repeats))
        print(f"Decode   {batch * max_tokens / decode:.1f} tokens/s (batch of {batch}, {max_tokens} tokens each)")
