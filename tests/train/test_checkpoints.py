"""Saving a run, and resuming it on other meshes."""

import copy
import errno
import itertools
import json
from functools import partial
from unittest import mock

import pytest
import torch

import shardwise as sw
from support.finetuning import assert_same, batch_for, build, exported, on_mesh, step
from support.scenarios import Scenarios, refusal

pytestmark = pytest.mark.slow

scenarios = Scenarios()
ADAM = partial(torch.optim.AdamW, lr=0.01, eps=1e-4)  # a smaller eps would magnify the rounding of a zero gradient


def with_scheduler(whole, tp, dp, zero, mode="1d", pp=1):
    mesh, model, optimizer = on_mesh(whole, tp, dp, ADAM, mode, pp, zero=zero)
    return mesh, model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.8)


def resumes(folder, family, meshes):
    """One step on each mesh. The resumed models are built with other weights."""
    whole = build(family)
    reference = ADAM(whole.parameters())
    schedule = torch.optim.lr_scheduler.StepLR(reference, 1, 0.8)
    for index, layout in enumerate(meshes):
        mesh, model, optimizer, scheduler = with_scheduler(build(family, seed=index), *layout)
        if index:
            assert sw.train.load_checkpoint(model, optimizer, folder / "run", scheduler=scheduler) == {"step": index}
        batch = batch_for(family, index, 5 if mesh.mode == "1d" else 8)
        assert_same(step(model, optimizer, batch, mesh), step(whole, reference, batch))
        scheduler.step(), schedule.step()
        sw.train.save_checkpoint(
            model, optimizer, folder / "run", scheduler=scheduler, data_position={"step": index + 1}
        )
    assert_same(exported(model, folder / "out").state_dict(), whole.state_dict(), 1e-4)


scenarios.add(4, "llama-on-five-meshes", resumes, "llama", [(2, 2, 1), (4, 1, 0), (2, 2, 3), (1, 4, 1), (1, 4, 2)])
scenarios.add(4, "gpt2-with-fused-heads", resumes, "gpt2", [(2, 2, 2), (1, 4, 0), (2, 2, 1)])
MODES = [(8, 1, 0, "3d"), (2, 2, 1, "1d", 2), (4, 2, 3, "2d"), (4, 1, 0, "2d", 2), (8, 1, 0, "2.5d")]
scenarios.add(8, "gpt2-in-every-mode", resumes, "gpt2", MODES)
scenarios.add(2, "mixtral", resumes, "mixtral", [(2, 1, 0), (1, 2, 3)])


@scenarios.on(2)
def a_resumed_run_with_dropout_is_exact(folder):
    whole, results = build("gpt2", resid_pdrop=0.5, attn_pdrop=0.5), []
    for is_resumed in (False, True):
        mesh, model, optimizer = on_mesh(whole, 2, 1, ADAM)
        torch.manual_seed(is_resumed)
        for index in range(sw.train.load_checkpoint(model, optimizer, folder / "run") if is_resumed else 0, 4):
            step(model, optimizer, batch_for("gpt2", index), mesh)
            if index == 1:
                sw.train.save_checkpoint(model, optimizer, folder / "run", data_position=2)
        results.append(exported(model, folder / "out").state_dict())
    assert_same(*results, 0)


@scenarios.on(2)
def faults_lose_nothing(folder):
    mesh, model, optimizer = on_mesh(build("llama"), 1, 2, ADAM, zero=3)
    save, load = (partial(each, model, optimizer) for each in (sw.train.save_checkpoint, sw.train.load_checkpoint))
    step(model, optimizer, batch_for("llama"), mesh)
    save(folder / "run", data_position=1)
    full = mock.Mock(side_effect=OSError(errno.ENOSPC, "No space left") if mesh.rank else None)
    with mock.patch("os.fsync", full):
        assert "rank 1: [Errno 28]" in refusal(save, folder / "run", data_position=2)
    assert "cannot be saved" in refusal(save, folder / "run", data_position=lambda: 3)
    assert "did not save" in refusal(save, folder)
    assert "did not save" in refusal(sw.train.save_pretrained, model, folder)
    sw.train.save_pretrained(model, folder / "out")
    assert "holds a model" in refusal(save, folder / "out")
    assert "holds a training checkpoint" in refusal(sw.train.save_pretrained, model, folder / "run")
    assert "only its shard" in refusal(model.model.save_pretrained, folder / "inner")
    if mesh.rank == 0:
        for alone in (save, partial(sw.train.save_pretrained, model)):
            assert "rank 1 did not" in refusal(alone, folder / "run", timeout=0.1)
    torch.distributed.barrier()
    assert load(folder / "run") == 1

    assert "no folder that save_checkpoint wrote" in refusal(load, folder)
    _, other, of_other = on_mesh(build("llama", intermediate_size=32), 1, 2)
    assert "in this model" in refusal(sw.train.load_checkpoint, other, of_other, folder / "run")
    _, other, of_other = on_mesh(build("llama"), 1, 2)
    assert "not of SGD" in refusal(sw.train.load_checkpoint, other, of_other, folder / "run")
    before = exported(model, folder / "out").state_dict()
    if mesh.rank == 0:
        with next((folder / "run").rglob("*.distcp")).open("r+b") as file:
            file.truncate(5000)
    assert "has changed" in refusal(load, folder / "run")
    if mesh.rank == 0:
        (folder / "run" / "training.json").write_text(json.dumps({"format_version": 2}))
    assert "format version 2" in refusal(load, folder / "run")
    assert_same(exported(model, folder / "out").state_dict(), before, 0)


@scenarios.on(2)
def another_scheduler_is_refused_before_the_weights_change(folder):
    _, model, optimizer, scheduler = with_scheduler(build("llama"), 2, 1, 0)
    sw.train.save_checkpoint(model, optimizer, folder / "run", scheduler=scheduler)
    _, other, of_other = on_mesh(whole := build("llama", seed=1), 2, 1, ADAM)
    constant = torch.optim.lr_scheduler.LambdaLR(of_other, lambda _: 1)
    assert "another scheduler" in refusal(sw.train.load_checkpoint, other, of_other, folder / "run", scheduler=constant)
    assert_same(exported(other, folder / "out").state_dict(), whole.state_dict(), 0)


@scenarios.on(2)
def an_adapter_resumes_only_on_its_own_base(folder):
    def adapted(whole, **sides):
        model = sw.parallelize(copy.deepcopy(whole), mesh=sw.Mesh(**sides))
        sw.train.add_lora(model, r=2)
        return sw.train.prepare(model, ADAM)

    whole = build("llama")
    sw.train.save_checkpoint(*adapted(whole, tp=2), folder / "run", data_position=1)
    assert sw.train.load_checkpoint(*adapted(whole, dp=2), folder / "run") == 1
    whole.model.embed_tokens.weight.data[7] *= -1  # which leaves the norm as it is
    assert "another model.embed_tokens" in refusal(sw.train.load_checkpoint, *adapted(whole, tp=2), folder / "run")


@scenarios.on(2)
def evaluating_between_backward_and_step(folder):
    whole = build("llama")
    mesh, model, optimizer = on_mesh(whole, 1, 2, ADAM, zero=2)
    for (each, its), index in itertools.product([(model, optimizer), (whole, ADAM(whole.parameters()))], range(2)):
        batch = batch_for("llama", index)
        each(**mesh.split_batch(batch) if each is model else batch).loss.backward()
        with torch.no_grad():
            each(**batch)
        its.step(), its.zero_grad()
    assert_same(exported(model, folder).state_dict(), whole.state_dict(), 1e-4)


test_on_ranks = scenarios.as_test(sweep="^(?!gpt2)")


def test_saving_on_one_rank_while_the_other_returns(llama_folder, tmp_path):
    def run():
        model = sw.load(llama_folder, mesh=sw.Mesh(dp=2))
        return sw.Mesh().rank or sw.train.save_pretrained(model, tmp_path / "out")

    with pytest.raises(sw.RankFailed, match="Rank 1 returned while another"):
        sw.launch(run, ranks=2)
