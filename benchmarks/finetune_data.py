"""The peak memory of reading and tokenizing data for `finetune`, in each file type, at two sizes.

python benchmarks/finetune_data.py               memory, for 20,000 and 200,000 rows of about 1 kB
python benchmarks/finetune_data.py --speed       chats a second, on one core and on all

For memory, most of a row is a column that is read but not trained, so that large files take little time.
"""

import argparse
import contextlib
import csv
import gzip
import io
import json
import multiprocessing
import os
import random
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from datetime import datetime
from pathlib import Path

from transformers import AutoTokenizer

from shardwise.cli.finetune.data import encode_data
from shardwise.cli.finetune.data_source import DataOptions, DataSource
from shardwise.cli.finetune.encoder import Encoder
from shardwise.cli.finetune.training_template import TrainingTemplate

FILES = ["data.jsonl", "data.jsonl.gz", "data.json", "data.csv", "data.parquet", "saved"]
WORDS = "the of a ship parrot sails over water and finds some crackers in every harbour".split()  # noqa: SIM905


def write(path, count):
    generator = random.Random(0)
    rows = [
        {"text": " ".join(generator.choices(WORDS, k=12)), "notes": generator.randbytes(480).hex()}
        for _ in range(count)
    ]
    if path.suffix in (".parquet", ""):
        import datasets

        datasets.disable_progress_bars()
        table = datasets.Dataset.from_list(rows)
        return table.to_parquet(path, batch_size=count) if path.suffix else table.save_to_disk(path)  # one row group
    with gzip.open(path, "wt", compresslevel=1) if path.suffix == ".gz" else path.open("w") as file:
        if path.suffix == ".csv":
            csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
        else:
            file.write(json.dumps(rows) if path.suffix == ".json" else "\n".join(map(json.dumps, rows)))


def encode(path, cpus, ignored):
    """The digest, the seconds, and the peak memory in MB of this process and of the largest that helped it."""
    os.sched_setaffinity(0, cpus)
    began, source = time.monotonic(), DataSource(str(path), options=DataOptions(ignore_column=ignored))
    with contextlib.redirect_stderr(io.StringIO()):
        tokens = encode_data(source, ENCODER, path.with_name("tokens"))
    peaks = [
        resource.getrusage(each).ru_maxrss * 1024 / 1e6 for each in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)
    ]
    return tokens.digest, time.monotonic() - began, *peaks


def in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *arguments).result()


def measure_memory(names, rows):
    digests = set()
    for name in names:
        for count in (rows, 10 * rows):
            with tempfile.TemporaryDirectory() as folder:
                in_new_process(write, path := Path(folder, name), count)
                size = sum(each.stat().st_size for each in Path(folder).rglob("*")) / 1e6
                digest, _, own, helper = in_new_process(encode, path, os.sched_getaffinity(0), ["notes"])
            digests.add(digest)
            print(f"{name:14} {size:4.0f} MB: peak {own:4.0f} MB, and {helper:4.0f} MB in a helper", flush=True)
    assert len(digests) == 2, "The file types gave different tokens."


def measure_speed(rows):
    generator, cpus = random.Random(0), sorted(os.sched_getaffinity(0))
    chats = ([" ".join(generator.choices(WORDS, k=60)) for _ in range(4)] for _ in range(rows))
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "chats.jsonl")).write_text("\n".join(json.dumps({"messages": each}) for each in chats))
        for used in (cpus[:1], cpus):
            digest, seconds, *_ = in_new_process(encode, path, used, None)
            print(f"{len(used)} of {len(cpus)} cores: {rows / seconds:,.0f} chats a second, digest {digest[:12]}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rows", type=int, default=20_000)
    parser.add_argument("--files", nargs="+", default=FILES, choices=FILES)
    parser.add_argument("--speed", action="store_true")
    given = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(given.model)
    ENCODER = Encoder(TrainingTemplate(tokenizer, None, datetime.now()), [tokenizer.eos_token_id], len(tokenizer), 2048)
    measure_speed(given.rows) if given.speed else measure_memory(given.files, given.rows)
