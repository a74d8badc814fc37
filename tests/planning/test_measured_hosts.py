"""Shares and stages for CPU hosts with made-up speeds."""

import pytest
from transformers import LlamaConfig

from shardwise.config import Options
from shardwise.distributed.link_speed import Link
from shardwise.host import Host
from shardwise.planning.devices import AvailableDevices, Machine, Speed, memory_on
from shardwise.planning.model_config import ModelConfig
from shardwise.planning.shares import balanced_shares
from shardwise.planning.timing import Timing
from shardwise.sharding.grid import Grid
from shardwise.sharding.ranges import consecutive

GIGABIT, WIFI = Link(125e6, 1e-4), Link(20e6, 5e-3)


@pytest.fixture(autouse=True)
def _real_shares(monkeypatch):
    monkeypatch.setattr("shardwise.planning.devices.balanced_shares", balanced_shares)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """2.5 GB of weights."""
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "num_key_value_heads": 8}
    config = LlamaConfig(vocab_size=64_000, max_position_embeddings=131_072, dtype="bfloat16", **sizes)
    config.save_pretrained(path := tmp_path_factory.mktemp("measured"))
    return path


def laid_out(folder, bandwidths, gigabytes=(64, 64), ranks=(1, 1), network=GIGABIT, **options):
    machines = [
        Machine(str(index), own, [], None, "avx2", Speed(1e9 * rate, 1e9 * rate, 1e12))
        for index, (own, rate) in enumerate(zip(consecutive(ranks), bandwidths, strict=True))
    ]
    free = {memory_on(index, "cpu"): (int(1e9 * size), "a host") for index, size in enumerate(gigabytes)}
    available = AvailableDevices([["cpu"] * sum(ranks)], free, [], machines, network=network)
    model_config = ModelConfig(folder, Options(**options), Host(), available)
    return model_config, model_config.settle_split(model_config.lay_out(model_config.expected_weights()))


@pytest.mark.parametrize(
    ("bandwidths", "settings", "shares"),
    [
        ((20, 20), {"gigabytes": (5, 64)}, [1, 1]),  # though the first has no room for half of the longest context
        ((20, 10), {}, [24, 12]),
        ((20, 10), {"shares": [1, 3]}, [1, 3]),
        ((20, 20), {"ranks": (2, 1)}, [12, 12, 24]),
    ],
)
def test_shares_follow_the_bandwidth(folder, bandwidths, settings, shares):
    assert list(laid_out(folder, bandwidths, **settings)[1].shares) == shares


@pytest.mark.parametrize("options", [{}, {"tp": 1, "pp": 2}, {"max_context": 30_000}])
def test_a_fast_host_takes_only_what_it_has_room_for(folder, options):
    model_config, layout = laid_out(folder, (40, 10), (1.6, 64), **options)
    assert layout.fit_cache(model_config.free_memory).context >= options.get("max_context", 8192)
    assert 0.2 < layout.shares[0] / sum(layout.shares) < 0.55


def test_matching_shares_are_estimated_to_be_faster(folder):
    def seconds(**options):
        model_config, layout = laid_out(folder, (20, 10), network=Link(1e12, 0), tp=2, **options)
        return Timing(layout, model_config.available, 16, None).seconds_per_token(1)

    assert seconds(shares=[1, 1]) / seconds() == pytest.approx(1.5, abs=0.03)


def test_a_slow_link_brings_stages(folder, caplog):
    assert laid_out(folder, (20, 20))[1].grid == Grid(2)
    assert not caplog.messages
    model_config, layout = laid_out(folder, (20, 20), ranks=(2, 2), network=WIFI)
    assert layout.grid == model_config.options.grid_of(4) == Grid(2, 2)
    assert "5 ms one way" in caplog.messages[0] and "runs in stages" in caplog.messages[0]
    assert laid_out(folder, (20, 20), network=WIFI, tp=2)[1].grid == Grid(2)
    assert caplog.messages[1].endswith("ms with tp=1, pp=2.")
    assert laid_out(folder, (20, 20), network=WIFI, draft=str(folder))[1].grid == Grid(1, 2)
