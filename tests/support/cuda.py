"""Running the cuda back end on a GPU if there is one, and otherwise in Triton's interpreter."""

import numpy as np
import torch

import support.interpreter  # noqa: F401
from shardwise.backends.cuda.backend import CudaBackend
from shardwise.backends.cuda.card import Card
from shardwise.backends.cuda.sampler import Pick
from shardwise.backends.cuda.steps import Steps
from shardwise.backends.interface import Capacity
from shardwise.backends.reference.backend import ReferenceBackend
from shardwise.checkpoint.dtypes import convert
from shardwise.collectives.links import Alone

DEVICE = "cuda:0" if torch.cuda.is_available() else "cpu"
CAPACITY = Capacity(step_tokens=300, step_outputs=300, cache_blocks=30, context=480)


def on_ranks(tp):
    """Options of LLM."""
    return {"devices": [DEVICE] * tp, "backend": "cuda", "kv_cache_tokens": 4096}


def card(capability=90, processors=8):
    return Card.of(DEVICE) if DEVICE != "cpu" else Card(torch.device("cpu"), capability, processors)


class OnlyRank:
    def all_reduce(self, values):
        pass

    def all_gather(self, message):
        return [message]


def run_on_both(build, steps, dtype, on=None, capacity=CAPACITY):
    """As in `support.backends`: our results and the reference's, which holds the same weights in float32."""
    ours = CudaBackend(on or card(), Alone(), dtype, capacity)
    reference, forwards = ReferenceBackend("cpu", "float32", capacity, OnlyRank(), 1), []
    for backend, held in [(ours, dtype), (reference, "float32")]:
        generator = np.random.default_rng(0)

        def matrix(rows, columns, bias=False, scale=None, backend=backend, held=held, generator=generator):
            weight = convert(generator.normal(0, scale or columns**-0.5, (rows, columns)), dtype)
            pieces = np.array_split(convert(weight, held), 3)
            return backend.matrix((rows, columns), pieces, generator.random(rows, np.float32) if bias else None)

        forwards.append(build(backend, matrix))
    queue, run = _without_sampling(ours, forwards[0]), reference.prepare(forwards[1])
    results = [
        queue.start(c, [Pick()] * sum(each.outputs for each in c)).logits.float().cpu().numpy().copy() for c in steps
    ]
    return np.concatenate(results), np.concatenate([run(chunks, False)[0] for chunks in steps])


def _without_sampling(backend, forward):
    queue: Steps = backend.prepare(forward, [range(1)], 0)
    sampler = queue.sampler
    queue.sampler = lambda *_: None
    queue.sampler.sampled = sampler.sampled
    return queue
