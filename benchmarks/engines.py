"""One engine in a process of its own: reads the name of a job from each line, and prints tokens per second.

Usage: python engines.py ENGINE MODEL JSON_OPTIONS
"""

import json
import os
import random
import sys
import time

DECODED, CONTEXT, PREFILLED = 48, 16, 512
THREADS = len(os.sched_getaffinity(0))


def shardwise(model, isa=None, **options):
    import shardwise as sw

    if isa:
        os.environ["SHARDWISE_ISA"] = isa
    llm = sw.LLM(model, **options)

    def tokens(prompt, count):
        yield from llm.stream(prompt, max_tokens=count, temperature=0, ignore_eos=True)

    return tokens


def transformers(model, dtype):
    import torch
    from transformers import AutoModelForCausalLM, DynamicCache

    torch.set_num_threads(THREADS)
    network = AutoModelForCausalLM.from_pretrained(model, dtype=getattr(torch, dtype))

    @torch.inference_mode()
    def tokens(prompt, count):  # a bare loop, which is faster than generate()
        ids, cache = torch.tensor([prompt]), DynamicCache()
        for _ in range(count):
            ids = network(ids, past_key_values=cache, logits_to_keep=1).logits.argmax(-1)
            yield ids

    return tokens


def llama_cpp(model, flash_attn):
    import llama_cpp
    import numpy as np

    features = llama_cpp.llama_print_system_info().decode()
    assert "AVX2 = 1" in features or "NEON = 1" in features, f"this llama.cpp has no vector code: {features}"
    sizes = {"n_ctx": 1024, "n_batch": PREFILLED, "n_ubatch": PREFILLED}
    llm = llama_cpp.Llama(
        model, n_threads=THREADS, n_threads_batch=THREADS, flash_attn=flash_attn, verbose=False, **sizes
    )

    def tokens(prompt, count):
        llm.reset()
        for _ in range(count):
            llm.eval(prompt)
            logits = np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(llm.ctx, -1), (llm.n_vocab(),))
            prompt = [int(logits.argmax())]
            yield prompt

    return tokens


def speed(tokens, job):
    length, count = (PREFILLED, 1) if job == "prefill" else (CONTEXT, DECODED + 1)
    prompt = random.choices(range(100, 40_000), k=length)  # new each time, so that no prefix is reused
    start = time.perf_counter()
    times = [time.perf_counter() for _ in tokens(prompt, count)]
    return PREFILLED / (times[0] - start) if job == "prefill" else DECODED / (times[-1] - times[0])


if __name__ == "__main__":
    engine = globals()[sys.argv[1]](sys.argv[2], **json.loads(sys.argv[3]))
    for line in sys.stdin:
        print(speed(engine, line.strip()), flush=True)
