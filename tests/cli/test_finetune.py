"""`shardwise finetune` on real ranks, against a plain loop in one process."""

import fcntl
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from peft import PeftModel
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer, get_linear_schedule_with_warmup

import shardwise as sw
from shardwise.cli.finetune import command as finetune_command
from shardwise.cli.finetune.output import OutputFolder
from support import tokenizers
from support.editing import change_one_row
from support.finetune_command import (
    TEMPLATE,
    arguments,
    contents,
    examples,
    finetune,
    logged,
    opened,
    refusal,
    write_inputs,
)
from support.forking.client import PYTHON, SHARDWISE
from support.models import PROMPT, assert_close, logits_of

pytestmark = pytest.mark.slow

# Seven lines in threes: each epoch's last step has one line, so a second replica gets none.
RECIPE = ["--epochs", 2, "--batch-size", 3, "--learning-rate", 1e-3, "--warmup-steps", 1, "--chat-template", TEMPLATE]
STEPS = 6


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    return write_inputs(tmp_path_factory.mktemp("finetune"))


def train_plainly(model):
    """Returns each step's loss."""
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], 1e-3, weight_decay=0)
    scheduler = get_linear_schedule_with_warmup(optimizer, 1, STEPS)
    lines, losses = list(examples()), []
    orders = [np.random.RandomState([0, 0, epoch]).permutation(7) for epoch in range(2)]  # stored runs rely on these
    for chosen in (order[start : start + 3] for order in orders for start in (0, 3, 6)):
        batch = [lines[index] for index in chosen]
        logits = torch.cat([model(ids[None]).logits[0, :-1] for ids, _ in batch])
        loss = torch.nn.functional.cross_entropy(logits, torch.cat([labels[1:] for _, labels in batch]))
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        losses.append(loss.item())
    return losses


@pytest.fixture(scope="module")
def reference(inputs):
    model = opened(inputs[0])
    return model, train_plainly(model)


def assert_trained_like(reference, output):
    model, losses = reference
    assert logged(output, "loss") == pytest.approx(losses, abs=1e-5)
    assert_close(AutoModelForCausalLM.from_pretrained(output).state_dict(), model.state_dict())


@pytest.fixture
def no_ranks(monkeypatch):
    monkeypatch.setattr(finetune_command, "launch", lambda *_, **__: pytest.fail("Ranks were started."))


def test_the_result_is_that_of_one_process(inputs, reference, tmp_path, no_ranks):
    output = tmp_path / "out"
    command = [*SHARDWISE, *arguments(inputs, output, *RECIPE, "--tp", 2, "--dp", 2, "--zero", 2)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert_trained_like(reference, output)
    assert re.search(r"^Step 6 of 6, loss 5\.\d+, [\d,]+ tokens/s$", done.stderr, re.MULTILINE)
    assert done.stdout == f"The model is in {output}\n"
    assert AutoTokenizer.from_pretrained(output).chat_template == TEMPLATE
    assert not (output / "checkpoint").exists()
    with sw.LLM(output, tp=1) as llm:
        assert_close(llm.logits(PROMPT), logits_of(reference[0], PROMPT), 1e-3)

    before = contents(output)
    assert "holds an earlier run. Add --resume" in refusal(inputs, output, *RECIPE)
    assert finetune(inputs, output, *RECIPE, "--resume").exit_code == 0
    assert contents(output) == before


@pytest.mark.exhaustive
def test_stages_of_grids_give_it_too(inputs, reference, tmp_path):
    finetune(inputs, tmp_path / "out", *RECIPE, "--tp", 4, "--mode", "2d", "--pp", 2)
    assert_trained_like(reference, tmp_path / "out")


# The hook goes to the ranks by value, as part of the function that they run.
KILL_IN_SECOND_SAVE = """
import os, signal
from shardwise.cli.app import main
from shardwise.cli.finetune import command as finetune_command

def train(job, caller=os.getpid()):
    from shardwise.checkpoint import atomic_folder
    from shardwise.cli.finetune.command import _train_on_launched_rank

    def flush(path, real=atomic_folder._flush):
        if job.request.output.checkpoint.exists() and path.is_file():
            os.truncate(path, 1)
            os.kill(caller, signal.SIGKILL)
            os.kill(os.getpid(), signal.SIGKILL)
        real(path)

    atomic_folder._flush = flush
    _train_on_launched_rank(job)

finetune_command._train_on_launched_rank = train
main()
"""


@pytest.fixture(scope="module")
def killed(inputs, tmp_path_factory):
    """The folder of a run that saved step 2, and was killed while it saved step 4."""
    output = tmp_path_factory.mktemp("killed")
    flags = ["--tp", 2, "--save-steps", 2, "--sequence-parallel", "--activation-checkpointing"]
    command = [*PYTHON, "-c", KILL_IN_SECOND_SAVE, *arguments(inputs, output, *RECIPE, *flags)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == -signal.SIGKILL, done.stderr
    assert contents(output / ".checkpoint.saving/new")
    return output


def test_a_killed_save_resumes_under_torchrun_on_another_mesh(inputs, reference, killed, tmp_path):
    output = shutil.copytree(killed, tmp_path / "out")
    moved = shutil.copytree(inputs[0], tmp_path / "moved"), inputs[1]
    command = [*SHARDWISE, *arguments(moved, output, *RECIPE, "--resume", "--dp", 2, "--zero", 3)]
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    variables = os.environ | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": "2"}
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    ranks = [subprocess.Popen(command, env=variables | {"RANK": rank}, **options) for rank in "01"]
    try:
        first, second = (each.communicate(timeout=300)[0] for each in ranks)
    finally:
        for each in ranks:
            each.kill()
    assert [each.returncode for each in ranks] == [0, 0], first + second
    assert "Resuming after step 2." in first
    assert "Step" not in second
    assert_trained_like(reference, output)
    assert not list(output.glob(".*"))


def test_a_resume_that_would_change_the_result_is_refused(inputs, killed, tmp_path, no_ranks):
    model, data = inputs
    output = shutil.copytree(killed, tmp_path / "out")
    before = contents(output / "checkpoint")
    told = refusal(inputs, output, *RECIPE, "--resume", "--seed", 1, "--lora")
    assert "--seed was 0 and is now 1" in told
    assert "--lora was not given and is now given" in told
    (tmp_path / "edited.jsonl").write_text(data.read_text().replace("Three 3", "Three 4"))
    assert "other data" in refusal((model, tmp_path / "edited.jsonl"), output, *RECIPE, "--resume")
    change_one_row(other := shutil.copytree(model, tmp_path / "other"))
    assert "other weights" in refusal((other, data), output, *RECIPE, "--resume")
    assert contents(output / "checkpoint") == before


def inputs_of_the_sample(folder):
    """Written by hand, so that their bytes do not depend on the version of transformers."""
    tokenizers.byte_level().save_pretrained(model := folder / "model")
    (model / "config.json").write_text('{"model_type": "llama", "architectures": ["LlamaForCausalLM"]}')
    save_file({"lm_head.weight": torch.arange(64.0).view(8, 8)}, model / "model.safetensors")
    (folder / "data.jsonl").write_text('{"text": "One"}\n{"text": "Two"}\n')
    return model, folder / "data.jsonl"


def test_a_chat_template_is_read_from_its_file(inputs, tmp_path, monkeypatch):
    jobs = []
    monkeypatch.setattr(finetune_command, "launch", lambda _, job, **__: jobs.append(job))
    (tmp_path / "mine.jinja").write_text(TEMPLATE, encoding="utf-8-sig")
    finetune(inputs, tmp_path / "out", "--chat-template", tmp_path / "mine.jinja")
    assert jobs[0].record["settings"]["--chat-template"] == TEMPLATE


def test_a_record_of_the_first_version_resumes_and_gains_digests(tmp_path, monkeypatch):
    jobs, inputs = [], inputs_of_the_sample(tmp_path)
    monkeypatch.setattr(finetune_command, "launch", lambda _, job, **__: jobs.append(job))
    (output := tmp_path / "out").mkdir()
    shutil.copy(Path(__file__).with_name("finetune_version_1.json"), output / "finetune.json")
    assert finetune(inputs, output, "--resume").exit_code == 0
    assert len(jobs[0].record["model_digests"]["weights"]) == 1
    change_one_row(inputs[0], "lm_head.weight")
    assert "other weights" in refusal(inputs, output, "--resume")


def test_a_record_of_the_second_version_resumes(tmp_path, monkeypatch):
    jobs, inputs = [], inputs_of_the_sample(tmp_path)
    monkeypatch.setattr(finetune_command, "launch", lambda _, job, **__: jobs.append(job))
    flags = ["--lora", "--packing", "--lr-scheduler", "cosine", "--eval-data", inputs[1]]
    (output := tmp_path / "out").mkdir()
    shutil.copy(Path(__file__).with_name("finetune_version_2.json"), output / "finetune.json")
    assert finetune(inputs, output, *flags, "--resume").exit_code == 0
    assert jobs[0].record["began"].startswith("2027-01-02")
    assert "--packing" in refusal(inputs, output, *[each for each in flags if each != "--packing"], "--resume")


VARIANT = ["--dora", "--rslora", "--lora-alpha", 3, "--lora-targets", "v_proj,down_proj"]


@pytest.mark.parametrize("flags", [[], pytest.param(VARIANT, marks=pytest.mark.exhaustive)])
def test_lora_is_pefts(inputs, tmp_path, flags):
    lora = [*RECIPE, "--lora", "--lora-rank", 4, *flags]
    finetune(inputs, tmp_path / "start", *[1e-30 if each == 1e-3 else each for each in lora])  # it stays as it begins
    expected = PeftModel.from_pretrained(opened(inputs[0]), tmp_path / "start", is_trainable=True).eval()
    finetune(inputs, tmp_path / "out", *lora, "--tp", 2)
    assert logged(tmp_path / "out", "loss") == pytest.approx(train_plainly(expected), abs=1e-5)
    trained = PeftModel.from_pretrained(opened(inputs[0]), tmp_path / "out")
    config = trained.peft_config["default"]
    assert (config.r, config.lora_alpha) == (4, 3 if flags else 8)
    assert config.use_dora == config.use_rslora == (config.target_modules == {"v_proj", "down_proj"}) == bool(flags)
    assert_close(trained.state_dict(), expected.state_dict())
    with sw.LLM(inputs[0], adapter=tmp_path / "out", tp=1, dtype="float32") as llm:
        assert_close(llm.logits(PROMPT), logits_of(trained, PROMPT))


def test_a_loss_that_is_not_finite_stops_the_run(inputs, tmp_path):
    told = refusal(inputs, tmp_path, "--steps", 9, "--learning-rate", 1e30, "--save-steps", 1)
    assert "At step 2 the loss is" in told
    assert "holds step 1." in told
    assert sorted(each.name for each in tmp_path.iterdir()) == ["checkpoint", "finetune.json", "logs"]


def test_moving_the_result_in_can_be_repeated(tmp_path):
    output = OutputFolder(tmp_path)
    for name in ["checkpoint/weights", "model.safetensors", ".unfinished/moving/config.json"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    assert output.is_trained
    output.finish(None)
    assert sorted(each.name for each in tmp_path.iterdir()) == ["config.json", "model.safetensors"]


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (["--epochs", 1, "--steps", 2], "Give one"),
        (["--batch-size", 0], "--batch-size"),
        (["--learning-rate", "nan"], "--learning-rate"),
        (["--zero", 4], "--zero"),
        (["--tp", 2, "--mode", "2d"], "takes 4, 9"),
        (["--tp", 8, "--mode", "3d", "--micro-batch-size", 2], "takes 4, 8, 12"),
        (["--lora-rank", 8], "Add --lora"),
        (["--rslora"], "Add --lora"),
        (["--lora", "--lora-targets", "q_proj,vproj"], "'vproj', but the model's linear layers are q_proj, k_"),
        (["--warmup-steps", 0, "--warmup-ratio", 0.1], "Give one"),
        (["--lr-scheduler", "cos"], "'cosine'"),
        (["--eval-steps", 5], "Add --eval-data"),
        (["--eval-fraction", 0.9], "leaves no line to train on"),
        (["--beta", 0.1], "the data has none"),
        (["--dtype", "bf16"], "needs --lora"),
        (["--mixed-precision", "fp16"], "--mixed-precision"),
        (["--max-length", 5000], "takes 1024"),
        (["--warmup-steps", 50], "has 1 steps"),
        (["--tp", 2, "--dp", 2, "--devices", "cpu,cpu"], "need 4 ranks"),
        (["--chat-template", "chat.jinja"], "the template itself"),
        (["--chat-template", "{{ messages[0].content }}"], "Line 5 of"),
        (["--config-overrides", '{"architectures": ["LlamaForSequenceClassification"]}'], "causal language models"),
    ],
)
def test_refusals_come_before_any_rank_and_leave_no_folder(inputs, tmp_path, no_ranks, flags, named):
    assert named in refusal(inputs, tmp_path / "out", *flags)
    assert not list(tmp_path.iterdir())


def test_a_folder_in_use_is_left_alone(inputs, tmp_path, no_ranks):
    (tmp_path / "notes.txt").write_text("Mine")
    assert "holds notes.txt" in refusal(inputs, tmp_path, "--resume")
    assert "is a file" in refusal(inputs, tmp_path / "notes.txt")
    folder = os.open(tmp_path, os.O_RDONLY)
    fcntl.flock(folder, fcntl.LOCK_EX)
    assert "Another run" in refusal(inputs, tmp_path)
    os.close(folder)
    assert contents(tmp_path) == {tmp_path / "notes.txt": b"Mine"}


def test_a_missing_tensorboard_is_named(inputs, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    assert 'needs tensorboard. Install the train extra: run pip install ".[train]"' in refusal(inputs, tmp_path)
