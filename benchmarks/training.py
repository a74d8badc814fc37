"""Measures a training step's speed and memory beside one process and transformers. See docs/performance.md."""

import argparse
import contextlib
import gc
import multiprocessing.connection
import pickle
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from unittest import mock

import torch
import transformers
from flags import parser_for
from pairs import interleave, report
from torch.profiler import ProfilerActivity, profile
from transformers.distributed import DistributedConfig

import shardwise as sw
from shardwise.distributed.axis_group import AxisGroup
from shardwise.distributed.collectives.point_to_point import Neighbours
from shardwise.nn.onednn import is_faster_here
from shardwise.train.boxes import local

VIT, SMOLLM = "google/vit-base-patch16-224", "HuggingFaceTB/SmolLM2-135M-Instruct"
# transformers cannot split SmolLM2's 9 heads. It can split these.
EVEN = {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 16, "num_key_value_heads": 4}
EVEN |= {"num_hidden_layers": 8, "vocab_size": 32000}
ZERO_1 = {"dp": 2, "zero": 1}
SAME_KERNELS = {"onednn": False}  # as one process has, and as the ranks have on other processors


def batch_for(model):
    generator = torch.Generator().manual_seed(0)
    if model.main_input_name == "pixel_values":
        return {"pixel_values": torch.randn(8, 3, 224, 224, generator=generator), "labels": torch.arange(8)}
    return dict.fromkeys(["input_ids", "labels"], torch.randint(32000, (2, 256), generator=generator))


def stepper(way, name, make_optimizer):
    """`way` is "one process", "transformers", or the options of `prepare` with `dp`."""
    if isinstance(way, dict):
        options = dict(way)
        torch._C._set_mkldnn_enabled(options.pop("onednn", True))  # torch.backends.mkldnn cannot be pickled
        mesh = sw.Mesh(**{name: options.pop(name) for name in ("dp", "pp", "mode") if name in options})
        model, optimizer = sw.train.prepare(sw.load(name, mesh=mesh, dtype="float32"), make_optimizer, **options)
        batch, clip = mesh.split_batch(batch_for(model)), lambda: sw.train.clip_grad_norm(model, 1)
    else:
        kind = getattr(transformers, transformers.AutoConfig.from_pretrained(name).architectures[0])
        options = {"distributed_config": DistributedConfig(tp_size=2)} if way == "transformers" else {}
        model = kind.from_pretrained(name, dtype=torch.float32, **options)
        optimizer, batch = make_optimizer(list(model.parameters())), batch_for(model)
        model.config.use_cache = False

        def clip():
            # torch cannot clip transformers' mix of plain and distributed tensors, so it is spared that.
            if way != "transformers":
                torch.nn.utils.clip_grad_norm_(model.parameters(), 1)

    def step():
        if isinstance(way, dict) and "pp" in way:
            rows = [{name: each[row : row + 1] for name, each in batch.items()} for row in range(len(batch["labels"]))]
            loss = sw.train.forward_backward(model.train(), rows)
        else:
            (loss := model.train()(**batch).loss).backward()
        clip()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return model, step


def serve(way, name, address):
    """On each rank: a step for each request."""
    _, step = stepper(way, name, lambda parameters: torch.optim.AdamW(parameters, lr=1e-5))
    with multiprocessing.connection.Client(address) as connection:
        while connection.recv():
            connection.send(step())


@contextlib.contextmanager
def running(way, name):
    """Yields a function that gives the steps per second."""
    with multiprocessing.connection.Listener(family="AF_UNIX", backlog=2) as listener:
        ranks, own = 1 if way == "one process" else 2, [__file__, "--serve", str(way), name, listener.address]
        if isinstance(way, dict):
            start, arguments = (
                lambda *given: sw.launch(serve, *given, ranks=2, threads=1),
                (way, name, listener.address),
            )
        else:
            torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
            start, arguments = subprocess.check_call, ([sys.executable, *torchrun * (ranks > 1), *own],)
        (thread := threading.Thread(target=start, args=arguments)).start()
        connections = [listener.accept() for _ in range(ranks)]

        def measure():
            started = time.perf_counter()
            for each in connections:
                each.send(True)
            for each in connections:
                each.recv()
            return 1 / (time.perf_counter() - started)

        try:
            yield measure
        finally:
            for each in connections:
                each.send(False)
            thread.join()


def speed(pairs):
    with tempfile.TemporaryDirectory() as even:
        transformers.LlamaForCausalLM(transformers.LlamaConfig(**EVEN)).save_pretrained(even)
        for title, name, ways, peers in [
            ("Llama with even heads", even, [{}], ["one process", "transformers"]),
            ("SmolLM2-135M", SMOLLM, [{}, ZERO_1], ["one process"]),
            *[("SmolLM2-135M", SMOLLM, [SAME_KERNELS, ZERO_1 | SAME_KERNELS], ["one process"])] * is_faster_here(),
            ("ViT-base", VIT, [{}, {"pp": 2}], ["one process"]),
        ]:
            with contextlib.ExitStack() as stack:
                measures = {str(way): stack.enter_context(running(way, name)) for way in [*ways, *peers]}
                interleave(measures, 1)
                samples = interleave(measures, pairs)
            for way, peer in ((way, peer) for way in ways for peer in peers):
                report(f"{title}, two ranks with {way} over {peer}", samples[str(way)], samples[peer], "steps/s")


def marks(pairs):
    """What it costs that parts look whole: a step beside the same step on the bare values that the rank holds."""

    def on_rank(name, shape):
        model, optimizer = sw.train.prepare(
            sw.load(name, mesh=(mesh := sw.Mesh(**shape)), dtype="float32").train(),
            lambda parameters: torch.optim.AdamW(parameters, lr=1e-5),
        )
        batch = mesh.split_batch(batch_for(model))
        bare = {key: local(each) for key, each in batch.items()}

        def step(batch):
            torch.distributed.barrier()
            started = time.perf_counter()
            sw.train.forward_backward(model, [batch], weight=lambda _: 1)
            sw.train.clip_grad_norm(model, 1)
            optimizer.step()
            optimizer.zero_grad()
            return time.perf_counter() - started

        def bare_step():
            kinds = {each: type(each) for each in model.parameters()}
            for each in kinds:
                each.__class__ = torch.nn.Parameter
            seconds = step(bare)
            for each, kind in kinds.items():
                each.__class__ = kind
            return seconds

        measures = {"marked": lambda: step(batch), "bare": bare_step}
        interleave(measures, 1)
        return interleave(measures, pairs)

    for name in (SMOLLM, VIT):
        for shape in ({"tp": 2}, {"dp": 2}):
            samples = sw.launch(on_rank, name, shape, ranks=2, threads=1)[0]
            report(f"{name} with {shape}, over bare values", samples["marked"], samples["bare"], "s")


@contextlib.contextmanager
def counting_bytes():
    """What a rank sends if its collectives run as rings, as NCCL's do. One collective may be made of another."""
    sent, depth = [0], 0

    def counted(method, size_of):
        def run(self, *arguments):
            nonlocal depth
            sent[0] += 0 if depth else size_of(self, *arguments)
            depth += 1
            result = method(self, *arguments)
            depth -= 1
            return result

        return run

    sizes = {
        "all_reduce_in_place": lambda line, own: 2 * own.nbytes * (1 - 1 / line.size),
        "all_gather": lambda line, own, *_: own.nbytes * (line.size - 1),
        "reduce_scatter": lambda line, whole, *_: whole.nbytes * (1 - 1 / line.size),
    }
    messages = counted(Neighbours.send, lambda _self, _step, message: len(pickle.dumps(message)))
    collectives = {name: counted(getattr(AxisGroup, name), size_of) for name, size_of in sizes.items()}
    with mock.patch.multiple(AxisGroup, **collectives), mock.patch.object(Neighbours, "send", messages):
        yield sent


def peak_and_sent_bytes(way):
    """The peak is of live tensors, from the allocator's own events."""
    model, step = stepper(way, VIT, lambda parameters: torch.optim.SGD(parameters, lr=1e-3))
    gc.collect()  # or freeing an earlier model would count against the peak
    with counting_bytes() as sent, profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        step()
    events = [each for each in profiler.profiler.kineto_results.events() if each.name() == "[memory]"]
    changes = torch.tensor([each.nbytes() for each in sorted(events, key=lambda each: each.start_ns())])
    return sum(local(each).nbytes for each in model.parameters()) + int(changes.cumsum(0).max()), sent[0]


def memory(_pairs):
    alone, _ = peak_and_sent_bytes("one process")
    print(f"ViT-base in one process: {alone / 2**20:.0f} MiB")
    by_position, again = {"sequence_parallel": True}, {"activation_checkpointing": True}
    grids = {2: [], 4: [{"mode": "2d"}, {"mode": "2d", **again}], 8: [{"mode": "2.5d"}, {"mode": "3d"}]}
    for ranks, others in grids.items():
        ways = [{}, by_position, by_position | again, *others, {"pp": ranks}]
        by_rank = sw.launch(lambda ways: list(map(peak_and_sent_bytes, ways)), ways, ranks=ranks, threads=1)
        for way, (peak, sent) in zip(ways, torch.tensor(by_rank).amax(0) / 2**20, strict=True):
            share = peak * 2**20 / alone
            print(f"{ranks} ranks with {way}: {peak:.0f} MiB = {share:.2f}x, and {sent:.0f} MiB sent", flush=True)


def curve(_pairs):
    """30 steps on real text, and what plain transformers generates from the export."""
    from pydoc_data.topics import topics

    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM)
    batches = torch.tensor(tokenizer("".join(topics.values())[:60_000]).input_ids[: 30 * 2 * 96]).view(30, 2, 96)

    def train(folder):
        if folder:
            model = sw.load(SMOLLM, mesh=(mesh := sw.Mesh(tp=2, dp=2)), dtype="float32")
            model, optimizer = sw.train.prepare(model, lambda each: torch.optim.AdamW(each, lr=1e-4), zero=2)
        else:
            model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
            optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
        losses = []
        for ids in batches:
            ids = mesh.split_batch(ids) if folder else ids
            (loss := model(input_ids=ids, labels=ids).loss).backward()
            sw.train.clip_grad_norm(model, 1) if folder else torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
        return torch.tensor(losses), sw.train.save_pretrained(model, folder) if folder else model

    with tempfile.TemporaryDirectory() as folder:
        (ours, _), (theirs, alone) = sw.launch(train, Path(folder), ranks=4)[0], train(None)
        exported = transformers.AutoModelForCausalLM.from_pretrained(folder)
        prompt = transformers.AutoTokenizer.from_pretrained(folder)("The assert statement", return_tensors="pt")
        texts = [tokenizer.decode(each.generate(**prompt, max_new_tokens=24)[0]) for each in (exported, alone)]
    print(
        f"The loss goes from {theirs[0]:.3f} to {theirs[-1]:.3f}, and ours is within {(ours - theirs).abs().max():.1e}"
    )
    print(f"The export writes {texts[0]!r}, and one process {'the same' if texts[0] == texts[1] else repr(texts[1])}")


if __name__ == "__main__":
    parts = {each.__name__: each for each in (speed, marks, memory, curve)}
    parser = parser_for(__doc__, {"only": parts})
    parser.add_argument("--serve", nargs=3, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.serve:
        torch.set_num_threads(2 if arguments.serve[0] == "one process" else 1)
        serve(*arguments.serve)
    for part in [] if arguments.serve else arguments.only:
        parts[part](arguments.pairs)
