"""Measures `shardwise finetune --lora` beside TRL's SFTTrainer with its defaults. See docs/performance.md.

Each runs unchanged in a process of its own, and waits after every optimizer step until its next turn.
"""

import argparse
import contextlib
import json
import multiprocessing.connection
import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

from pairs import interleave, report

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WORDS = [(12, 25), (30, 40), (8, 70), (60, 45), (20, 110), (15, 150), (110, 90), (40, 260)]  # of a prompt and its reply
OURS = {"shardwise": [], "shardwise with --mixed-precision bf16": ["--mixed-precision", "bf16"]}


def write_chats(path):
    """One batch, so that every step has the same tokens. Both tools train on the replies alone."""
    words = iter(" ".join(topics.values()).split())

    def turn(role, count):
        return [{"role": role, "content": " ".join(next(words) for _ in range(count))}]

    chats = [{"prompt": turn("user", asked), "completion": turn("assistant", said)} for asked, said in WORDS]
    path.write_text("".join(json.dumps(each) + "\n" for each in chats))
    return chats


def serve(name, data, address):
    from torch.optim.optimizer import register_optimizer_step_post_hook

    connection, output = multiprocessing.connection.Client(address), f"{data}.{os.getpid()}"

    def wait(*_):
        connection.send(None)
        if not connection.recv():
            os._exit(0)

    register_optimizer_step_post_hook(wait)
    if name in OURS:
        from shardwise.cli.app import main

        flags = ["--lora", "--batch-size", str(len(WORDS)), "--steps", "99", "--output", output, *OURS[name]]
        sys.argv[1:] = ["finetune", MODEL, data, *flags]
        return main()
    import datasets
    import peft
    import trl

    settings = trl.SFTConfig(output, max_steps=99, use_cpu=True, disable_tqdm=True)  # it refuses bf16 without use_cpu
    lora = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    rows = datasets.Dataset.from_list(list(map(json.loads, Path(data).read_text().splitlines())))
    return trl.SFTTrainer(MODEL, settings, train_dataset=rows, peft_config=lora).train()


@contextlib.contextmanager
def running(name, data, trained_tokens):
    """Yields a function that gives the trained tokens per second."""
    environment = os.environ | {"HF_HUB_DISABLE_TELEMETRY": "1"}
    if name in OURS:  # as under torchrun, so that the command's process is its one rank
        with socket.create_server(("127.0.0.1", 0)) as free:
            environment |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
        environment |= {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "LOCAL_WORLD_SIZE": "1"}
    with multiprocessing.connection.Listener(family="AF_UNIX") as listener:
        command = [sys.executable, __file__, "--serve", name, data, listener.address]
        with subprocess.Popen(command, env=environment), listener.accept() as connection:
            connection.recv()

            def measure():
                started = time.perf_counter()
                connection.send(True)
                connection.recv()
                return trained_tokens / (time.perf_counter() - started)

            yield measure
            connection.send(False)


def compare(pairs):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        chats = write_chats(data := Path(folder, "chats.jsonl"))
        lengths = [len(tokenizer.apply_chat_template(each["prompt"] + each["completion"]).input_ids) for each in chats]
        trained = sum(len(tokenizer.encode(each["completion"][0]["content"])) + 1 for each in chats)
        print(f"The chats have {lengths} tokens, of which {trained} are trained", flush=True)
        measures = {name: stack.enter_context(running(name, data, trained)) for name in [*OURS, "TRL"]}
        samples = interleave(measures, pairs)
    for name in OURS:
        report(f"{name} over TRL", samples[name], samples["TRL"], "trained tokens/s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=9)
    parser.add_argument("--serve", nargs=3, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    serve(*arguments.serve) if arguments.serve else compare(arguments.pairs)
