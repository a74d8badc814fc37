"""Measures what probing costs. See docs/performance.md."""

import os
import subprocess
import sys
import tempfile
from statistics import median

import transformers
from flags import parser_for
from huggingface_hub.constants import HF_HOME
from pairs import interleave

import shardwise as sw

MODELS = ["google/vit-base-patch16-224", "google-bert/bert-base-uncased"]
LOAD = """
import sys, time, shardwise as sw
started = time.perf_counter()
sw.load(sys.argv[1], tp=2)
print(time.perf_counter() - started)
"""
# The same load, handed the plan that probing would find. A plan= would be checked, which is most of the probe's work.
WITHOUT_PROBING = """
import sys, shardwise.autoshard.api as api
split = api._split
def unprobed(build, *others):
    def build_and_skip(available):
        from shardwise.autoshard.planner import Planner  # as late as load imports it
        from shardwise.sharding.plan import read_plan
        Planner.plan = lambda *_: read_plan(sys.argv[2])
        return build(available)
    return split(build_and_skip, *others)
api._split = unprobed
"""
PLAN = """
import re, sys, time, pathlib, shardwise as sw
started = time.perf_counter()
plan = sw.plan(sys.argv[1], tp=8, model_class="AutoModelForCausalLM")
seconds = time.perf_counter() - started
peak = re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())
print(f"{seconds:.1f} s and {int(peak[1]) * 1024 / 1e9:.2f} GB, imports included; {plan.sharded_fraction:.0%} split")
"""
VISION_LANGUAGE = "HuggingFaceTB/SmolVLM-256M-Instruct"
PROBE = """
import sys, time, shardwise as sw
from shardwise.autoshard.planner import Planner
plan = Planner.plan
def timed(*arguments):
    started = time.perf_counter()
    found = plan(*arguments)
    print(time.perf_counter() - started)
    return found
Planner.plan = timed
sw.plan(sys.argv[1], tp=2)
"""


def run(code, *arguments, cache=None):
    """With no plans on disk, unless `cache` has some."""
    with tempfile.TemporaryDirectory() as empty:
        environment = os.environ | {"HF_HOME": HF_HOME, "XDG_CACHE_HOME": cache or empty}
        return subprocess.check_output([sys.executable, "-c", code, *arguments], text=True, env=environment).strip()


def probing(name, rounds):
    with tempfile.NamedTemporaryFile("w") as plan:
        print(sw.plan(name, tp=2).to_json(), file=plan, flush=True)
        loads = {code: lambda code=code: float(run(code, name, plan.name)) for code in (LOAD, WITHOUT_PROBING + LOAD)}
        probed, unprobed = interleave(loads, rounds).values()
    added = median(a - b for a, b in zip(probed, unprobed, strict=True))
    print(f"{name} loads in {median(probed):.1f} s, of which probing adds {added:.1f} s", flush=True)


def cached_plan(rounds):
    def first_and_second():
        with tempfile.TemporaryDirectory() as cache:
            return [float(run(PROBE, VISION_LANGUAGE, cache=cache)) for _ in range(2)]

    first, second = map(median, zip(*(first_and_second() for _ in range(rounds)), strict=True))
    print(f"{VISION_LANGUAGE} is probed in {first:.1f} s, and the next process has its plan in {second:.2f} s")


def large_plan():
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64, "num_key_value_heads": 8}
    with tempfile.TemporaryDirectory() as folder:
        transformers.LlamaConfig(**sizes, num_hidden_layers=80, vocab_size=128256).save_pretrained(folder)
        print(f"Planning Llama-3-70B's shape for 8 ranks: {run(PLAN, folder)}")


if __name__ == "__main__":
    parts = ["probing", "cache", "70B"]
    parser = parser_for(__doc__, {"only": parts})
    arguments = parser.parse_args()
    for model_name in MODELS if "probing" in arguments.only else ():
        probing(model_name, arguments.pairs)
    if "cache" in arguments.only:
        cached_plan(arguments.pairs)
    if "70B" in arguments.only:
        large_plan()
