"""Keeps one `shardwise serve` with four tiny models under a mixed load, and kills a rank every few minutes.

It fails unless every request gets the idle server's answer, at the latest when it is sent again after a 503, and unless
memory, descriptors and threads stay flat. Only a model that has just lost a rank may answer 503.
"""

import argparse
import collections
import itertools
import json
import math
import os
import random
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import models
import peft
import psutil
import torch
import transformers
from flags import QUIET
from several_models import sentence, start_server, suspended

CONFIG = """models = [
    {name = "chat", model = "./chat", tp = 2, adapters = {tuned = "./tuned"}},
    {name = "experts", model = "./experts", quantize = "int8"},
    {name = "embed", model = "./embed"},
    {name = "rerank", model = "./rerank"},
]"""
NAMES = ["chat", "experts", "embed", "rerank"]
VICTIMS = ["chat", "embed", "chat", "rerank"]  # the rank of the other model lives long enough to show a slow leak
# For each process, over the end of the warm-up. A rank that maps cached weights has one more file, and pools fill late.
MARGINS = {"MB": 25, "descriptors": 1, "threads": 16}
PATIENCE = 180  # seconds, for an answer or a restart
# They differ from call to call, or with what the prefix cache holds.
VARYING = {"id", "item_id", "call_id", "created", "created_at", "completed_at"}
VARYING |= {"cached_tokens", "cache_read_input_tokens", "input_tokens", "sequence_number"}
TIMED_EVENTS = ("ping", "message_start", "response.in_progress")  # they depend on how long the first token takes
TOKENS = 24


def write_models(folder):
    """Random weights under real tokenizers, which are most of what the server's process holds for a model."""
    torch.manual_seed(0)
    transformers.logging.disable_progress_bar()
    sizes = models.SHAPES["tiny"] | {"initializer_range": 0.2}

    def write(name, kind, family, source, **settings):
        tokenizer = transformers.AutoTokenizer.from_pretrained(source)
        settings |= {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id}
        model = kind.from_config(transformers.AutoConfig.for_model(family, **sizes | settings))
        for each in (model, tokenizer):
            each.save_pretrained(folder / name)
        return model

    chat = write("chat", transformers.AutoModelForCausalLM, "llama", models.SMOLLM)
    peft.get_peft_model(chat, peft.LoraConfig(init_lora_weights=False)).save_pretrained(folder / "tuned")
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    write("experts", transformers.AutoModelForCausalLM, "qwen3_moe", models.SMOLLM, **experts)
    encoder = "bert", "sentence-transformers/all-MiniLM-L6-v2"
    write("embed", transformers.AutoModel, *encoder)
    write("rerank", transformers.AutoModelForSequenceClassification, *encoder, num_labels=1)
    (folder / "models.toml").write_text(CONFIG)


def schema_with(word):
    properties = {word: {"enum": ["north", "south"]}, "days": {"type": "integer", "minimum": 0, "maximum": 9}}
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def generations(model, text):
    """Paths and bodies."""
    chat = {"model": model, "messages": [{"role": "user", "content": text}], "max_tokens": TOKENS, "temperature": 0}
    plain = {"model": model, "prompt": text, "max_tokens": TOKENS}
    schema = {"name": "trip", "schema": schema_with("way"), "strict": True}
    tool = {"type": "function", "function": {"name": "trip", "parameters": schema["schema"], "strict": True}}
    for stream in ({}, {"stream": True}):
        yield "/v1/completions", plain | stream | {"temperature": 0.8, "top_p": 0.9, "seed": 1}
        yield "/v1/chat/completions", chat | stream
        yield "/v1/responses", {"model": model, "input": text, "max_output_tokens": TOKENS, "temperature": 0} | stream
        yield "/v1/messages", chat | stream
    yield "/v1/completions", plain | {"n": 2, "seed": 2, "logprobs": 2}
    constrained = chat | {"max_tokens": 200}
    yield "/v1/chat/completions", constrained | {"response_format": {"type": "json_schema", "json_schema": schema}}
    yield "/v1/chat/completions", constrained | {"tools": [tool], "tool_choice": "required", "stream": True}


def good_requests(generator):
    for words in (3, 20, 90):
        for model in ("chat", "tuned", "experts"):
            yield from generations(model, sentence(generator, words))
        for count in (1, 2, 4, 6, 8):
            texts = [sentence(generator, generator.randint(1, words)) for _ in range(count)]
            yield "/v1/embeddings", {"model": "embed", "input": texts}
            yield "/v1/rerank", {"model": "rerank", "query": sentence(generator, 5), "documents": texts}


BAD_REQUESTS = [
    ("/v1/completions", {"model": "absent", "prompt": "Hi"}),
    ("/v1/completions", {"model": "chat", "prompt": "river " * 3000}),
    ("/v1/completions", {"model": "experts", "prompt": [10**6]}),
    ("/v1/completions", {"model": "experts", "prompt": "Hi", "regex": "("}),
    ("/v1/chat/completions", {"model": "tuned", "messages": "Hi"}),
    ("/v1/messages", {"model": "embed", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 4}),
    ("/v1/embeddings", {"model": "embed", "input": []}),
    ("/v1/rerank", {"model": "rerank", "query": "Hi"}),
]


def answer_to(server, path, body):
    """The status, and the reply or its events. A stream that ends in an error that says to try again counts as 503."""
    with server.sending(path, body, PATIENCE) as response:
        status, text = response.status, response.read().decode()

    def parsed(text):
        return json.loads(text, object_hook=lambda found: {key: found[key] for key in found.keys() - VARYING})

    if not body.get("stream") or status != 200:
        return status, parsed(text)
    data = [line.removeprefix("data: ") for line in text.split("\n") if line.startswith("data: ")]
    events = [{"type": each} if each == "[DONE]" else parsed(each) for each in data]
    has_failed = any("try again" in each["error"]["message"] for each in events if "error" in each)
    return 503 if has_failed else status, [each for each in events if each.get("type") not in TIMED_EVENTS]


def is_same(a, b):
    """The last digits of a float can depend on the batch."""
    if isinstance(a, dict) and isinstance(b, dict):
        return a.keys() == b.keys() and all(is_same(a[key], b[key]) for key in a)
    if isinstance(a, list | tuple) and isinstance(b, list | tuple):
        return len(a) == len(b) and all(map(is_same, a, b))
    return math.isclose(a, b, abs_tol=1e-4) if isinstance(a, float) and isinstance(b, float) else a == b


class Load:
    def __init__(self, server, generator):
        self.server, self.generator, self.outages = server, generator, collections.Counter()
        good = [(*each, answer_to(server, *each)) for each in good_requests(generator)]
        bad = [(*each, answer_to(server, *each)) for each in BAD_REQUESTS]
        assert not (refused := [each for each in good if each[2][0] != 200]), refused[0]
        assert not (accepted := [each for each in bad if each[2][0] not in (400, 404)]), accepted[0]
        self.cases, self.pool, self.sent = good + bad, ThreadPoolExecutor(512), []

    def send(self, count, path=""):
        """At once, so that they are batched. A tenth of the clients leave."""
        for case in self.generator.choices([each for each in self.cases if each[0].startswith(path)], k=count):
            work = (self.leave, self.generator.random()) if self.generator.random() < 0.1 else (self.ask, *case)
            self.sent.append(self.pool.submit(*work))

    def outcomes(self):
        """Of those that were sent since the last call, once all have ended."""
        done, self.sent = wait(self.sent).done, []
        return collections.Counter(repr(each.exception()) if each.exception() else each.result() for each in done)

    def ask(self, path, body, expected):
        """A model's count of outages is odd while one lasts."""
        name, deadline = body["model"].replace("tuned", "chat"), time.monotonic() + PATIENCE
        for outcome in itertools.chain(["right"], itertools.repeat("right after a 503")):
            before, answer = self.outages[name], answer_to(self.server, path, body)
            if is_same(answer, expected):
                return outcome
            is_excused = answer[0] == 503 and (before % 2 or self.outages[name] != before)
            if not is_excused or time.monotonic() > deadline:
                given, wanted = (json.dumps(each, sort_keys=True) for each in (answer, expected))
                start = max(0, len(os.path.commonprefix([given, wanted])) - 100)  # noqa: RUF071
                return f"{path} of {body['model']} gave {given[start:][:300]}, and not {wanted[start:][:300]}"
            time.sleep(2)

    def leave(self, seed):
        """With a new prompt and a new schema, so that a cache without a bound would grow."""
        generator = random.Random(seed)
        body = {"model": generator.choice(["chat", "tuned", "experts"]), "max_tokens": 1000, "stream": True}
        body |= {"prompt": f"{seed} {sentence(generator, 60)}"}
        body |= generator.choice([{"ignore_eos": True}, {"json_schema": schema_with(str(seed))}])
        with self.server.sending("/v1/completions", body, PATIENCE) as response:
            response.readline()
            return "left" if response.status in (200, 503) else f"A stream began with {response.status}"

    def run(self, seconds, is_done=lambda: False):
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline and not is_done():
            self.send(ARGUMENTS.rate)
            time.sleep(1)

    def kill(self, name):
        """Returns the seconds until the model is up again."""
        ranks = self.server.ranks(name)
        victim = self.generator.choice(ranks)
        self.outages[name] += 1
        victim.suspend()  # so that requests are running when it dies
        self.send(30)
        self.run(2)
        victim.kill()
        killed = time.monotonic()

        def is_up():
            return not any(each.is_running() for each in ranks) and self.server.call("/health")[1] == {"status": "ok"}

        self.run(PATIENCE, is_up)
        assert is_up(), f"{name} is still down, or its old ranks still run"
        self.outages[name] += 1
        return time.monotonic() - killed


def usage_of(server):
    """By process and unit, while no request runs."""
    time.sleep(1)  # for the server to close its ends of the connections
    named = {f"{name} {number}": each for name in NAMES for number, each in enumerate(server.ranks(name))}
    assert set(server.process.children(recursive=True)) == set(named.values()), "A process is no model's rank"
    time.sleep(1)
    usage = {}
    for name, each in {"server": server.process, **named}.items():
        usage[name, "MB"] = each.memory_info().rss // 10**6
        usage[name, "descriptors"], usage[name, "threads"] = each.num_fds(), each.num_threads()
    return usage


def soak(server):
    """Returns the faults."""
    load = Load(server, random.Random(ARGUMENTS.seed))
    with suspended(server.ranks(*NAMES)):  # more requests then wait than ever again, which fills the pools of threads
        with suspended([server.process]):
            for path in ("/v1/embeddings", "/v1/rerank", "/v1/chat", ""):
                load.send(100, path)
            time.sleep(3)
        time.sleep(10)
    load.run(ARGUMENTS.warm_up)
    outcomes, samples = load.outcomes(), [usage_of(server)]
    print("Of each process:", *(name for name, unit in samples[0] if unit == "MB"), sep="  ")
    for turn in range(math.ceil(ARGUMENTS.minutes / ARGUMENTS.kill_every)):
        end, name = time.monotonic() + 60 * ARGUMENTS.kill_every, VICTIMS[turn % len(VICTIMS)]
        seconds = load.kill(name)
        load.run(end - time.monotonic())
        outcomes += load.outcomes()
        samples.append(usage_of(server))
        sizes = (" ".join(str(value) for key, value in samples[-1].items() if key[1] == unit) for unit in MARGINS)
        shown = "; ".join(map(" ".join, zip(sizes, MARGINS, strict=True)))
        print(f"{outcomes.total()} requests. {name} was down for {seconds:.0f} s. {shown}", flush=True)
    faults = []
    for (name, unit), first in samples[0].items():
        most = max(each[name, unit] for each in samples)
        print(line := f"{name}: {first} {unit} after the warm-up, {most} at most, {samples[-1][name, unit]} at the end")
        faults += [line] * (most > first + MARGINS[unit])
    print({name: outcomes.pop(name, 0) for name in ("right", "right after a 503", "left")})
    return faults + [f"{count} times: {outcome}" for outcome, count in outcomes.items()]


def main():
    shared_files = set(Path("/dev/shm").iterdir())
    with tempfile.TemporaryDirectory() as scratch:
        os.environ |= QUIET | {"SHARDWISE_CACHE_DIR": f"{scratch}/cache"}
        write_models(Path(scratch))
        with start_server(f"{scratch}/models.toml", "--kv-cache-tokens", "2048") as server:
            faults, ranks = soak(server), server.ranks(*NAMES)
    faults += [f"The server ended with {server.popen.returncode}"] * bool(server.popen.returncode)
    faults += [f"{each} outlived the server" for each in psutil.wait_procs(ranks, timeout=5)[1]]
    faults += [f"{each} was left" for each in set(Path("/dev/shm").iterdir()) - shared_files]
    sys.exit("\n".join(faults) or 0)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--kill-every", type=float, default=3, help="In minutes.")
    parser.add_argument("--warm-up", type=float, default=30, help="In seconds.")
    parser.add_argument("--rate", type=int, default=6, help="Requests a second.")
    parser.add_argument("--seed", type=int, default=0)
    ARGUMENTS = parser.parse_args()
    main()
