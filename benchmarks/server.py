"""Measures `shardwise serve`: beside LLM.generate and llama.cpp's server, and under lm-eval."""

import contextlib
import http.client
import json
import os
import random
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median

import models
from engines import THREADS
from flags import PEERS, parser_for
from pairs import interleave, report

import shardwise as sw

PROMPT_TOKENS, NEW_TOKENS = 128, 64
GREEDY = {"temperature": 0, "ignore_eos": True}


@contextlib.contextmanager
def serving(*command):
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    with subprocess.Popen([*command, "--port", str(port)], stdout=subprocess.DEVNULL) as process:
        try:
            while not is_up(port):
                assert process.poll() is None
                time.sleep(0.5)
            yield port
        finally:
            process.terminate()


def ours(folder, *flags):
    return serving(sys.executable, "-m", "shardwise", "serve", folder, "--tp", "2", "--log-level", "warning", *flags)


def call(port, path, body=None):
    connection = http.client.HTTPConnection("127.0.0.1", port)
    connection.request("POST" if body else "GET", path, body and json.dumps(body), {"Content-Type": "application/json"})
    return contextlib.closing(connection), connection.getresponse()


def is_up(port):
    with contextlib.suppress(OSError):
        closing, response = call(port, "/health")
        with closing:
            return response.status == 200


def streamed(port, prompt):
    """Returns the seconds to the first piece."""
    body = {"prompt": prompt, "max_tokens": NEW_TOKENS, "stream": True, "stream_options": {"include_usage": True}}
    started, (closing, response) = time.perf_counter(), call(port, "/v1/completions", body | GREEDY)
    with closing, response:
        lines = (line[6:] for line in response if line.startswith(b"data: {"))
        events, first = [next(lines)], time.perf_counter() - started
        events = list(map(json.loads, [*events, *lines]))
    assert events[-1]["usage"]["completion_tokens"] == NEW_TOKENS
    return first


def new_prompts(count):
    """No cache has seen them."""
    return [random.choices(range(100, 30_000), k=PROMPT_TOKENS) for _ in range(count)]


def over_http(port, clients):
    started = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        firsts = list(pool.map(partial(streamed, port), new_prompts(clients)))
    return clients * NEW_TOKENS / (time.perf_counter() - started), median(firsts)


def in_python(llm, clients):
    started = time.perf_counter()
    llm.generate(new_prompts(clients), max_tokens=NEW_TOKENS, **GREEDY)
    return clients * NEW_TOKENS / (time.perf_counter() - started), None


def speed(name):
    folder, program = models.folder(name, WORKSPACE), ARGUMENTS.peers / "llama-server/bin/llama-server"
    with ours(folder) as port, sw.LLM(folder, tp=2) as llm:
        for clients in (1, 8):
            with contextlib.ExitStack() as stack:
                peers = {}
                for kind, flash in ((kind, flash) for kind in ("bf16", "f16") for flash in ("on", "off")):
                    flags = f"-fa {flash} -t {THREADS} -np {clients} -c {256 * clients} -lv 0".split()
                    server = serving(program, "-m", models.gguf(name, kind, WORKSPACE, ARGUMENTS.peers), *flags)
                    peers[f"llama.cpp {kind}, flash {flash}"] = partial(over_http, stack.enter_context(server), clients)
                trials = interleave(peers, 2)
                best = max(trials, key=lambda label: max(trials[label]))
                measures = {"http": partial(over_http, port, clients), "python": partial(in_python, llm, clients)}
                samples = interleave(measures | {best: peers[best]}, ARGUMENTS.pairs)
            (rates, firsts), (direct, _), (their_rates, their_firsts) = (zip(*s, strict=True) for s in samples.values())
            report(f"{name}, {clients} clients, over LLM.generate", rates, direct, "tokens/s")
            report(f"{name}, {clients} clients, over {best}", rates, their_rates, "tokens/s")
            report("  its time to first token over ours", their_firsts, firsts, "s")


def harness(name):
    folder, words = models.folder(name, WORKSPACE), ["one", "two", "three", "four", "five", "six", "seven", "eight"]
    rows = [
        {"text": f"{words[a]} plus {words[b]} is", "choices": words, "label": a + b + 1}
        for a in range(3)
        for b in range(4)
    ]
    with tempfile.TemporaryDirectory() as scratch, ours(folder, "--dtype", "float32") as port:
        Path(scratch, "sums.jsonl").write_text("\n".join(map(json.dumps, rows)))
        task = {
            "task": "sums",
            "dataset_path": "json",
            "dataset_kwargs": {"data_files": {"test": f"{scratch}/sums.jsonl"}},
        }
        task |= {"test_split": "test", "output_type": "multiple_choice", "metric_list": [{"metric": "acc"}]}
        task |= {"doc_to_text": "text", "doc_to_choice": "choices", "doc_to_target": "label"}
        Path(scratch, "sums.yaml").write_text(json.dumps(task))
        scores = []
        for kind, settings in [
            ("hf", f"pretrained={folder},dtype=float32"),
            ("local-completions", f"model={folder},base_url=http://127.0.0.1:{port}/v1/completions"),
        ]:
            command = [ARGUMENTS.peers / "bin/lm_eval", "--model", kind, "--model_args", settings, "--device", "cpu"]
            command += ["--tasks", "sums", "--include_path", scratch, "--batch_size", "8", "--log_samples"]
            offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "HF_DATASETS_CACHE": scratch}
            subprocess.run([*command, "--output_path", f"{scratch}/{kind}"], check=True, env=offline)
            samples = map(json.loads, next(Path(scratch, kind).rglob("samples_*")).read_text().splitlines())
            scores.append([(float(score), greedy) for each in samples for score, greedy in each["filtered_resps"]])
    gap = max(abs(a[0] - b[0]) + (a[1] != b[1]) for a, b in zip(*scores, strict=True))
    print(f"{name}, lm-eval: {len(scores[0])} log-likelihoods differ from its hf model's by at most {gap:.1e}")
    assert gap < 1e-3


if __name__ == "__main__":
    parts = {each.__name__: each for each in (speed, harness)}
    parser = parser_for(__doc__, {"only": parts})
    parser.add_argument("--model", choices=["135M", "1B"], default="135M")
    parser.add_argument("--peers", type=Path, default=PEERS)
    ARGUMENTS = parser.parse_args()
    WORKSPACE = ARGUMENTS.peers / "models"
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    for part in ARGUMENTS.only:
        parts[part](ARGUMENTS.model)
