import asyncio
import time

import pytest

import shardwise as sw
from shardwise.frontend.llm import engine_of

CHAT = [{"role": "user", "content": "Hi"}]


def test_the_results_are_those_of_the_blocking_calls(text_llm):
    options = {"max_tokens": 9, "temperature": 1.0, "seed": 3}

    async def streamed():
        return "".join([piece.text async for piece in text_llm.astream(CHAT, **options)])

    async def main():
        return await asyncio.gather(text_llm.agenerate(["a", CHAT], **options), streamed())

    (plain, chat), text = asyncio.run(main())
    assert plain == text_llm.generate("a", **options)[0]
    assert chat.text == text == text_llm.chat(CHAT, **options).text


def test_cancelling_a_task_or_leaving_a_loop_frees_the_cache(endless_folder):
    async def until(condition):
        deadline = time.monotonic() + 30
        while not condition(engine_of(llm).client.latest_load):
            assert time.monotonic() < deadline
            await asyncio.sleep(0.01)

    async def main():
        task = asyncio.create_task(llm.agenerate([1], n=2))
        async for _ in llm.astream([2]):
            await until(lambda load: load.running == 3 and load.cache_used > 0)
            break
        await until(lambda load: load.running == 2)
        task.cancel()
        await until(lambda load: load.running == load.cache_used == 0 and load.collective_seconds > 0)
        task = asyncio.create_task(llm.agenerate([1]))
        await until(lambda load: load.running)
        llm.close()
        with pytest.raises(sw.ShardwiseError, match="closed"):
            await task

    with sw.LLM(endless_folder, tp=2) as llm:
        asyncio.run(main())
