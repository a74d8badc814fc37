"""Measures a client's token rate at `shardwise serve` beside demanding clients, and beside an ordinary one."""

import argparse
import collections
import contextlib
import http.client
import itertools
import json
import multiprocessing
import os
import random
import re
import subprocess
import sys
import threading
import time

import psutil
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer

LEAST_RATIO = 0.5
STREAM = {"stream": True, "ignore_eos": True, "temperature": 0}


def ids(count, vocabulary):
    return random.choices(range(vocabulary // 2, vocabulary), k=count)


def optional_keys(count):
    """A new schema each time, so that no cache has it."""
    keys = {f"key_{random.getrandbits(32)}": {"type": "integer"} for _ in range(count)}
    schema = {"type": "object", "properties": keys, "additionalProperties": False}
    return {"type": "json_schema", "json_schema": {"schema": schema}}


def neighbours(tokenizer):
    """By name: the status that each should get, and a function that gives its next body."""
    size = tokenizer.get_vocab_size()
    stray, special = (tokenizer.token_to_id("\xc3"), tokenizer.token_to_id("<|im_start|>"))
    long_prompt, biases = ids(4000, size), {str(token): 0.5 for token in range(size)}

    def same(body):
        encoded = body if isinstance(body, bytes) else json.dumps(body).encode()
        return lambda: encoded

    def forced(token):
        return same({"prompt": long_prompt, "max_tokens": 500, "logit_bias": {token: 100}} | STREAM)

    def schema(keys):
        return lambda: {"prompt": "A record:", "max_tokens": 64, "response_format": optional_keys(keys)}

    chat = b'{"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1, '
    return {
        "ordinary": (200, lambda: {"prompt": ids(32, size), "max_tokens": 64} | STREAM),
        "200 prompts, a full logit_bias": (200, same({"prompt": ["Once upon"] * 200, "logit_bias": biases})),
        "new 4,000-token prompts": (200, lambda: {"prompt": ids(4000, size), "max_tokens": 1} | STREAM),
        "500 stray bytes after 4,000 tokens": (200, forced(stray)),
        "500 special tokens after 4,000": (200, forced(special)),
        "an unread stream, n=128": (200, same({"prompt": "Once", "n": 128, "max_tokens": 30_000} | STREAM)),
        "10,000 optional keys": (400, schema(10_000)),
        "600 optional keys": (200, schema(600)),
        "30 MB of token ids": (400, same(b'{"prompt": [%s1]}' % (b"12345," * 5_000_000))),
        "30 MB of empty lists": (400, same(chat + b'"metadata": {"a": [%s1]}}' % (b"[]," * 10_000_000))),
        "another site's name": (403, same({"prompt": "Once"})),
    }


@contextlib.contextmanager
def call(port, path, body=None, **headers):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        body = json.dumps(body) if isinstance(body, dict) else body
        connection.request("POST" if body else "GET", path, body, {"Content-Type": "application/json"} | headers)
        with connection.getresponse() as response:
            yield response


def keep_asking(port, name, body, statuses):
    """In a process of its own. After a refusal it waits a tenth of a second."""
    random.seed()
    path = "/v1/chat/completions" if "lists" in name else "/v1/completions"
    headers = {"Host": "other.example", "Origin": "http://other.example"} if "site" in name else {}
    while True:
        with call(port, path, body(), **headers) as response:
            statuses.put(response.status)
            if "unread" in name:
                time.sleep(3600)
            response.read()
        time.sleep(0.1 * (response.status != 200))


def token_times(port, letter, seconds):
    """When each token came. Its requests are short, so that the wait for a place in the batch counts too."""
    times = [time.perf_counter()]
    body = {"prompt": "The capital of France is", "max_tokens": 32, "logit_bias": {letter: 100}} | STREAM
    while True:
        with call(port, "/v1/completions", body) as response:
            assert response.status == 200
            for line in response:
                times += [time.perf_counter()] * line.startswith(b"data: {")
                if times[-1] > times[0] + seconds:
                    return times


@contextlib.contextmanager
def watching(processes):
    """Gives a list, which in the end has each one's CPU seconds and the most megabytes that it grew by."""
    results, is_done = [], threading.Event()
    cpu, start = [sum(each.cpu_times()[:4]) for each in processes], [each.memory_info().rss for each in processes]
    peaks = list(start)

    def watch():
        while not is_done.wait(0.05):
            peaks[:] = map(max, peaks, (each.memory_info().rss for each in processes))

    threading.Thread(target=watch, daemon=True).start()
    yield results
    is_done.set()
    for each, seconds, before, peak in zip(processes, cpu, start, peaks, strict=True):
        results.append((sum(each.cpu_times()[:4]) - seconds, (peak - before) / 1e6))


def wait_until_idle(port):
    while True:
        with call(port, "/metrics") as response:
            text = response.read()
        if len(re.findall(rb"sequences_(?:admitted|running){.*} 0\.0", text)) == 2:
            return
        time.sleep(0.1)


def measure(port, processes, letter, name, body):
    if "after 4,000" in name:  # so that those tokens come within the time
        with call(port, "/v1/completions", json.loads(body()) | {"max_tokens": 1}) as response:
            response.read()
    forks = multiprocessing.get_context("fork")
    statuses, seen = forks.SimpleQueue(), collections.Counter()
    neighbour = forks.Process(target=keep_asking, args=(port, name, body, statuses), daemon=True)
    neighbour.start()
    with watching(processes) as costs:
        times = token_times(port, letter, ARGUMENTS.seconds)
    assert neighbour.is_alive()
    while not statuses.empty():
        seen[statuses.get()] += 1
    neighbour.kill()
    neighbour.join()
    wait_until_idle(port)
    longest = max(later - earlier for earlier, later in itertools.pairwise(times))
    return (len(times) - 1) / (times[-1] - times[0]), longest, costs, dict(seen)


def main():
    folder = ARGUMENTS.model
    if not os.path.isdir(folder):  # noqa: PTH112
        folder = snapshot_download(folder, allow_patterns=["*.json", "*.safetensors", "*.txt"])
    tokenizer = Tokenizer.from_file(f"{folder}/tokenizer.json")
    command = [sys.executable, "-m", "shardwise", "serve", folder, "--tp", str(ARGUMENTS.tp), "--port", "0"]
    command += ["--log-level", "warning"]
    misses = []
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server, contextlib.ExitStack() as stack:
        stack.callback(server.kill)
        port, letter = int(server.stdout.readline().rpartition(":")[2]), tokenizer.token_to_id("a")
        token_times(port, letter, 2)
        with call(port, "/status") as response:
            processes = [psutil.Process(server.pid), psutil.Process(json.load(response)["ranks"][0]["pid"])]
        print("| Beside | Tokens/s | Ratio | Longest wait | Server's CPU | Server grew | Rank 0 grew | Its answers |")
        print("|---" * 8 + "|")
        usual = None
        for name, (status, body) in neighbours(tokenizer).items():
            if usual and not any(word in name for word in ARGUMENTS.only):
                continue
            rate, longest, [(cpu, grown), (_, rank_grown)], seen = measure(port, processes, letter, name, body)
            usual = usual or rate
            figures = f"{rate:.1f} | {rate / usual:.2f} | {longest:.2f} s | {cpu:.1f} s | {grown:.0f} MB"
            print(f"| {name} | {figures} | {rank_grown:.0f} MB | {seen} |", flush=True)
            misses += [name] * (rate < LEAST_RATIO * usual or bool(seen.keys() - {status}))
    sys.exit(f"Under {LEAST_RATIO} of the rate, or wrongly answered: {'; '.join(misses)}" if misses else 0)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="one with SmolLM2's tokenizer")
    parser.add_argument("--tp", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=12, help="beside each")
    parser.add_argument("--only", nargs="+", default=[""], help="words of the neighbours' names")
    ARGUMENTS = parser.parse_args()
    main()
