"""`shardwise plan` with stages, replicas and experts, and for a described cluster."""

import re
import shlex
from pathlib import Path

import pytest
from transformers import AutoConfig
from typer.testing import CliRunner

import shardwise as sw
from shardwise.backends.platform import Overheads
from shardwise.backends.registry import PLATFORMS
from shardwise.cli.app import app
from shardwise.sharding.sizes import ARITHMETIC, BANDWIDTH, LATENCY, SIZE
from support.models import SIZES

ROOT = Path(__file__).parents[2]
PAGES = "".join((ROOT / page).read_text() for page in ("docs/guides/cluster-planning.md", "docs/guides/multi-host.md"))
GUIDE = re.findall(r"```console\n\$ shardwise plan (.*?[^\\])\n(.*?)```", PAGES, re.S)
# The tiny Llama in float32: four heads of 16, two KV heads, two layers and 100 words.
ATTENTION, MLP, HEAD = 2 * 64 * 64 + 2 * 32 * 64, 3 * 64 * 96, 100 * 64
READ = 2 * (ATTENTION + MLP) + HEAD
INSTANT = (
    "--devices cpu --memory-bandwidth 1PB/s --flops 1PFLOP/s --link-bandwidth 1PB/s --link-latency 1ns "
    "--network-bandwidth 1PB/s --network-latency 1ns --hosts 4 --devices-per-host 1 --context 10 --batch 1"
)


def instant(flags):
    """With INSTANT's value for each flag that is not given, since a flag may come only once."""
    return " ".join(
        [*(each for each in re.findall(r"--\S+ \S+", INSTANT) if each.split()[0] not in flags.split()), flags]
    )


def run(model, flags):
    return CliRunner().invoke(app, ["plan", str(model), *shlex.split(flags)], catch_exceptions=False).stdout


def rows(output):
    return [line.replace(",", "").split() for line in output.splitlines() if re.match(r" +\d+ ", line)]


@pytest.fixture
def plan(tmp_path):
    def on_tiny(flags, family="llama", **changes):
        AutoConfig.for_model(family, vocab_size=100, **SIZES[family] | changes).save_pretrained(tmp_path)
        return run(tmp_path, flags)

    return on_tiny


@pytest.fixture
def no_overheads(monkeypatch):
    for platform in PLATFORMS.values():
        monkeypatch.setattr(platform, "overheads", Overheads(1, 1, 0, 0, 0))


def test_stages_and_replicas(plan):
    output = plan("--devices cpu --tp 1 --pp 3 --dp 2", num_hidden_layers=6)
    # Replica, stage, layers, token ids and kB of weights. A layer has 123,392 bytes, and a table 25,600.
    stages = [["0", "0-1", "100", "272.4"], ["1", "2-3", "0", "246.8"], ["2", "4-5", "100", "272.6"]]
    assert [row[2:5] + row[8:10] for row in rows(output)] == [[each, *stage] for each in "01" for stage in stages]
    assert "65536 tokens in each replica (201.3 MB in all)" in output


def test_whole_experts_and_a_cache_split_by_position(plan):
    output = plan("--devices cpu --tp 4 --expert-parallel", "mixtral", num_local_experts=8)
    assert [row[2:6] + row[-2:] for row in rows(output)] == [["1", "2", "2", "96", "128", "B"]] * 4
    assert "for one token in 4" in output


def test_replicas_of_a_models_own_code_share_one_plan(plan):
    assert sw.Plan.from_json(plan("--devices cpu,cpu,cpu --dp 3 --json")).tp == 1
    assert "Each of the 3 replicas" in plan("--devices cpu --tp 1 --dp 3 --model-class LlamaModel")


@pytest.mark.parametrize(
    ("quantity", "texts", "value"),
    [
        (SIZE, ["80GB", "80 GB", "0.08TB", "8e4MB"], 80e9),
        (SIZE, ["80GiB"], 80 * 2**30),
        (BANDWIDTH, ["50GB/s", "400Gb/s", "400Gbit/s", "400Gbps", ".05TB/s"], 50e9),
        (ARITHMETIC, ["2TFLOP/s", "2 TFLOPS"], 2e12),
        (LATENCY, ["2ms", "2000us", "2000µs", "0.002s"], 2e-3),
    ],
)
def test_units(quantity, texts, value):
    assert [quantity.read("It", text) for text in texts] == pytest.approx([value] * len(texts))


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        *((f"--device-memory {text}", "--device-memory") for text in ("80", "80Gb", "80GB/s", "-1GB", "1e999GB")),
        *((f"--network-bandwidth {text}", "--network-bandwidth") for text in ("400gb/s", "400GB", "0GB/s")),
        ("--hosts 0", "--hosts"),
        ("--hosts 200", "at most 256"),
        ("--hosts 1 --batch 0", "--batch"),
        ("--hosts 1 --context 1025", "1024"),
        ("--batch 4", "Give --hosts"),
        ("--hosts 1 --devices cuda:0", "cpu or cuda"),
        ("--hosts 1 --tp 16", "needs 16 devices"),
        ("--hosts 1 --dp 3", "Give --tp"),
        ("--hosts 1 --backend reference", "no estimate"),
        ("--hosts 1 --json", "described cluster cannot"),
        ("--devices cpu --pp 2 --json", "pp cannot"),
        ("--cluster ray", "does not contact"),
    ],
)
def test_refusals(plan, flags, named):
    with pytest.raises(sw.ShardwiseError, match=named):
        plan(flags)


@pytest.mark.parametrize(
    ("flags", "family", "milliseconds"),
    [
        ("--tp 1 --memory-bandwidth 1MB/s", "llama", (4 * READ + 10 * 512) / 1e3),
        ("--tp 2 --memory-bandwidth 1MB/s", "llama", (4 * READ + 10 * 512) / 2e3),
        ("--tp 2 --devices-per-host 2 --host-bandwidth 1MB/s", "llama", (4 * READ + 10 * 512) / 1e3),
        # One request keeps only one of the host's devices busy.
        ("--tp 1 --pp 2 --devices-per-host 2 --host-bandwidth 1MB/s", "llama", (4 * READ + 10 * 512) / 1e3),
        ("--tp 1 --flops 1MFLOP/s", "llama", (2 * READ + 2 * 10 * 4 * 64) / 1e3),
        ("--tp 1 --memory-bandwidth 1MB/s", "mixtral", (4 * (READ + 2 * MLP + 2 * 4 * 64) + 10 * 512) / 1e3),
        ("--tp 1 --memory-bandwidth 1MB/s --context 1000", "ministral", (4 * READ + (5 + 1000) * 256) / 1e3),
        # Two sums in each layer, and one each for the order, the table and the samples.
        ("--tp 2 --network-latency 10ms", "llama", 7 * 10),
        ("--tp 4 --network-latency 10ms --cache-split positions", "llama", (7 + 2 * 3) * 10),
        ("--tp 2 --network-bandwidth 1Mb/s", "llama", 5 * 64 * 32 / 1e3),
        ("--tp 4 --network-latency 10ms --link-latency 1ms --devices cuda --devices-per-host 2", "llama", 7 * (20 + 2)),
        ("--tp 1 --pp 2 --network-latency 10ms --network-bandwidth 1Mb/s", "llama", 2 * 10 + 64 * 32 / 1e3),
    ],
)
def test_each_term_of_the_time(plan, no_overheads, flags, family, milliseconds):
    [row] = rows(plan(instant(flags), family))
    assert float(row[-3]) == pytest.approx(milliseconds, abs=0.06)


def test_stages_and_replicas_divide_the_batch(plan, no_overheads):
    slow = instant("--flops 1MFLOP/s --batch 8 --tp 1")
    rates = [float(rows(plan(f"{slow} {flags}"))[0][-1]) for flags in ("--pp 2", "--dp 4")]
    layer = 2 * (ATTENTION + MLP) + 10 * 4 * 64
    assert rates == pytest.approx([1e6 / (layer + 2 * HEAD), 4e6 / (2 * layer + 2 * HEAD)], abs=0.1)


def test_busy_replicas_divide_their_hosts_bandwidth(plan, no_overheads):
    flags = "--tp 1 --dp 2 --devices-per-host 2 --memory-bandwidth 10MB/s --host-bandwidth 15MB/s --batch"
    rates = [float(rows(plan(instant(f"{flags} {batch}")))[0][-1]) for batch in (1, 2)]
    assert rates == pytest.approx([each / (4 * READ + 10 * 512) for each in (10e6, 15e6)], abs=0.06)


def test_the_cache_is_the_one_that_llm_would_get(plan, monkeypatch):
    monkeypatch.setattr("shardwise.host.Host.free_memory", lambda _: (120_000_000, "this test"))
    [row] = rows(plan("--devices cpu --tp 2 --devices-per-host 2 --device-memory 60MB"))
    assert int(row[6]) < 65_536
    assert f"a cache of {row[6]} tokens" in plan("--devices cpu --tp 2")


def test_a_batch_beyond_the_default_cache_or_the_step(plan):
    output = plan("--devices cpu --hosts 1 --batch 200 --context 1000 --kv-dtype int8")
    assert f"--tp 1 --devices cpu --kv-cache-tokens {128 * 1008} --kv-dtype int8\nOnly 128 requests" in output


@pytest.mark.parametrize(("command", "shown"), GUIDE, ids=range(len(GUIDE)))
def test_the_guide_shows_real_output(command, shown, monkeypatch):
    monkeypatch.chdir(ROOT)
    assert run(*command.replace("\\\n", "").split(" ", 1)).split() == shown.split()


@pytest.mark.parametrize(
    ("model", "flags", "expected"),
    [
        ("405b", "--hosts 2 --tp 16 --batch 8 --context 4096 --device-memory 66GB", "--cache-split heads"),
        ("70b", "--hosts 7 --devices-per-host 1 --device-memory 24GB", "--hosts 8"),
        ("70b", "--hosts 1 --devices-per-host 2 --dp 2", "fit with: --tp 2 --dp 1 --quantize int8"),
    ],
)
def test_advice(model, flags, expected):
    assert expected in run(ROOT / f"examples/llama-3.1-{model}", flags)


def test_torchrun_spreads_a_stage_that_ray_keeps_on_one_host(plan):
    flags = instant("--hosts 2 --devices-per-host 2 --tp 2 --network-latency 1s --cluster")
    on_ray, under_torchrun = (float(rows(plan(f"{flags} {cluster}"))[0][-3]) for cluster in ("ray", "torchrun"))
    assert on_ray < 1000 < under_torchrun
