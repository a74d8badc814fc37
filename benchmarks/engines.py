"""One engine in a process of its own: reads the name of a job from each line, and prints tokens per second.

Usage: python engines.py ENGINE MODEL JSON_OPTIONS

An engine is a function from prompts and a count to a generator, which yields after each step of the whole batch.
"""

import json
import os
import random
import sys
import time
from pathlib import Path
from typing import NamedTuple

THREADS = len(os.sched_getaffinity(0))
TOKEN_IDS = range(100, 9000)  # of prompts; every model has these


class Job(NamedTuple):
    sequences: int
    context: int
    decoded: int


JOBS = {"decode": Job(1, 16, 32), "long": Job(1, 2048, 24), "prefill": Job(1, 512, 0), "batch": Job(8, 16, 12)}
WARM_UP = {"first": Job(1, 4, 2)}


def stream_together(llm, prompts, options):
    """One submission, as in generate. Streams that were opened in turn would be out of step."""
    from shardwise.frontend.calls import Stream
    from shardwise.frontend.chat.reader import ChatOptions
    from shardwise.frontend.llm import engine_of

    engine = engine_of(llm)
    return Stream(engine.client, engine.read_requests(prompts, None, options, ChatOptions(), streaming=True), engine)


def shardwise(model, **options):
    import shardwise as sw

    llm = sw.LLM(model, **options)

    def steps(prompts, count):
        options = {"max_tokens": count, "temperature": 0, "ignore_eos": True}
        if len(prompts) == 1:
            yield from llm.stream(prompts[0], **options)
            return
        stream = stream_together(llm, prompts, options)
        yield from (piece for piece in stream if piece.prompt_index == len(prompts) - 1)

    return steps


def transformers(model, dtype):
    import torch
    from transformers import AutoModelForCausalLM, DynamicCache

    torch.set_num_threads(THREADS)
    network = AutoModelForCausalLM.from_pretrained(model, dtype=getattr(torch, dtype))

    @torch.inference_mode()
    def steps(prompts, count):  # a bare loop, which is faster than generate()
        ids, cache = torch.tensor(prompts), DynamicCache()
        for _ in range(count):
            ids = network(ids, past_key_values=cache, logits_to_keep=1).logits.argmax(-1)
            yield ids

    return steps


def ctranslate2(model):
    import ctranslate2

    generator = ctranslate2.Generator(model, compute_type="int8", intra_threads=THREADS)
    vocabulary = json.loads(Path(model, "vocabulary.json").read_bytes())

    def steps(prompts, count):
        assert count == 1, "it is a peer for prefill only"
        tokens = [[vocabulary[token] for token in each] for each in prompts]
        yield generator.generate_batch(tokens, max_length=1, include_prompt_in_result=False)

    return steps


class LlamaCpp:
    """Through its C interface, since the binding's own class has one sequence."""

    def __init__(self, model, flash_attn, sequences=1, **placement):
        import llama_cpp as api

        features = api.llama_print_system_info().decode()
        assert "AVX2 = 1" in features or "NEON = 1" in features, f"this llama.cpp has no vector code: {features}"
        self._silence = api.llama_log_callback(lambda *_: None)
        api.llama_log_set(self._silence, None)
        api.llama_backend_init()
        loading = api.llama_model_default_params()
        for name, value in placement.items():
            setattr(loading, name, value)
        weights = api.llama_model_load_from_file(model.encode(), loading)
        settings = api.llama_context_default_params()
        settings.n_ctx, settings.n_batch, settings.n_ubatch, settings.n_seq_max = 2304, 2048, 512, sequences
        settings.n_threads = settings.n_threads_batch = THREADS
        settings.flash_attn_type, settings.swa_full = int(flash_attn), False  # as its own programs have it
        self._api, self._context = api, api.llama_init_from_model(weights, settings)
        self._vocab_size = api.llama_vocab_n_tokens(api.llama_model_get_vocab(weights))
        self._batch, self._prompts = api.llama_batch_init(2048, 0, 1), None

    def logits(self, chunks, start, every=False):
        """After each chunk's last token, or after every one. What the cache has from `start` on is dropped."""
        import numpy as np

        api, batch = self._api, self._batch
        if start:
            api.llama_memory_seq_rm(api.llama_get_memory(self._context), -1, start, -1)
        else:  # a recurrent state cannot be dropped in that way
            api.llama_memory_clear(api.llama_get_memory(self._context), False)
        tokens = [(sequence, i, token) for sequence, chunk in enumerate(chunks) for i, token in enumerate(chunk)]
        batch.n_tokens = len(tokens)
        for index, (sequence, i, token) in enumerate(tokens):
            batch.token[index], batch.pos[index], batch.n_seq_id[index] = token, start + i, 1
            batch.seq_id[index][0], batch.logits[index] = sequence, every or i == len(chunks[sequence]) - 1
        assert api.llama_decode(self._context, batch) == 0
        rows = len(tokens) if every else len(chunks)
        return np.ctypeslib.as_array(api.llama_get_logits(self._context), (rows, self._vocab_size))

    def __call__(self, prompts, count):
        start = len(prompts[0]) - 1 if prompts == self._prompts else 0  # reuses a cached prompt, as shardwise does
        self._prompts, chunks = prompts, [each[start:] for each in prompts]
        for _ in range(count):
            start, chunks = start + len(chunks[0]), self.logits(chunks, start).argmax(-1)[:, None].tolist()
            yield chunks


def speed(steps, job):
    # A long prompt repeats, so that it is computed once. Others are new each time, so that no prefix is reused.
    generator = random.Random(0 if job == JOBS["long"] else None)
    prompts = [generator.choices(TOKEN_IDS, k=job.context) for _ in range(job.sequences)]
    start = time.perf_counter()
    times = [time.perf_counter() for _ in steps(prompts, job.decoded + 1)]
    return job.sequences * job.decoded / (times[-1] - times[0]) if job.decoded else job.context / (times[0] - start)


def answer_jobs(engine):
    for line in sys.stdin:
        print(speed(engine, (JOBS | WARM_UP)[line.strip()]), flush=True)


if __name__ == "__main__":
    answer_jobs(globals()[sys.argv[1]](sys.argv[2], **json.loads(sys.argv[3])))
