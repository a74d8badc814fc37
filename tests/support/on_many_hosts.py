"""Users' programs for several hosts. They write down what they saw, for the tests to judge."""

import contextlib
import json
import os
import signal
import sys
import time
from pathlib import Path
from unittest import mock

import shardwise as sw
from support.network import Host
from support.on_cluster import TIMEOUT, failure, tokens_of


def generate(cluster, model, hosts, last_host, results):
    with sw.LLM(model, cluster=cluster, tp=int(hosts), threads=1, timeout=TIMEOUT) as llm:
        seen = {"tokens": tokens_of(llm), "hosts": [each.host for each in llm.ranks]}
        seen["frozen"] = failure(llm, lambda: Host(last_host, "").signal(signal.SIGSTOP), ends=False)
    Path(results).write_text(json.dumps(seen))


def train(folder, last_host):
    """On every rank. At the end, the last host's link is cut."""
    import torch

    from shardwise.distributed.collectives import over_network
    from shardwise.distributed.rank_context import rank_context
    from support.finetuning import follows_one_process

    with mock.patch.object(over_network, "_TIMEOUT", TIMEOUT):
        world = rank_context().world
    for name, (tp, dp, options) in {"replicas": (2, 2, {}), "stages": (2, 1, {"pp": 2}), "split": (4, 1, {})}.items():
        follows_one_process(Path(folder, name), "llama", tp, dp, options)
    for size in (5, 1_000_000):
        assert (world.all_reduce(torch.full([size], world.index + 1.0)) == 10).all()
    world.gather_objects(None)
    if world.index == 0:
        time.sleep(1)
        Host(last_host, "").set_link("down")
        started = time.monotonic()
        try:
            world.gather_objects(None)
        except sw.RankFailed as error:
            Path(folder, "seen.json").write_text(json.dumps([str(error), time.monotonic() - started]))
            os._exit(1)
    elif world.index == 1:
        with contextlib.suppress(sw.RankFailed):  # or torchrun would end rank 0 first
            world.gather_objects(None)
    time.sleep(600)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
