"""A user's program for a cluster of two hosts. It writes down what it saw, for the tests to judge."""

import json
import sys
import time
from pathlib import Path
from unittest import mock

import shardwise as sw
from shardwise.distributed.host_agent import running_versions
from support.cache_files import with_tokens
from support.network import Host
from support.processes import all_end

PROMPTS = [[(7 * index * index + index) % 101 for index in range(length)] for length in (3, 40, 170)]
TIMEOUT = 4


def tokens_of(llm):
    return [each.token_ids for each in llm.generate(PROMPTS, max_tokens=12)]


def refusal(model, **options):
    try:
        sw.LLM(model, **options).close()
    except sw.ShardwiseError as error:
        return str(error)


def failure(llm, fault, ends=True):
    stream = llm.stream(PROMPTS[0])
    next(stream)
    started = time.monotonic()
    fault()
    try:
        list(stream)
    except sw.RankFailed as error:
        seconds = time.monotonic() - started
        return {"error": str(error), "seconds": seconds, "ended": ends and all_end([each.pid for each in llm.ranks])}


def main(cluster, model, unlike, other_host, results):
    seen, other, model = {}, Host(other_host, ""), Path(model)

    def run(name, **options):
        llm = sw.LLM(model, cluster=cluster, timeout=TIMEOUT, **options)
        seen[name] = {"tokens": tokens_of(llm), "hosts": [each.host for each in llm.ranks]}
        return llm

    try:
        with run("experts", tp=2, threads=2, expert_parallel=True, cache_split="heads") as llm:
            cache = llm.export_cache(PROMPTS[-1])
        with run("by position", tp=3, cache_split="positions") as llm:
            disguised = with_tokens(cache, [1] * (len(PROMPTS[-1]) - 1) + PROMPTS[-1][-1:])
            seen["imported"] = llm.generate(llm.import_cache(disguised), max_tokens=12)[0].token_ids
        with mock.patch.dict(running_versions(), torch="0.1"):
            seen["version"] = refusal(model, cluster=cluster, pp=2, threads=2)
        if cluster == "torchrun":
            with sw.LLM(model.with_name("tied"), cluster=cluster, tp=2) as llm:
                seen["tied"] = llm.logits(PROMPTS[-1]).tolist()
            seen["unlike"] = refusal(unlike, cluster=cluster, pp=2)
            seen["too few"] = refusal(model, cluster=cluster, tp=1)
        else:
            seen["too many"] = refusal(model, cluster=cluster, tp=5)
        with run("three stages", tp=1, pp=3) as llm:
            if cluster == "ray":
                seen["cut"] = failure(llm, lambda: other.set_link("down"))
                other.set_link("up")
        with run("two by two", tp=2, pp=2) as llm:
            if cluster == "ray":
                seen["killed"] = failure(llm, other.kill)
            else:
                seen["cut"] = failure(llm, lambda: other.set_link("down"))
    finally:
        if seen:
            Path(results).write_text(json.dumps(seen))


if __name__ == "__main__":
    main(*sys.argv[1:])
