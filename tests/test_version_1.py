"""What release 0.1.0 stored still opens. It wrote version_1.zip from one tiny Llama on two ranks.

The samples of cache files, batch outputs and finetune's records lie beside their own tests.
"""

import shutil
import sys
from functools import partial
from pathlib import Path

import cloudpickle
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import shardwise as sw
from support.finetuning import assert_same, exported
from support.models import assert_close, logits_of

IDS = list(range(16))
ADAM = partial(torch.optim.AdamW, lr=0.01, eps=1e-4)


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    shutil.unpack_archive(Path(__file__).with_name("version_1.zip"), folder := tmp_path_factory.mktemp("version_1"))
    return folder


@pytest.fixture(scope="module")
def expected(stored):
    return logits_of(AutoModelForCausalLM.from_pretrained(stored / "model"), IDS)


@pytest.mark.parametrize(("name", "tolerance"), [("model", 1e-4), ("int8", 0.01)])
def test_a_saved_model(stored, expected, name, tolerance):
    with sw.LLM(stored / name, tp=1) as llm:
        assert_close(llm.logits(IDS), expected, tolerance)


def test_a_plan(stored, expected):
    with sw.load(stored / "model", plan=stored / "plan.json") as model:
        assert (model.plan.tp, model.plan.sharded_fraction) == (2, 1)
        assert_close(logits_of(model, IDS), expected)


def step(model, optimizer, scheduler):
    ids = torch.tensor(IDS).view(2, 8)
    model(input_ids=ids, labels=ids).loss.backward()
    optimizer.step(), optimizer.zero_grad(), scheduler.step()


def resume_both(stored, scratch):
    """Each checkpoint was saved after one `step`."""

    def resumed(name, model):
        model, optimizer = sw.train.prepare(model.train(), ADAM)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
        assert sw.train.load_checkpoint(model, optimizer, stored / name, scheduler=scheduler) == {"step": 1}
        return model, optimizer, scheduler

    whole, load = AutoModelForCausalLM.from_pretrained(stored / "model"), partial(sw.load, mesh=sw.Mesh())
    schedule = torch.optim.lr_scheduler.StepLR(reference := ADAM(whole.parameters()), 1, 0.5)
    step(whole, reference, schedule), step(whole, reference, schedule)
    step(*(run := resumed("checkpoint", load(stored / "model"))))
    assert_same(exported(run[0], scratch / "model").state_dict(), whole.state_dict(), 1e-4)

    adapted = sw.train.add_lora(load(stored / "model"), r=2, lora_alpha=4, target_modules=["q_proj", "down_proj"])
    sw.train.save_pretrained(resumed("lora_checkpoint", adapted)[0], scratch / "adapter")
    assert_same(*(load_file(each / "adapter/adapter_model.safetensors") for each in (scratch, stored)), 0)


def test_training_checkpoints(stored, tmp_path):
    cloudpickle.register_pickle_by_value(sys.modules[__name__])  # ranks cannot import a test file
    sw.launch(partial(resume_both, stored, tmp_path), ranks=1)
