"""How long a start takes: to the first token beside llama.cpp's Python binding, and reopening a saved folder."""

import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from unittest.mock import patch

import models
from engines import THREADS
from flags import parse_with_workspace, parser_for
from measurers import start_engine
from pairs import interleave, report

from shardwise import LLM

PROMPT = "The capital of France is"
OURS = f"import sys, shardwise as sw; print(sw.LLM(sys.argv[1]).generate({PROMPT!r}, max_tokens=1)[0].text)"
LLAMA_CPP = f"""
import sys, llama_cpp
llm = llama_cpp.Llama(sys.argv[1], n_threads={THREADS}, n_threads_batch={THREADS}, verbose=False)
print(llm({PROMPT!r}, max_tokens=1)["choices"][0]["text"])
"""
TRANSFORMERS = f"""
import sys
from transformers import AutoModelForCausalLM, AutoTokenizer
tokenizer, model = AutoTokenizer.from_pretrained(sys.argv[1]), AutoModelForCausalLM.from_pretrained(sys.argv[1])
print(tokenizer.decode(model.generate(**tokenizer({PROMPT!r}, return_tensors="pt"), max_new_tokens=1)[0]))
"""
OPEN = "import sys, time; from shardwise import LLM; t = time.time(); llm = LLM(sys.argv[1]); print(time.time() - t)"
COMMAND = Path(sys.executable).with_name("shardwise")
UNCACHED = {"SHARDWISE_CACHE_GB": "0"}


def until_output(*command, **variables):
    started = time.perf_counter()
    environment = os.environ | {"PYTHONUNBUFFERED": "1"} | variables
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) as process:
        assert process.stdout.read(1)
        elapsed = time.perf_counter() - started
        process.stdout.read()
    return elapsed


def warmed(measures):
    time.sleep(2)  # newer files are not cached
    interleave(measures, 1)
    return interleave(measures, ARGUMENTS.pairs)


def first_token(name):
    for kind in ARGUMENTS.kinds:
        path = models.gguf(name, kind, ARGUMENTS.workspace, ARGUMENTS.peers)
        samples = warmed(
            {
                "shardwise generate": partial(until_output, COMMAND, "generate", path, PROMPT, "--max-tokens", "1"),
                "LLM": partial(until_output, sys.executable, "-c", OURS, path),
                "llama.cpp": partial(until_output, ARGUMENTS.peers / "bin/python", "-c", LLAMA_CPP, path),
            }
        )
        for way in ("shardwise generate", "LLM"):
            report(f"{name} {kind} first token, {way} over llama.cpp", samples[way], samples["llama.cpp"], "s")


def first_opening(name):
    folder = models.folder(name, ARGUMENTS.workspace)
    codes = {"ours": OURS, "transformers": TRANSFORMERS}
    samples = warmed(
        {key: partial(until_output, sys.executable, "-c", codes[key], folder, **UNCACHED) for key in codes}
    )
    report(f"{name} first token without the cache, over transformers", *samples.values(), "s")


def reopen(name):
    def opening(folder):
        return float(subprocess.check_output([sys.executable, "-c", OPEN, folder]))

    def reading(folder):
        started = time.perf_counter()
        for path in folder.iterdir():
            with path.open("rb") as file:
                while file.readinto(buffer):
                    pass
        return time.perf_counter() - started

    buffer, source = bytearray(1 << 20), models.folder(name, ARGUMENTS.workspace)
    for kind in ARGUMENTS.quantize:
        saved, tiny = (ARGUMENTS.workspace / f"{each}-saved-{kind}" for each in (name, f"tiny-{name}"))
        for model, folder in [(name, saved), ("tiny", tiny)]:
            if not folder.exists():
                flags = ["--tokenizer", source, *["--quantize", kind] * (kind != "none")]
                subprocess.run(
                    [COMMAND, "convert", models.folder(model, ARGUMENTS.workspace), folder, *flags], check=True
                )
        samples = warmed(
            {"saved": partial(opening, saved), "tiny": partial(opening, tiny), "read": partial(reading, saved)}
        )
        added = [a - b for a, b in zip(samples["saved"], samples["tiny"], strict=True)]
        report(f"{name} {kind} opening, over one read", samples["saved"], samples["read"], "s")
        report(f"{name} {kind} opening less a tiny model's, over one read", added, samples["read"], "s")


def threads(name):
    def loading(path, quantize, count):
        started = time.perf_counter()
        with LLM(path, quantize=quantize, tp=1, threads=count):
            return time.perf_counter() - started

    folder = models.folder(name, ARGUMENTS.workspace)
    cases = {f"quantize={kind}": (folder, None if kind == "none" else kind) for kind in ARGUMENTS.quantize}
    cases |= {kind: (models.gguf(name, kind, ARGUMENTS.workspace, ARGUMENTS.peers), None) for kind in ARGUMENTS.kinds}
    with patch.dict(os.environ, UNCACHED):
        for case, arguments in cases.items():
            samples = warmed({count: partial(loading, *arguments, count) for count in (THREADS, 1)})
            report(f"{name} {case} first opening on {THREADS} threads, over one", *samples.values(), "s")


def decode(name):
    """The first engine packs its weights into its own memory, and the second maps what that one left."""
    folder = models.folder(name, ARGUMENTS.workspace)
    for kind in ARGUMENTS.quantize:
        start = partial(start_engine, ARGUMENTS.peers, "shardwise", folder, quantize=None if kind == "none" else kind)
        with tempfile.TemporaryDirectory(dir=ARGUMENTS.workspace) as os.environ["SHARDWISE_CACHE_DIR"], start() as own:
            own("decode")
            time.sleep(0.5)
            while list(Path(os.environ["SHARDWISE_CACHE_DIR"]).glob("models/*.part")):
                time.sleep(0.1)
            with start() as mapped:
                samples = warmed({"mapped": partial(mapped, "decode"), "own": partial(own, "decode")})
        report(f"{name} {kind} decode from the cache, over the rank's own memory", *samples.values(), "tokens/s")


if __name__ == "__main__":
    benchmarks = {each.__name__: each for each in (first_token, first_opening, reopen, threads, decode)}
    parts = {
        "only": list(benchmarks),
        "models": ["135M", "1B"],
        "kinds": ["q8_0", "q4_0"],
        "quantize": ["none", "int4"],
    }
    parser = parser_for(__doc__, parts)
    ARGUMENTS = parse_with_workspace(parser)
    for benchmark in ARGUMENTS.only:
        for model in ARGUMENTS.models:
            with tempfile.TemporaryDirectory(dir=ARGUMENTS.workspace) as os.environ["SHARDWISE_CACHE_DIR"]:
                benchmarks[benchmark](model)
