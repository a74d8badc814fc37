"""What would limit a CPU decode step on many cores: its serial part and its barriers, and a projection from those.

    python benchmarks/scaling.py 8B 30B-A3B --batches 1 32 --threads 2 32 128

It runs the engine's scheduler, decoder and sampler in this process, as one rank. Each step is also pickled as if for
other ranks, and its tokens are sent to a socket. The weights are random. One layer's weights run four times, and the
time of a middle layer is scaled to the model's depth. The vocabulary is whole. Prompts are not computed: their KV cache
is zeros.

A team may have more threads than this machine has cores, since each thread is timed on its own CPU clock from barrier
to barrier. The projection adds up the slowest thread's times. It assumes that each thread gets a core as fast as these,
that memory keeps up with them all, and that a barrier takes --barrier-us. It is no measurement of such a machine.
As a check of it, a team that fits this machine is also timed on the wall clock, at the model's full depth.
"""

import argparse
import os
import pickle
import socket
import tempfile
import time
import timeit
from contextlib import contextmanager
from dataclasses import replace
from functools import partial, reduce
from itertools import islice, product
from typing import NamedTuple

import numpy as np
from transformers import AutoConfig

from shardwise import native
from shardwise.backends.cpu.backend import CpuBackend
from shardwise.backends.cpu.program import Lowering
from shardwise.backends.cpu.runner import CpuRunner
from shardwise.backends.cpu.weight_layout import Arena
from shardwise.backends.graph import Graph
from shardwise.backends.interface import BLOCK_TOKENS, Capacity, Chunk, Projection
from shardwise.backends.model_runner import Logits
from shardwise.config import Options
from shardwise.distributed.channel import Channel, pickled
from shardwise.engine.executor import Executor
from shardwise.engine.model_shard import load_shards
from shardwise.engine.sampled_model import SampledModel
from shardwise.engine.scheduler import Scheduler
from shardwise.host import Host
from shardwise.planning.model_config import ModelConfig
from shardwise.protocol.messages import Request, SamplingMetadata

VOCABULARY = 151_936
QWEN3 = {"num_attention_heads": 32, "head_dim": 128, "vocab_size": VOCABULARY}
SHAPES = {  # Qwen3's: the model type, the depth, and the config
    "8B": ("qwen3", 36, QWEN3 | {"hidden_size": 4096, "intermediate_size": 12_288, "num_key_value_heads": 8}),
    "30B-A3B": (
        "qwen3_moe",
        48,
        QWEN3
        | {"hidden_size": 2048, "num_key_value_heads": 4, "norm_topk_prob": True}
        | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768},
    ),
}
SAMPLINGS = {
    "greedy": {},
    "top_k": {"temperature": 0.7, "top_k": 20, "top_p": 0.8},  # Qwen3's defaults
    "top_p": {"temperature": 1.0, "top_p": 0.95},
    "penalty": {"temperature": 0.7, "top_k": 20, "top_p": 0.8, "repetition_penalty": 1.05, "logprobs": 5},
}
REPEATS = 4
YIELDING, SPINNING = (native.module().WaitStyle(spin=spin, futex=True) for spin in (False, True))


class Costs(NamedTuple):
    """Of a step at the model's depth, in seconds."""

    python: float  # outside the team's jobs
    inside: float  # barriers, where the last thread to arrive runs the operations on a single row
    lag: float  # for which the slowest thread outlasts the next
    slowest: float  # all of the step but its barriers, if each thread had a core
    layer_barriers: int
    barriers: int

    @property
    def alone(self):
        return self.python + self.inside + self.lag


def group_of_one():
    kind = native.module().SharedGroup
    memory = np.zeros(kind.bytes_needed(1) + 128, np.uint8)
    return kind(memory[-memory.ctypes.data % 128 :], 0, 1, np.zeros(1, np.uint64), YIELDING, "portable")


GROUP = group_of_one()


@contextmanager
def pinned_team(threads):
    """Left to itself, the kernel of a virtual machine may keep two busy threads on one core for seconds."""
    cpus = os.sched_getaffinity(0)
    places = [[cpu] for cpu in sorted(cpus)[:threads]]
    os.sched_setaffinity(0, places[0])
    try:
        yield native.module().Team(threads, SPINNING, places)
    finally:
        os.sched_setaffinity(0, cpus)


def runner_for(forward, capacity, team):
    sizes = capacity.step_tokens, capacity.step_outputs, capacity.cache_blocks
    program = native.module().Program(native.instruction_set(), GROUP, team, *sizes)
    return SkippingPrompts(program, team, Lowering(Graph(forward), capacity), None, forward)


def barrier_seconds(threads, count=2000):
    """With the product of one row and a 32 by 32 matrix, so that the threads have something to exchange."""
    backend = CpuBackend("float32", capacity := Capacity(1, 1, 1), GROUP, 1, YIELDING, Arena())
    matrix = backend.matrix((32, 32), [np.eye(32, dtype=np.float32)], None)

    def forward(ops):
        return reduce(ops.linear, [Projection(matrix)] * count, ops.keep_outputs(ops.embed(matrix, 0)))

    with pinned_team(threads) as team:
        step = partial(runner_for(forward, capacity, team).run, [Chunk([0], 0, [[0]], 1)])
        return np.median(timeit.repeat(step, number=1, repeat=101)) / count


class SkippingPrompts(CpuRunner):
    def run(self, chunks, capturing=False, picks=()):
        if len(chunks[0].tokens) == 1:
            return super().run(chunks, capturing)
        shape = sum(chunk.outputs for chunk in chunks), VOCABULARY
        return Logits(np.random.default_rng(0).standard_normal(shape, np.float32), [])


class Model:
    def __init__(self, shape, quantize, batch, context):
        model_type, self.depth, settings = SHAPES[shape]
        self.settings, self.context = settings, context
        self.capacity = Capacity(max(batch, 64), batch, batch * (context // BLOCK_TOKENS + 8))
        with tempfile.TemporaryDirectory() as folder:
            config = AutoConfig.for_model(model_type, num_hidden_layers=1, tie_word_embeddings=True, **settings)
            config.save_pretrained(folder)
            options = Options(tp=1, devices="cpu", dtype="bfloat16", quantize=quantize, random_weights=True)
            model_config = ModelConfig(folder, options, Host())
            self.layout = model_config.lay_out(model_config.expected_weights())
        job = self.layout.job(self.capacity)
        backend = CpuBackend(job.dtype, job.capacity, GROUP, 1, YIELDING, Arena())
        [self.shard] = load_shards(job, 0, lambda *_: backend, on_read=lambda _: None)
        for held in self.shard.loader.caches.values():
            held.cache.memory[:] = 0  # untouched pages would all be one page

    def step_bytes(self, batch):
        """The weights and the KV cache that a step reads, if tokens choose their experts at random."""
        settings = self.settings
        chosen = 1 - (1 - settings.get("num_experts_per_tok", 0) / settings.get("num_experts", 1)) ** batch
        weights = sum(
            self.layout.bytes_of(name, tensor.shape)
            * (self.depth if ".layers." in name else 1)
            * (chosen if ".experts." in name else 1)
            for name, tensor in self.shard.job.plan.tensors.items()
        )
        return weights + self.depth * batch * self.context * settings["num_key_value_heads"] * settings["head_dim"] * 4

    def runner(self, team, layers):
        decoder = self.shard.forward.__self__
        return runner_for(replace(decoder, layers=decoder.layers * layers).forward, self.shard.capacity, team)

    def barriers(self, team, layers, batch):
        """Of the decoder alone."""
        runner = self.runner(team, layers)
        team.start_trace()
        runner.run([Chunk([1], 0, [[index]], 1) for index in range(batch)])
        return len(team.stop_trace().alone)

    def run(self, team, layers, batch, sampling, steps):
        """Yields after each step. The first has the prompts, and the second warms up."""
        sampled = SampledModel(self.runner(team, layers), GROUP, range(VOCABULARY))
        executor = Executor(sampled, GROUP, None, has_followers=False)
        scheduler = Scheduler(replace(self.shard.capacity, step_tokens=batch * self.context))  # all prompts at once
        prompts = np.random.default_rng(0).integers(VOCABULARY, size=(batch, self.context)).tolist()
        scheduler.add(
            Request(index, prompt, SamplingMetadata(max_tokens=10**6, seed=index, **sampling), incremental=True)
            for index, prompt in enumerate(prompts)
        )
        own_end, callers_end = socket.socketpair()
        with own_end, callers_end:
            channel = Channel(own_end)
            for _ in range(steps):
                step = scheduler.schedule()
                if updates := scheduler.advance(executor.execute(pickle.loads(pickled(step)))):
                    channel.send(updates)
                    callers_end.recv(1 << 16)
                assert len(step.chunks) == batch
                yield

    def traces(self, team, batch, sampling, steps):
        """For each decode step: the time outside the team's jobs, and the team's trace."""
        next(decoding := islice(self.run(team, REPEATS, batch, sampling, steps + 2), 1, None))
        for _ in range(steps):
            team.start_trace()
            started = time.thread_time()
            next(decoding)
            seconds, trace = time.thread_time() - started, team.stop_trace()
            yield seconds - trace.in_jobs, trace

    def wall_seconds(self, threads, batch, sampling, steps):
        with pinned_team(threads) as team:
            running = self.run(team, self.depth, batch, sampling, steps + 2)
            return np.median(np.diff([time.perf_counter() for _ in running][1:]))

    def costs(self, threads, batch, sampling, steps):
        team = native.module().Team(threads, YIELDING)
        one, two = (self.barriers(team, layers, batch) for layers in (1, 2))
        per_layer = two - one
        in_decoder = one + (REPEATS - 1) * per_layer
        weights = np.ones(in_decoder)
        weights[2 * per_layer : 3 * per_layer] += self.depth - REPEATS  # any such run in the middle is one layer

        outside, traces = zip(*self.traces(team, batch, sampling, steps), strict=True)
        # A row for what runs inside the barriers, then one for each thread; a column for each barrier.
        times = [np.array([each.alone, *each.busy]) for each in traces]
        # Medians drop the interruptions. The sampler's barriers come last, and their number varies.
        decoder = np.median([each[:, :in_decoder] for each in times], axis=0)
        sampler = np.hstack([each[:, in_decoder:] for each in times])
        weights = np.append(weights, np.full(sampler.shape[1], 1 / steps))
        inside, *busy = np.hstack([decoder, sampler]) - decoder[0].min()  # an empty barrier only reads the clock
        *_, next_slowest, slowest = np.sort([np.zeros(len(weights)), *busy], axis=0)
        python = np.median(outside)
        inside, lag, slowest = np.array([inside, slowest - next_slowest, slowest]) @ weights
        return Costs(python, inside, lag, python + inside + slowest, per_layer, round(weights.sum()))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shapes", nargs="+", choices=SHAPES)
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 32])
    parser.add_argument("--threads", nargs="+", type=int, default=[2, 32, 128])
    parser.add_argument("--samplings", nargs="+", choices=SAMPLINGS, default=["top_k"])
    parser.add_argument("--quantize", default="int4", help='or "none"')
    parser.add_argument("--context", type=int, default=1024)
    parser.add_argument("--steps", type=int, default=7)
    parser.add_argument("--rounds", type=int, default=5, help="the team sizes take turns, and each time is a median")
    parser.add_argument("--barrier-us", type=float, default=2.0)
    arguments = parser.parse_args()
    quantize = None if arguments.quantize == "none" else arguments.quantize
    print(f"{native.instruction_set()}, weights {quantize or 'bfloat16'}, context {arguments.context}")
    cores = len(os.sched_getaffinity(0))
    print(f"A barrier and a tiny product take {barrier_seconds(cores) * 1e6:.2f} µs on these {cores} cores.")
    print("Measured, and scaled to the model's depth:".ljust(134) + "Projected:".ljust(34) + "Timed:")
    print(
        "shape    batch sampling  work ms  threads  Python ms  inside ms  lag ms  alone ms  of work  least   most  "
        "barriers a layer  a step      step ms  speed-up  needs GB/s  step ms"
    )
    for shape in arguments.shapes:
        model = Model(shape, quantize, max(arguments.batches), arguments.context)
        for batch, name in product(arguments.batches, arguments.samplings):
            task = batch, SAMPLINGS[name], arguments.steps
            teams = [1, *arguments.threads]
            rounds = [[model.costs(threads, *task) for threads in teams] for _ in range(arguments.rounds)]
            one, *many = (Costs(*each) for each in np.median(rounds, axis=0))
            work, works = one.slowest, [each[0].slowest for each in rounds]
            for index, (threads, costs) in enumerate(zip(arguments.threads, many, strict=True), 1):
                shares = [each[index].alone / own for each, own in zip(rounds, works, strict=True)]
                projected = costs.slowest + costs.barriers * arguments.barrier_us * 1e-6
                print(
                    f"{shape:8} {batch:5} {name:8} {work * 1e3:8.1f} {threads:8} {costs.python * 1e3:10.2f} "
                    f"{costs.inside * 1e3:10.2f} {costs.lag * 1e3:7.2f} {costs.alone * 1e3:9.2f} "
                    f"{costs.alone / work:8.2%} {min(shares):6.2%} {max(shares):6.2%} {costs.layer_barriers:17.0f} "
                    f"{costs.barriers:7.0f} {projected * 1e3:12.2f} {work / projected:9.1f} "
                    f"{model.step_bytes(batch) / projected / 1e9:11.0f}",
                    f"{model.wall_seconds(threads, *task) * 1e3:8.1f}" if threads <= cores else "",
                    flush=True,
                )


if __name__ == "__main__":
    main()
