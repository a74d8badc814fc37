"""No stored file names a module of shardwise, so moving one cannot make a checkpoint unreadable."""

import pickle
import zipfile
from pathlib import Path

import pytest
import torch
import transformers

import shardwise as sw
from shardwise.distributed.lockstep import on_first_rank
from shardwise.global_tensor import GlobalTensor
from support.finetuning import assert_same, batch_for, build, on_mesh
from support.scenarios import Scenarios

pytestmark = pytest.mark.slow

scenarios = Scenarios()


def names_our_modules(data):
    """torch's archives are not compressed, so a pickle's names show in the bytes."""
    return b"shardwise." in data


def assert_independent(folder, *expected):
    files = [each for each in folder.rglob("*") if each.is_file() and each.suffix != ".json"]
    assert {each.name for each in files} >= set(expected)
    assert not [each for each in files if names_our_modules(each.read_bytes())]


def test_the_first_release_stored_none():
    assert names_our_modules(pickle.dumps(GlobalTensor))
    with zipfile.ZipFile(Path(__file__).parents[1] / "version_1.zip") as archive:
        pickles = [name for name in archive.namelist() if name.endswith((".pickle", ".metadata", ".distcp"))]
        assert len(pickles) == 8
        assert not [name for name in pickles if names_our_modules(archive.read(name))]


@scenarios.on(2)
def a_sharded_weight_as_the_data_position(folder):
    whole = build("llama")
    _, model, optimizer = on_mesh(whole, 2, 1, torch.optim.AdamW)
    sw.train.add_lora(adapted := sw.parallelize(whole, mesh=sw.Mesh()), r=2)
    sw.train.save_checkpoint(*sw.train.prepare(adapted, torch.optim.AdamW), folder / "lora")
    weight = model.lm_head.weight.detach()
    assert isinstance(weight, GlobalTensor)
    sw.train.save_checkpoint(model, optimizer, folder / "run", data_position=weight)
    assert_independent(folder, "state.pickle", ".metadata")
    assert torch.equal(sw.train.load_checkpoint(model, optimizer, folder / "run"), whole.lm_head.weight)


@scenarios.on(2)
def what_a_replica_computed_from_its_own_batch(folder):
    mesh, model, optimizer = on_mesh(whole := build("llama"), 1, 2, torch.optim.AdamW, zero=1)
    batches = [{"input_ids": batch_for("llama", seed, 2)["input_ids"]} for seed in range(2)]
    logits = model(**batches[mesh.dp_rank]).logits
    position = {"rows": logits.shape[0], "mean": logits.mean().detach()}
    assert type(position["rows"]) is not int and isinstance(position["mean"], GlobalTensor)
    sw.train.save_checkpoint(model, optimizer, folder, data_position=position)
    assert_independent(folder, "state.pickle")
    loaded = sw.train.load_checkpoint(model, optimizer, folder)
    assert loaded["rows"] == 2
    assert_same(loaded["mean"], whole(**batches[0]).logits.mean().detach())


@scenarios.on(2)
def the_trainers_checkpoint(folder):
    model = sw.parallelize(build("llama"), mesh=sw.Mesh())
    rows = [{"input_ids": ids, "labels": ids} for ids in torch.arange(16).view(4, 4)]
    args = transformers.TrainingArguments(str(folder), max_steps=1, save_steps=1, report_to=[], disable_tqdm=True)
    sw.train.Trainer(model, args, train_dataset=rows).train()
    on_first_rank(lambda: assert_independent(folder, "state.pickle", ".metadata", "training_args.bin"))


test_on_ranks = scenarios.as_test()
