"""One part of gpu.py, in a process of its own. It loads and warms up, waits for its turn, and reports figures."""

import json
import random
import statistics
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

from gpu_shapes import SCALES

MARK = "@figure "
RANKS = (2, 4, 8)
PROMPT_TOKENS = 16  # before a timed decode
_SHARE_OF_BF16 = {"int8": 0.54, "int4": 0.32}


def report(name, value):
    print(MARK + json.dumps([name, value]), flush=True)


def wait_for_turn():
    report("ready", True)
    if not sys.stdin.readline():
        sys.exit("The benchmark has ended.")


def seconds(call, repeats=3):
    def once():
        start = time.perf_counter()
        call()
        return time.perf_counter() - start

    return statistics.median(once() for _ in range(repeats))


def limits(scale):
    import torch

    source, target = torch.randn(2, scale.copied_bytes // 4, device=scale.device)
    a, b, c = torch.randn(3, scale.gemm, scale.gemm, dtype=torch.bfloat16, device=scale.device)

    def each_of_twenty(operation):
        return seconds(lambda: [operation() for _ in range(20)][-1].view(-1)[0].item(), 5) / 20

    copy, multiply = partial(target.copy_, source), partial(torch.mm, a, b.T, out=c)
    copy(), source.sum(), multiply()
    wait_for_turn()
    report("device", torch.cuda.get_device_name() if source.is_cuda else "the CPU")
    report("GB/s of a copy", 2e-9 * scale.copied_bytes / each_of_twenty(copy))  # read and written
    report("GB/s of a sum", 1e-9 * scale.copied_bytes / each_of_twenty(source.sum))
    report("TFLOP/s of a GEMM", 2e-12 * scale.gemm**3 / each_of_twenty(multiply))


def ours(scale, part, shape, batches=(1,), prefills=False, mixes=False, **options):
    import shardwise as sw

    defaults = {"backend": "auto" if scale.device == "cpu" else "cuda", "threads": 1 if scale.device == "cpu" else 4}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(shape.config()))
        llm = sw.LLM(folder, random_weights=True, devices=[scale.device], memory_fraction=1, **defaults | options)

    def generate(batch, length, new):  # fresh prompts, so that no prefix is reused
        prompts = [random.choices(range(shape.vocabulary), k=length) for _ in range(batch)]
        assert all(len(each.token_ids) == new for each in llm.generate(prompts, max_tokens=new, temperature=0))

    def decode(batch):
        new = scale.new_tokens // (1 if batch == 1 and options.get("backend") != "reference" else 3)
        whole, prompts = (seconds(partial(generate, batch, PROMPT_TOKENS, count)) for count in (1 + new, 1))
        return batch * new / (whole - prompts)

    def mixed(seed):
        prompts, counts = scale.mixed(shape.vocabulary, seed)
        start = time.perf_counter()
        outputs = llm.generate(prompts, [sw.SamplingParams(max_tokens=count, temperature=0) for count in counts])
        return sum(len(each.token_ids) for each in outputs) / (time.perf_counter() - start)

    with llm:
        report(f"{part}, loaded after, s", time.monotonic() - START)
        for batch in batches:
            generate(batch, PROMPT_TOKENS, 1 + (scale.new_tokens if batch == 1 else 3))
        if prefills:
            generate(1, scale.prefill, 1)
        if mixes:
            mixed(0)
        wait_for_turn()
        for batch in batches:
            report(f"{part}, decode of {batch}", decode(batch))
        if prefills:
            report(f"{part}, prefill", scale.prefill / seconds(partial(generate, 1, scale.prefill, 1)))
        if mixes:
            report(f"{part}, mixed", mixed(1))


def _transformers_model(scale, name):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    with torch.device(scale.device):
        return AutoModelForCausalLM.from_config(AutoConfig.for_model(**scale.shapes[name].config())).eval()


@contextmanager
def _attempt(way):
    """If one way of transformers fails, the others are still of use."""
    try:
        yield
    except Exception:
        report(f"{way} failed", traceback.format_exc(-2)[-600:])


def their_decode(scale, name, compiles=True):
    import torch

    model = _transformers_model(scale, name)

    class Clock(list):
        def put(self, _tokens):  # they have reached the host
            self.append(time.perf_counter())

        def end(self):
            pass

    def times(length, new, batch=1, **options):
        """When the prompt was given, and when each token came."""
        ids, clock = torch.randint(model.config.vocab_size, (batch, length), device=scale.device), Clock()
        model.generate(ids, max_new_tokens=new, do_sample=False, streamer=clock, **options)
        return clock

    def rate(new, batch=1, **options):
        clock = times(PROMPT_TOKENS, 1 + new, batch, **options)
        return batch * new / (clock[-1] - clock[1])

    def prefill():
        given, first = times(scale.prefill, 1)
        return scale.prefill / (first - given)

    # With a static cache, generate compiles the step on a GPU, and replays it as a CUDA graph.
    eager, compiled = (
        partial(rate, scale.new_tokens // 3),
        partial(rate, scale.new_tokens, cache_implementation="static"),
    )
    measures = {f"eager, decode of {batch}": partial(eager, batch) for batch in (1, scale.batches[-1])}
    measures["eager, prefill"] = prefill
    for measure in measures.values():
        measure()  # attention may be planned anew for each length that it has not seen
    if compiles:
        with _attempt(f"transformers {name} compiled"):
            compiled(), compiled()
            assert scale.device == "cpu" or hasattr(model, "_compiled_call"), "transformers did not compile the model"
            measures = {"compiled, decode of 1": compiled} | measures
    wait_for_turn()
    for way, measure in measures.items():
        report(f"transformers {name} {way}", max(measure(), measure()))


class _Requests:
    """The mixed requests in transformers. Only the tokens asked for count, although a padded batch makes more."""

    def __init__(self, scale):
        self._scale, self._model = scale, _transformers_model(scale, "8B")

    def padded(self, seed, steps=None, **options):
        import torch

        prompts, counts = self._scale.mixed(self._model.config.vocab_size, seed)
        start, width, tensor = (
            time.perf_counter(),
            max(map(len, prompts)),
            partial(torch.tensor, device=self._scale.device),
        )
        ids = tensor([[0] * (width - len(each)) + each for each in prompts])
        mask = tensor([[0] * (width - len(each)) + [1] * len(each) for each in prompts])
        options |= {"attention_mask": mask, "max_new_tokens": steps or max(counts), "pad_token_id": 0}
        self._model.generate(ids, do_sample=False, **options).cpu()
        return sum(counts) / (time.perf_counter() - start)

    def manager(self, **options):
        """Its cache holds all the requests. By default it would take the memory of the other parts."""
        from transformers import ContinuousBatchingConfig, GenerationConfig

        sizes = {"block_size": 32, "num_blocks": self._scale.mixed_cache_tokens * 5 // 4 // 32}
        sizes |= {"max_batch_tokens": self._scale.prefill, "max_requests_per_batch": self._scale.requests}
        return self._model.continuous_batching_context_manager(
            GenerationConfig(do_sample=False, eos_token_id=-1, max_new_tokens=self._scale.longest),
            continuous_batching_config=ContinuousBatchingConfig(**sizes, **options),
        )

    def continuous(self, manager, seed, requests=None):
        prompts, counts = self._scale.mixed(self._model.config.vocab_size, seed)
        prompts, counts = (prompts[:requests], [2] * requests) if requests else (prompts, counts)
        start = time.perf_counter()
        for prompt, count in zip(prompts, counts, strict=True):
            manager.add_request(prompt, max_new_tokens=count)
        made = sum(len(manager.get_result(timeout=120).generated_tokens) for _ in prompts)
        assert made == sum(counts), f"{made} tokens came of {sum(counts)}"
        return made / (time.perf_counter() - start)


def their_mixed(scale):
    import torch

    requests, ready = _Requests(scale), None
    graphs = {"use_cuda_graph": True, "use_async_batching": scale.device != "cpu", "kv_padding_interval_size": 8192}
    with ExitStack() as managers:
        with _attempt("transformers continuous with graphs"):
            manager = managers.enter_context(requests.manager(**graphs))
            requests.continuous(manager, 0)  # captures the graphs of these lengths
            ready = manager
        wait_for_turn()
        if ready:
            with _attempt("transformers continuous with graphs"):
                report("transformers continuous with graphs, mixed", requests.continuous(ready, 1))
    ready = manager = None  # they hold the cache
    # cuDNN would plan attention anew for each of the lengths that the other ways meet only once, which is far slower.
    torch.backends.cuda.enable_cudnn_sdp(False)
    with _attempt("transformers padded"):
        requests.padded(0, steps=2)
        report("transformers padded, mixed", requests.padded(1))
    torch.cuda.empty_cache()
    with _attempt("transformers continuous"), requests.manager() as manager:
        requests.continuous(manager, 0, requests=4)
        report("transformers continuous, mixed", requests.continuous(manager, 1))


def their_mixed_compiled(scale):
    padded = partial(_Requests(scale).padded, cache_implementation="static", max_cache_len=2 * scale.longest)
    padded(0, steps=5), padded(0, steps=5)
    wait_for_turn()
    report("transformers padded and compiled, mixed", padded(1))


class Part(NamedTuple):
    run: Callable[[], None]
    bytes: float  # of GPU memory, at most
    compiles_long: bool = False


def parts_of(scale):
    """By name, the most telling first."""
    shapes, parts = scale.shapes, {"limits": Part(partial(limits, scale), 2 * scale.copied_bytes + 1.2e9)}

    def add(name, shape, kv_cache_tokens=4096, **options):
        held = shape.held_bytes * _SHARE_OF_BF16.get(options.get("quantize"), 1) + shape.cache_bytes(kv_cache_tokens)
        parts[name] = Part(partial(ours, scale, name, shape, kv_cache_tokens=kv_cache_tokens, **options), held + 2e9)

    def add_theirs(name, compiles=True):
        run = partial(their_decode, scale, name, compiles)
        parts[f"transformers-{name}"] = Part(run, shapes[name].held_bytes + (1.5e9 if compiles else 5e9), compiles)

    def add_reference(name, width=None, **options):
        options |= {"batches": (1, scale.batches[-1]), "prefills": True, "backend": "reference", "quantize": width}
        add(f"{name}-reference{f'-{width}' if width else ''}", shapes[name], **options)

    add("8B", shapes["8B"], scale.mixed_cache_tokens, batches=scale.batches, prefills=True, mixes=True)
    for width in _SHARE_OF_BF16:
        add(f"8B-{width}", shapes["8B"], batches=scale.batches, quantize=width)
    add("1B", shapes["1B"], prefills=True)
    add_theirs("8B"), add_theirs("1B")
    add("moe", shapes["moe"])
    add("hybrid", shapes["hybrid"], state_slots=4)
    padded = shapes["8B"].held_bytes + 1.5 * shapes["8B"].cache_bytes(2 * scale.requests * scale.longest)
    parts["transformers-mixed"] = Part(partial(their_mixed, scale), padded)
    add_reference("1B")
    for name, ranks in ((name, ranks) for name in ("8B", "70B") for ranks in RANKS):
        add(f"{name}/{ranks}", scale.timed_share(name, ranks))
    add_reference("8B"), add_reference("1B", "int8"), add_reference("1B", "int4")
    add_reference("moe4"), add_theirs("moe4", compiles=False)
    add_reference("hybrid", state_slots=40), add_theirs("hybrid", compiles=False)
    parts["transformers-mixed-compiled"] = Part(partial(their_mixed_compiled, scale), 1.1 * padded, True)
    return parts


if __name__ == "__main__":
    START = time.monotonic()
    parts_of(SCALES[sys.argv[1]])[sys.argv[2]].run()
