"""Plans on disk: a hit only for the very same model and code, and no harm from a cache that is damaged."""

import json
import os
import subprocess
import sys
import time

import pytest
import torch
from torch import nn
from torch.nn import functional
from transformers.models.llama import modeling_llama

import shardwise as sw
from shardwise.autoshard.probe.cache import probe_key
from shardwise.autoshard.probe.subject import Subject
from shardwise.sharding.plan import read_plan
from support import custom
from support.models import PROMPT, assert_close, tiny

OWN_CODE = """
from pathlib import Path
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

class OwnConfig(PreTrainedConfig):
    model_type = "own"

class OwnModel(PreTrainedModel):
    config_class = OwnConfig

    def __init__(self, config):
        super().__init__(config)
        self.table, self.up, self.down = nn.Embedding(100, 8), nn.Linear(8, 12), nn.Linear(12, 8)
        self.post_init()

    def forward(self, input_ids):
        x = self.up(self.table(input_ids))
        return self.down(x.softmax(-1) if Path(self.config.switch).read_text() == "softmax" else x.relu())
"""


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(sw, "_IMPORTED_NS", time.time_ns() + 10**9)  # someone may edit the source while tests run
    return tmp_path / "cache" / "shardwise" / "digests"


@pytest.fixture
def probes(monkeypatch):
    made, init = [], Subject.__init__
    monkeypatch.setattr(Subject, "__init__", lambda *args: made.append(init(*args)))
    return made


@pytest.fixture(scope="module")
def small():
    return tiny(num_hidden_layers=1, max_position_embeddings=24)


def test_a_second_load_is_not_probed(small, probes):
    first = read_plan(sw.plan(small, tp=2))
    with sw.parallelize(small, tp=2) as model:
        ids = torch.tensor([PROMPT])
        assert_close(model(ids).logits, small(ids).logits)
        assert read_plan(model.plan) == first
        assert read_plan(model.plan).checked == first.checked != frozenset()
    assert len(probes) == 1
    assert sw.plan(small, tp=2, shares=[1, 3]).bytes_per_rank != first.bytes_per_rank


def test_the_plan_on_disk_is_the_one_that_was_found(small, monkeypatch):
    kept = read_plan(sw.plan(small, tp=3))
    monkeypatch.setattr("shardwise.autoshard.planner.probe_key", lambda *_: None)
    found = read_plan(sw.plan(small, tp=3))
    assert (kept, kept.checked) == (found, found.checked)


def test_a_cache_that_is_damaged_or_cannot_be_written_only_costs_time(cache, probes, monkeypatch):
    model = nn.Sequential(nn.Linear(4, 10), nn.ReLU(), nn.Linear(10, 4)).eval()
    expected = sw.plan(model, tp=2)
    [file] = cache.iterdir()
    whole = file.read_bytes()
    for count, damaged in enumerate([whole.replace(b"[0, 5]", b"[0, 4]"), whole[:200], b"\xff", b""], 2):
        file.write_bytes(damaged)
        assert sw.plan(model, tp=2) == sw.plan(model, tp=2) == expected
        assert len(probes) == count
    monkeypatch.setenv("XDG_CACHE_HOME", str(file))
    assert sw.plan(model, tp=2) == expected


CHANGES = {
    "attribute": lambda model, patch: setattr(model.model.layers[0].self_attn, "scaling", 1.0),
    "config": lambda model, patch: setattr(model.config, "_attn_implementation", "sdpa"),
    "generation config": lambda model, patch: setattr(model.generation_config, "use_cache", False),
    "layer": lambda model, patch: setattr(model.model.layers[0].mlp, "act_fn", nn.Softmax(-1)),
    "buffer": lambda model, patch: model.model.rotary_emb.inv_freq.mul_(2),
    "tie": lambda model, patch: setattr(model.lm_head, "weight", model.model.embed_tokens.weight),
    "dtype": lambda model, patch: model.model.norm.half(),
    "class attribute": lambda model, patch: patch.setattr(type(model), "main_input_name", "x", raising=False),
    "function for another": lambda model, patch: patch.setattr(functional, "silu", functional.softmax),
    "version": lambda model, patch: patch.setattr(sys.modules["transformers"], "__version__", "5.0"),
    "torch's version": lambda model, patch: patch.setattr(torch, "__version__", "2.0"),
}
UNCERTAIN = {
    "hook": lambda model, patch: model.model.norm.register_forward_hook(lambda *_: None),
    "own layer": lambda model, patch: setattr(model.model.layers[0], "mlp", custom.Mlp()),
    "own object": lambda model, patch: setattr(model, "settings", custom.Settings()),
    "patched method": lambda model, patch: patch.setattr(modeling_llama.LlamaMLP, "forward", lambda _, x: x),
    "patched function": lambda model, patch: patch.setattr(modeling_llama, "rotate_half", lambda x: x),
    "patched torch": lambda model, patch: patch.setattr(functional, "silu", lambda x: x),
    "shardwise edited since its import": lambda model, patch: patch.setattr(sw, "_IMPORTED_NS", 0),
}


@pytest.mark.parametrize("name", CHANGES | UNCERTAIN)
def test_what_changes_the_key(name, monkeypatch):
    model = tiny(num_hidden_layers=1)
    before = probe_key(model)
    (CHANGES | UNCERTAIN)[name](model, monkeypatch)
    after = probe_key(model)
    assert before and before != after and (after is None) == (name in UNCERTAIN)


def test_arguments_count_and_weights_do_not(small):
    keys = [probe_key(small, each) for each in (None, 1, True, torch.zeros(2), torch.ones(2), {"x": torch.ones(2)})]
    assert all(keys) and len(set(keys)) == len(keys)
    assert probe_key(tiny(seed=1, num_hidden_layers=1, max_position_embeddings=24), None) == keys[0]
    assert probe_key(small, lambda model: model(1)) is None
    with nn.modules.module.register_module_forward_hook(lambda *_: None):
        assert probe_key(small) is None


def test_a_models_own_code_may_read_files(tmp_path):
    classes, switch = {"AutoConfig": "own.OwnConfig", "AutoModel": "own.OwnModel"}, tmp_path / "switch"
    settings = {"model_type": "own", "auto_map": classes, "architectures": ["OwnModel"], "switch": str(switch)}
    (tmp_path / "config.json").write_text(json.dumps(settings))
    (tmp_path / "own.py").write_text(OWN_CODE)
    for text, is_split in [("relu", True), ("softmax", False)]:
        switch.write_text(text)
        assert ("down" in read_plan(sw.plan(tmp_path, tp=2, trust_remote_code=True)).regions) == is_split


@pytest.mark.exhaustive
def test_another_process_has_the_same_key():
    code = "from support.models import tiny; from shardwise.autoshard.probe.cache import *; print(probe_key(tiny()))"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    keys = {subprocess.check_output([sys.executable, "-c", code], env=environment, text=True) for _ in range(2)}
    assert len(keys) == 1 and len(keys.pop()) > 32
