"""Running tiny models of many types on transformers' code in the engine, and comparing each with its plain forward."""

import logging
import os
import sys
import tempfile
import traceback
from unittest import mock

import torch

import shardwise as sw
from shardwise.frontend.llm import engine_of
from support import conformance, zoo
from support.forking.client import fork_ranks
from support.forking.server import running_servers
from support.models import saved

OPTIONS = {"model_impl": "transformers", "tp": 2, "kv_cache_tokens": conformance.CACHE_TOKENS, "max_context": 64}


def routes_of(model_types):
    """By type. It exits if any gives another answer than transformers."""
    routes = {}
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)
    with running_servers() as variables, mock.patch.dict(os.environ, variables):
        fork_ranks()
        for model_type in model_types:
            try:
                routes[model_type] = _route_of(zoo.build(model_type))
            except Exception:
                print(f"{model_type}: {traceback.format_exc(-2)}", file=sys.stderr, flush=True)
    if faulty := [each for each in model_types if each not in routes]:
        sys.exit(f"Wrong in the engine: {', '.join(faulty)}")
    return routes


@mock.patch("shardwise.backends.platform.STEP_TOKENS", conformance.STEP_TOKENS)
def _route_of(model):
    with tempfile.TemporaryDirectory() as folder:
        try:
            llm = sw.LLM(saved(model, folder), **OPTIONS)
        except sw.ShardwiseError as error:
            if "is not causal" in str(error) and _looks_ahead(model):
                return "not causal"
            raise
        with llm:
            conformance.check_mixed_batch(llm, model)
            conformance.check_shared_prefix(llm, model)
            conformance.check_preemption(llm, model)
            route = engine_of(llm).job.route
    return route.kind.replace("_", " ") + ", in turn" * (route.kind == "own_cache" and not route.interleaves)


@torch.no_grad()
def _looks_ahead(model):
    first, second = (model(torch.tensor([range(5, stop)])).logits[0, :3] for stop in (8, 13))
    return not torch.allclose(first, second, atol=1e-5)
