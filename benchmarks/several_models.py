"""Measures one `shardwise serve` with a chat model, a quantized copy of it and an embedder."""

import contextlib
import http.client
import json
import random
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median

import psutil
from flags import parser_for
from pairs import interleave, report

GREEDY = {"temperature": 0, "ignore_eos": True}
NAMES = ["chat", "small", "embed"]
WORDS = ["the", "of", "river", "stone", "seven", "quickly", "model", "answer", "under", "light", "paper", "north"]


class Server:
    def __init__(self, popen):
        self.popen, self.process = popen, psutil.Process(popen.pid)
        self.port = int(popen.stdout.readline().rpartition(":")[2])

    @contextlib.contextmanager
    def sending(self, path, body=None, timeout=None):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout)) as connection:
            headers = {"Content-Type": "application/json"}
            connection.request("POST" if body else "GET", path, body and json.dumps(body), headers)
            with connection.getresponse() as response:
                yield response

    def call(self, path, body=None):
        with self.sending(path, body) as response:
            return response.status, json.load(response)

    def ask(self, model, text, tokens=4):
        """The status, and the text or the vector."""
        if model == "embed":
            status, reply = self.call("/v1/embeddings", {"model": model, "input": text})
            return status, status == 200 and reply["data"][0]["embedding"]
        status, reply = self.call("/v1/completions", {"model": model, "prompt": text, "max_tokens": tokens} | GREEDY)
        return status, status == 200 and reply["choices"][0]["text"]

    def ranks(self, *models):
        described = (rank for model in models for rank in self.call(f"/status?model={model}")[1]["ranks"])
        return [psutil.Process(rank["pid"]) for rank in described]


@contextlib.contextmanager
def suspended(processes):
    for each in processes:
        each.suspend()
    try:
        yield
    finally:
        for each in processes:
            each.resume()


@contextlib.contextmanager
def start_server(config, *flags):
    command = [sys.executable, "-m", "shardwise", "serve", "--config", config, "--port", "0", *flags]
    with subprocess.Popen([*command, "--log-level", "warning"], stdout=subprocess.PIPE, text=True) as process:
        try:
            yield Server(process)
        finally:
            process.terminate()


@contextlib.contextmanager
def serving(names, *flags):
    tables = {
        "chat": f'model = "{ARGUMENTS.model}"\ntp = {ARGUMENTS.tp}',
        "small": f'model = "{ARGUMENTS.model}"\ntp = {ARGUMENTS.tp}\nquantize = "int8"',
        "embed": f'model = "{ARGUMENTS.embedder}"',
    }
    with tempfile.TemporaryDirectory() as folder:
        config = Path(folder, "models.toml")
        config.write_text("".join(f'[[models]]\nname = "{name}"\n{tables[name]}\n' for name in names))
        with start_server(config, *flags) as server:
            yield server


def sentence(generator, words):
    return " ".join(generator.choices(WORDS, k=words))


def one_call(server, model):
    texts = [sentence(random.Random(index), 60) for index in range(4)]
    assert server.ask(model, texts if model == "embed" else "Once", 16)[0] == 200


def idle(model):
    """The server that is not being measured is suspended, with its ranks."""

    def rate(server, other):
        with suspended([other.process, *other.process.children()]):
            started = time.perf_counter()
            one_call(server, model)
            return 1 / (time.perf_counter() - started)

    with serving([model]) as alone, serving(NAMES) as three:
        for server, name in [(alone, model), *((three, name) for name in NAMES)]:
            one_call(server, name)
        time.sleep(3)  # for the model cache to be written
        others, started = three.ranks(*(name for name in NAMES if name != model)), time.perf_counter()
        before = sum(sum(each.cpu_times()[:2]) for each in others)
        samples = interleave({"3": partial(rate, three, alone), "1": partial(rate, alone, three)}, ARGUMENTS.pairs)
        used = sum(sum(each.cpu_times()[:2]) for each in others) - before
        report(f"{model} beside two idle models, over alone", *samples.values(), "calls/s", digits=3)
        ratios = sorted(a / b for a, b in zip(*samples.values(), strict=True))
        edge = max(0, int(len(ratios) / 2 - len(ratios) ** 0.5))  # by the sign test
        print(f"  The median's 95% interval is {ratios[edge]:.3f} to {ratios[-1 - edge]:.3f}")
        print(f"  The idle models' ranks used {used:.2f} s of CPU in {time.perf_counter() - started:.0f} s")


def busy():
    """Two models that lost nothing to each other would have shares that add up to 1."""

    def rates(server, *models):
        def keep_calling(model):
            started, calls = time.perf_counter(), 0
            while time.perf_counter() - started < 2:
                one_call(server, model)
                calls += 1
            return calls / (time.perf_counter() - started)

        with ThreadPoolExecutor() as pool:
            return list(pool.map(keep_calling, models))

    with serving(NAMES) as server:
        for model in NAMES:
            one_call(server, model)
        groups = [("chat",), ("small",), ("embed",), ("chat", "small"), ("chat", "embed")]
        samples = interleave({group: partial(rates, server, *group) for group in groups}, ARGUMENTS.rounds)
        alone = {group[0]: median(each[0] for each in samples[group]) for group in groups[:3]}
        print("Calls a second, alone:", ", ".join(f"{name} {rate:.2f}" for name, rate in alone.items()))
        for group in groups[3:]:
            shares = [median(each[i] for each in samples[group]) / alone[name] for i, name in enumerate(group)]
            print(f"{' beside '.join(group)}: {shares[0]:.2f} + {shares[1]:.2f} = {sum(shares):.2f} of their speeds")


def swap():
    """Under a limit that holds one of the two chat models."""
    with serving(["chat", "small"], "--kv-cache-tokens", "512", "--max-memory", ARGUMENTS.limit) as server:
        for turn, model in enumerate(["chat", "small"] * 8):
            started = time.perf_counter()
            assert server.ask(model, "Once", 1)[0] == 200
            seconds, ranks = time.perf_counter() - started, server.process.children()
            assert len(ranks) == ARGUMENTS.tp
            own, theirs = (sum(each.memory_info().rss for each in some) / 1e6 for some in ([server.process], ranks))
            print(f"Turn {turn}, {model}: {seconds:.1f} s; the server holds {own:.0f} MB, its ranks {theirs:.0f} MB")


if __name__ == "__main__":
    parts = {f"idle-{name}": partial(idle, name) for name in ("chat", "embed")}
    parts |= {each.__name__: each for each in (busy, swap)}
    parser = parser_for(__doc__, {"only": parts}, pairs=121)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--embedder", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--tp", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--limit", default="600MB")
    ARGUMENTS = parser.parse_args()
    for name in ARGUMENTS.only:
        parts[name]()
