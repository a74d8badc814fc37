"""Measures drafts and sparse attention beside plain decoding. See docs/performance.md."""

import contextlib
import random
import tempfile
import time
from functools import partial
from pathlib import Path

import models
import torch
import transformers
from flags import parser_for
from pairs import interleave, report

import shardwise as sw

TARGET = "HuggingFaceTB/SmolLM2-360M-Instruct"
PASSAGE = (
    "The harbour town wakes before dawn. Fishermen carry their nets down to the pier, and the baker lights her ovens "
    "while the streets are still dark. By seven the first boats have returned, and the market fills with buyers from "
    "inland. Children walk to school along the sea wall, stopping to watch the cranes unload timber. In the "
    "afternoon the wind turns, the stalls close, and the old men gather at the cafe to argue about the weather."
)
TASKS = {
    "editing": [f'Copy this text exactly, but replace the word "baker" with "cook":\n\n{PASSAGE}'],
    "open chat": ["Why is the sky blue?", "Suggest a plan for a rainy weekend.", "Tell me a story about a lighthouse."],
}
NEW_TOKENS = 96


def chats_for(task):
    return [[{"role": "user", "content": each}] for each in TASKS[task]]


def ours(llm, task, counts):
    started = time.perf_counter()
    replies = [llm.chat(each, max_tokens=NEW_TOKENS, temperature=0) for each in chats_for(task)]
    seconds = time.perf_counter() - started
    counts[:] = [sum(each.accepted for each in replies), sum(each.drafted for each in replies)]
    return sum(len(each.token_ids) for each in replies) / seconds


def drafts(pairs):
    kinds = {"plain": None, "ngram": "ngram", "135M": models.SMOLLM}
    with contextlib.ExitStack() as stack:
        llms = {name: stack.enter_context(sw.LLM(TARGET, tp=2, threads=1, draft=kind)) for name, kind in kinds.items()}
        for task in TASKS:
            counts = {name: [] for name in llms}
            samples = interleave({name: partial(ours, llm, task, counts[name]) for name, llm in llms.items()}, pairs)
            for name in ("ngram", "135M"):
                report(
                    f"{task}, {name} ({counts[name][0]} of {counts[name][1]} right)",
                    samples[name],
                    samples["plain"],
                    "tokens/s",
                )


def assisted(pairs):
    """Which type is faster depends on the processor, and on how many tokens a step checks."""
    for dtype in ("float32", "bfloat16"):
        assisted_in(dtype, pairs)


def assisted_in(dtype, pairs):
    torch.set_num_threads(2)
    tokenizer = transformers.AutoTokenizer.from_pretrained(TARGET)
    model, smaller = (
        transformers.AutoModelForCausalLM.from_pretrained(each, dtype=dtype) for each in (TARGET, models.SMOLLM)
    )

    def theirs(task, **options):
        inputs = tokenizer.apply_chat_template(chats_for(task)[0], add_generation_prompt=True, return_tensors="pt")
        started = time.perf_counter()
        ids = model.generate(**inputs, max_new_tokens=NEW_TOKENS, do_sample=False, **options)
        return (ids.shape[1] - inputs["input_ids"].shape[1]) / (time.perf_counter() - started)

    kinds = {"plain": {}, "ngram": {"prompt_lookup_num_tokens": 10}, "135M": {"assistant_model": smaller}}
    for task in TASKS:
        samples = interleave({name: partial(theirs, task, **options) for name, options in kinds.items()}, pairs)
        for name in ("ngram", "135M"):
            report(f"transformers in {dtype}, {task}, {name}", samples[name], samples["plain"], "tokens/s")


def step_milliseconds(llm, prompt, **options):
    """The mean, after the prompt. A step gives one token, and one more for each accepted draft token."""
    pieces = iter(llm.stream(prompt, temperature=0, ignore_eos=True, **options))
    next(pieces)
    started, rest = time.perf_counter(), list(pieces)
    return 1000 * (time.perf_counter() - started) / sum(1 - each.accepted for each in rest)


def checking(pairs):
    """A bias makes the model repeat one token, so every step checks four draft tokens that are right."""
    with tempfile.TemporaryDirectory() as workspace:
        folder = models.folder("1B", Path(workspace))
        for quantize in (None, "int8", "int4"):
            start = partial(sw.LLM, folder, tp=2, threads=1, quantize=quantize)
            with start() as plain, start(draft="ngram", draft_tokens=4) as drafting:
                measure = partial(step_milliseconds, prompt=[7] * 128, logit_bias={7: 100})
                measures = {5: partial(measure, drafting, max_tokens=61), 1: partial(measure, plain, max_tokens=13)}
                report(
                    f"1B at {quantize or '16 bits'}, a step of 5 tokens over 1",
                    *interleave(measures, pairs).values(),
                    "ms",
                )


def window(pairs):
    prompt = random.Random(0).choices(range(1000, 9000), k=8000)
    with sw.LLM(models.SMOLLM, tp=2, threads=1, attention={"window": 512, "global_tokens": 4}) as llm:
        measures = {n: partial(step_milliseconds, llm, prompt[:n], max_tokens=65) for n in (8000, 800)}
        report(
            "135M with a window of 512, a token at 8,000 over one at 800", *interleave(measures, pairs).values(), "ms"
        )


if __name__ == "__main__":
    parts = {each.__name__: each for each in (drafts, assisted, checking, window)}
    parser = parser_for(__doc__, {"only": parts})
    arguments = parser.parse_args()
    for part in arguments.only:
        parts[part](arguments.pairs)
