"""Matching a checkpoint's tensors to any transformers model."""

import json
import logging
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import shardwise as sw
from support import zoo
from support.matching import assert_same_calls, assert_same_output
from support.models import assert_close, saved

pytestmark = pytest.mark.slow

OWN_CODE = """
import torch
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import BaseModelOutput

class OwnConfig(PreTrainedConfig):
    model_type = "own"

class OwnModel(PreTrainedModel):
    config_class = OwnConfig

    def __init__(self, config):
        super().__init__(config)
        self.table, self.up, self.down = torch.nn.Embedding(300, 8), torch.nn.Linear(8, 21), torch.nn.Linear(21, 8)
        self.register_buffer("scale", torch.arange(8.0), persistent=False)
        self.post_init()

    def forward(self, input_ids):
        return BaseModelOutput(self.down(self.up(self.table(input_ids) * self.scale).relu()))
"""
TEXT = zoo.inputs_for("text")


@pytest.fixture(scope="module")
def bert():
    return zoo.build("bert", causal=False)


@pytest.fixture(scope="module")
def folder(bert, tmp_path_factory):
    return saved(bert, tmp_path_factory.mktemp("bert"))


def with_tensors(folder, copy, change):
    shutil.copytree(folder, copy)
    save_file(change(load_file(folder / "model.safetensors")), copy / "model.safetensors")
    return copy


def load_each(loads):
    """On a rank: by name, the output for TEXT and the notices."""
    results, notices, handler = {}, [], logging.Handler()
    handler.emit = lambda record: notices.append(record.getMessage())
    logging.getLogger("shardwise").addHandler(handler)
    for name, (folder, options) in loads.items():
        with torch.no_grad():
            output = sw.load(folder, mesh=sw.Mesh(), **options)(**TEXT)
        results[name] = output, " ".join(notices)
        notices.clear()
    return results


@pytest.fixture(scope="module")
def loaded(bert, folder, tmp_path_factory):
    parent = tmp_path_factory.mktemp("variants")
    pickled = with_tensors(folder, parent / "bin", dict)
    (pickled / "model.safetensors").unlink()
    torch.save(bert.state_dict(), pickled / "pytorch_model.bin")
    bare = with_tensors(folder, parent / "bare", dict)
    (bare / "model.safetensors").unlink()
    loads = {
        "shards": (saved(bert, parent / "shards", max_shard_size="100KB"), {}),
        "bin": (pickled, {}),
        "compiled": (
            with_tensors(folder, parent / "compiled", lambda old: {f"_orig_mod.{key}": old[key] for key in old}),
            {},
        ),
        "surplus": (with_tensors(folder, parent / "surplus", lambda old: old | {"adapter.weight": torch.ones(2)}), {}),
        "bfloat16": (folder, {"dtype": "bfloat16"}),
        "new head": (folder, {"model_class": "AutoModelForTokenClassification", "config_overrides": {"num_labels": 5}}),
        "random": (bare, {"random_weights": True}),
    }
    few = {name: loads[name] for name in ("new head", "random")}
    return sw.launch(load_each, loads, ranks=2)[0], sw.launch(load_each, few, ranks=1)[0]


@pytest.mark.parametrize("name", ["shards", "bin", "compiled", "surplus"])
def test_files_as_people_save_them(name, loaded, bert):
    output, notices = loaded[0][name]
    assert_same_output(output, bert(**TEXT))
    assert ("does not use adapter.weight" in notices) == (name == "surplus")


def test_another_dtype(loaded, bert):
    logits = loaded[0]["bfloat16"][0].logits
    assert logits.dtype == torch.bfloat16
    assert_close(logits.float(), bert(**TEXT).logits, 0.1)


@pytest.mark.parametrize("name", ["new head", "random"])
def test_fresh_values_are_the_same_at_any_rank_count(name, loaded):
    (two, notices), (one, _) = (each[name] for each in loaded)
    assert_same_output(two, one)
    assert two.logits.std(1).min() > 0
    assert (two.logits.shape[-1] == 5) == ("classifier.weight" in notices) == (name == "new head")


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda old: {key: old[key] for key in old if "1.output.dense.w" not in key}, {}, "lacks bert.encoder.layer.1"),
        (lambda old: {key: old[key] for key in old if "transform" not in key}, {}, "lacks cls.predictions"),
        (lambda old: {"other": torch.ones(1)}, {"model_class": "AutoModel"}, "lacks embeddings"),
        (dict, {"config_overrides": {"intermediate_size": 8}}, r"shape \[160\], but the config calls for \[8\]"),
        (dict, {"model_class": "Bert"}, "model_class must be"),
    ],
)
def test_a_checkpoint_that_does_not_fit(change, options, message, folder, tmp_path):
    with pytest.raises(sw.ShardwiseError, match=message):
        sw.load(with_tensors(folder, tmp_path / "copy", change), tp=2, **options)


def test_a_models_own_code_runs_only_if_trusted(tmp_path):
    (tmp_path / "own.py").write_text(OWN_CODE)
    classes = {"AutoConfig": "own.OwnConfig", "AutoModel": "own.OwnModel"}
    settings = {"model_type": "own", "auto_map": classes, "architectures": ["OwnModel"]}
    (tmp_path / "config.json").write_text(json.dumps(settings))
    config = transformers.AutoConfig.from_pretrained(tmp_path, trust_remote_code=True)
    whole = zoo.rerandomised(transformers.AutoModel.from_config(config, trust_remote_code=True))
    save_file(whole.state_dict(), tmp_path / "model.safetensors")
    with pytest.raises(sw.ShardwiseError, match="trust_remote_code=True"):
        sw.load(tmp_path, tp=2)
    with sw.load(tmp_path, tp=2, trust_remote_code=True) as model:
        assert model.plan.sharded_fraction == 1
        assert_same_output(model(TEXT["input_ids"]), whole(TEXT["input_ids"]))
        model.save(tmp_path / "saved")
    reopened = transformers.AutoModel.from_pretrained(tmp_path / "saved", trust_remote_code=True)
    assert_close(reopened.state_dict(), whole.state_dict(), 0)


def test_one_rank_needs_no_plan_and_gives_attentions(bert, folder):
    with sw.load(folder, tp=1, config_overrides={"attn_implementation": "eager"}) as model:
        assert_same_calls(model, bert, TEXT)
        assert model(**TEXT, output_attentions=True).attentions[1].shape == (3, 6, 23, 23)
