"""Compares embedders, rerankers and classifiers with sentence-transformers. See docs/performance.md.

It needs the package sentence-transformers.
"""

import random
import time
from functools import partial
from pydoc_data.topics import topics

import numpy as np
import torch
from flags import parser_for
from pairs import interleave, report
from sentence_transformers import CrossEncoder, SentenceTransformer

import shardwise as sw

EMBEDDERS = {"minilm": "sentence-transformers/all-MiniLM-L6-v2", "e5": "intfloat/e5-small-v2"}
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
QUERY = "How does a finally clause treat a return statement?"


def passages(count, most_words):
    """Runs of Python's reference manual, whose lengths are log-uniform from 5 words up."""
    words, chance = " ".join(topics.values()).split(), random.Random(0)
    lengths = (round(5 * (most_words / 5) ** chance.random()) for _ in range(count))
    return [" ".join(words[(start := chance.randrange(len(words) - n)) : start + n]) for n in lengths]


def difference(name, results, field, theirs):
    largest = np.abs(np.array([getattr(each, field) for each in results]) - theirs).max()
    print(f"{name}: largest difference {largest:.1e}, {sum(each.truncated for each in results)} truncated", flush=True)


def accuracy(tp):
    texts = passages(48, 800)
    for name in EMBEDDERS.values():
        with sw.LLM(name, tp=tp) as llm:
            difference(name, llm.embed(texts), "embedding", SentenceTransformer(name).encode(texts))
    with sw.LLM(RERANKER, tp=tp) as llm:
        pairs = [(QUERY, each) for each in texts] + list(zip(texts, sorted(texts, key=len), strict=True))
        difference(RERANKER, llm.score(*zip(*pairs, strict=True)), "score", CrossEncoder(RERANKER).predict(pairs))
    with sw.LLM(CLASSIFIER, tp=tp) as llm:
        pairs = list(zip(texts[:12], texts[12:24], strict=True))
        theirs = CrossEncoder(CLASSIFIER).predict(pairs, apply_softmax=True)
        difference(CLASSIFIER, llm.classify(pairs, truncate=True), "probs", theirs)


def per_second(run, texts):
    started = time.perf_counter()
    run(texts)
    return len(texts) / (time.perf_counter() - started)


def speed(which, count, rounds):
    """Both run with their defaults."""
    texts = passages(count, 300)
    with sw.LLM(EMBEDDERS.get(which, RERANKER)) as llm:
        if which in EMBEDDERS:
            runs = llm.embed, SentenceTransformer(EMBEDDERS[which]).encode
        else:
            runs = partial(llm.rerank, QUERY), partial(CrossEncoder(RERANKER).rank, QUERY)
        for run in runs:
            run(texts[:64])
        speeds = interleave({run: partial(per_second, run, texts) for run in runs}, rounds)
        tokens = np.mean([len(each) for each in llm.tokenizer(texts, verbose=False).input_ids])
    report(f"{which}, {count} passages of {tokens:.0f} tokens on average", *speeds.values(), "passages/s")


if __name__ == "__main__":
    choices = ["accuracy", *EMBEDDERS, "rerank"]
    parser = parser_for(__doc__, {"only": choices}, pairs=5)
    parser.add_argument("--passages", type=int, default=1000)
    parser.add_argument("--tp", type=int, default=2, help="for the accuracy")
    arguments = parser.parse_args()
    torch.set_num_threads(2)
    for each in arguments.only:
        accuracy(arguments.tp) if each == "accuracy" else speed(each, arguments.passages, arguments.pairs)
