"""One part of gpu.py, in a process of its own. It loads and warms up, waits for its turn, and reports figures."""

import json
import random
import statistics
import sys
import tempfile
import time
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

MARK = "@figure "


@dataclass(frozen=True)
class Shape:
    hidden: int
    inner: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    vocabulary: int = 128_256
    tied: bool = False

    def config(self):
        return {
            "model_type": "llama",
            "architectures": ["LlamaForCausalLM"],
            "dtype": "bfloat16",
            "hidden_size": self.hidden,
            "intermediate_size": self.inner,
            "num_hidden_layers": self.layers,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "head_dim": self.head_dim,
            "vocab_size": self.vocabulary,
            "tie_word_embeddings": self.tied,
            "max_position_embeddings": 4096,
            "bos_token_id": None,
            "eos_token_id": None,
        }

    def share(self, ranks):
        """A model with the matrices of one rank."""
        split = ("inner", "heads", "kv_heads", "vocabulary")
        return replace(self, **{name: getattr(self, name) // ranks for name in split})

    @property
    def in_a_layer(self):
        return self.hidden * (2 * (self.heads + self.kv_heads) * self.head_dim + 3 * self.inner)

    @property
    def streamed_bytes(self):
        """What a decode step reads in bfloat16: all but the embedding table."""
        return 2 * (self.layers * self.in_a_layer + self.vocabulary * self.hidden)

    def prefill_flops(self, tokens):
        """The last layer's MLP runs for one token only, and attention is causal."""
        matrices = self.layers * self.in_a_layer - 3 * self.hidden * self.inner
        return 2 * tokens * matrices + 2 * tokens**2 * self.heads * self.head_dim * self.layers


@dataclass(frozen=True)
class Scale:
    device: str
    shapes: dict[str, Shape]
    new_tokens: int
    prefill: int
    requests: int
    longest: int  # of a request's prompt, and of its output
    copied_bytes: int
    gemm: int
    timed_layers: int  # of the 70B model, since half of it would fill a card

    def timed_share(self, name, ranks):
        share = self.shapes[name].share(ranks)
        return replace(share, layers=self.timed_layers) if name == "70B" else share

    def mixed(self, vocabulary, seed):
        """Prompts and their numbers of new tokens. The lengths are the same for any seed."""
        lengths, ids = random.Random(0), random.Random(seed)
        pairs = [[lengths.randint(self.longest // 16, self.longest) for _ in "ab"] for _ in range(self.requests)]
        return [ids.choices(range(vocabulary), k=length) for length, _ in pairs], [new for _, new in pairs]


_TINY = Shape(64, 256, 2, 8, 8, 16, 512)
_LLAMAS = {
    "1B": Shape(2048, 8192, 16, 32, 8, 64, tied=True),
    "8B": Shape(4096, 14336, 32, 32, 8, 128),
    "70B": Shape(8192, 28672, 80, 64, 8, 128),
}
SCALES = {
    "real": Scale("cuda:0", _LLAMAS, 128, 2048, 256, 256, 1 << 30, 8192, 10),
    "tiny": Scale("cpu", dict.fromkeys(_LLAMAS, _TINY), 32, 64, 6, 16, 1 << 22, 128, 1),
}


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

    source, target = torch.ones(2, scale.copied_bytes, dtype=torch.uint8, device=scale.device)
    a, b, c = torch.randn(3, scale.gemm, scale.gemm, dtype=torch.bfloat16, device=scale.device)

    def each_of_twenty(operation):
        return seconds(lambda: [operation() for _ in range(20)][-1].view(-1)[0].item(), 5) / 20

    copy, multiply = partial(target.copy_, source), partial(torch.mm, a, b.T, out=c)
    each_of_twenty(copy), each_of_twenty(multiply)
    wait_for_turn()
    report("device", torch.cuda.get_device_name() if source.is_cuda else "the CPU")
    report("bytes/s of a copy", 2 * scale.copied_bytes / each_of_twenty(copy))  # read and written
    report("FLOP/s of a GEMM", 2 * scale.gemm**3 / each_of_twenty(multiply))


def ours(scale, name, variant="bf16"):
    """The variant is a width, or a number of ranks of which one's share is timed."""
    import shardwise as sw

    shape = scale.timed_share(name, int(variant)) if variant.isdigit() else scale.shapes[name]
    is_main = (name, variant) == ("8B", "bf16")
    options = {
        "devices": [scale.device],
        "backend": "auto" if scale.device == "cpu" else "cuda",
        "quantize": variant if variant.startswith("int") else None,
        "kv_cache_tokens": scale.requests * scale.longest * 5 // 4 + 4096 if is_main else 4096,
    }
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(shape.config()))
        llm = sw.LLM(folder, random_weights=True, **options)

    def generate(length, new):  # a fresh prompt, so that no prefix is reused
        llm.generate(random.choices(range(shape.vocabulary), k=length), max_tokens=new, temperature=0)

    def mixed(seed):
        prompts, counts = scale.mixed(shape.vocabulary, seed)
        outputs = llm.generate(prompts, [sw.SamplingParams(max_tokens=count, temperature=0) for count in counts])
        return sum(len(each.token_ids) for each in outputs)

    with llm:
        generate(16, 1 + scale.new_tokens)
        if is_main:
            generate(scale.prefill, 1), mixed(0)
        wait_for_turn()
        decoding = seconds(partial(generate, 16, 1 + scale.new_tokens)) - seconds(partial(generate, 16, 1))
        report(f"tokens/s, decode, {name} {variant}", scale.new_tokens / decoding)
        if is_main:
            report("tokens/s, prefill", scale.prefill / seconds(partial(generate, scale.prefill, 1)))
            start = time.perf_counter()
            report("tokens/s, mixed", mixed(1) / (time.perf_counter() - start))


def _transformers_model(scale, name):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    with torch.device(scale.device):
        return AutoModelForCausalLM.from_config(AutoConfig.for_model(**scale.shapes[name].config())).eval()


def their_decode(scale, name):
    import torch

    model = _transformers_model(scale, name)

    class Clock(list):
        def put(self, _tokens):  # they have reached the host
            self.append(time.perf_counter())

        def end(self):
            pass

    def rate(new=scale.new_tokens, **options):
        ids, clock = torch.randint(model.config.vocab_size, (1, 16), device=scale.device), Clock()
        model.generate(ids, max_new_tokens=1 + new, do_sample=False, streamer=clock, **options)
        return new / (clock[-1] - clock[1])  # the first call has the prompt

    rate(4)
    try:
        rate(cache_implementation="static"), rate(cache_implementation="static")  # which generate compiles on a GPU
    finally:  # eager's figure is of use even if compiling fails
        wait_for_turn()
        report(f"tokens/s, decode, {name}, transformers eager", rate(scale.new_tokens // 2))
    if scale.device != "cpu" and not hasattr(model, "_compiled_call"):
        sys.exit("transformers did not compile the model.")
    compiled = statistics.median(rate(cache_implementation="static") for _ in range(3))
    report(f"tokens/s, decode, {name}, transformers compiled", compiled)


def their_mixed(scale):
    """Only the tokens that were asked for count, although a padded batch makes more."""
    import torch
    from transformers import GenerationConfig

    model = _transformers_model(scale, "8B")
    prompts, counts = scale.mixed(model.config.vocab_size, 1)

    def padded(new):
        width = max(map(len, prompts))
        ids = torch.tensor([[0] * (width - len(each)) + each for each in prompts], device=scale.device)
        mask = torch.tensor([[0] * (width - len(each)) + [1] * len(each) for each in prompts], device=scale.device)
        model.generate(ids, attention_mask=mask, max_new_tokens=new, do_sample=False, pad_token_id=0).cpu()

    def continuous(manager, prompts, counts):
        for prompt, count in zip(prompts, counts, strict=True):
            manager.add_request(prompt, max_new_tokens=count)
        made = sum(len(manager.get_result(timeout=120).generated_tokens) for _ in prompts)
        assert made == sum(counts), f"{made} tokens came of {sum(counts)}"

    padded(2)
    wait_for_turn()
    report("tokens/s, mixed, transformers padded", sum(counts) / seconds(partial(padded, max(counts)), 1))
    torch.cuda.empty_cache()  # the next sizes its cache from what is free
    settings = GenerationConfig(do_sample=False, eos_token_id=-1, max_new_tokens=scale.longest)
    options = {}
    if scale.device == "cpu":
        from transformers import ContinuousBatchingConfig

        options["continuous_batching_config"] = ContinuousBatchingConfig(num_blocks=64, max_batch_tokens=64)
    with model.continuous_batching_context_manager(generation_config=settings, **options) as manager:
        continuous(manager, scale.mixed(model.config.vocab_size, 0)[0], [2] * len(prompts))
        elapsed = seconds(partial(continuous, manager, prompts, counts), 1)
        report("tokens/s, mixed, transformers continuous", sum(counts) / elapsed)


if __name__ == "__main__":
    scale, function, *arguments = sys.argv[1:]
    globals()[function](SCALES[scale], *arguments)
