"""Evaluation, the best weights, weight decay, schedules and packing in `shardwise finetune`, against a plain loop."""

import copy
import json
import shutil
import signal
import subprocess

import pytest
import torch
from transformers import get_cosine_schedule_with_warmup

from shardwise.cli.finetune import command as finetune_command
from support.finetune_command import TEMPLATE, arguments, examples, finetune, logged, opened, refusal, write_inputs
from support.forking.client import PYTHON
from support.models import assert_close

pytestmark = pytest.mark.slow

STEPS, RATE = 10, 1e-2
RECIPE = ["--steps", STEPS, "--learning-rate", RATE, "--lr-scheduler", "cosine", "--warmup-ratio", 0.1]
RECIPE += ["--weight-decay", 0.5, "--packing", "--batch-size", 2, "--max-length", 100, "--chat-template", TEMPLATE]
HELD_OUT = ["--eval-fraction", 0.4]


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    return write_inputs(tmp_path_factory.mktemp("evaluation"))


def job_of(inputs, output, *flags):
    jobs = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            finetune_command,
            "launch",
            lambda _, job, **__: jobs.append((list(job.schedule.lines_by_step()), list(job.evaluation_batches()))),
        )
        finetune(inputs, output, *flags)
    return jobs[0]


def mean_loss(model, lines):
    batch = [each for index, each in enumerate(examples()) if index in lines]
    logits = torch.cat([model(ids[None]).logits[0, :-1] for ids, _ in batch])
    return torch.nn.functional.cross_entropy(logits, torch.cat([labels[1:] for _, labels in batch]))


def train_plainly(model, steps, evaluated):
    """The evaluation loss and the weights, before the first step and after each."""
    matrices, norms = ([each for each in model.parameters() if each.ndim == ndim] for ndim in (2, 1))
    optimizer = torch.optim.AdamW([{"params": matrices}, {"params": norms, "weight_decay": 0}], RATE, weight_decay=0.5)
    scheduler = get_cosine_schedule_with_warmup(optimizer, 1, STEPS)
    losses, weights = [mean_loss(model, evaluated).item()], [None]
    for lines in steps:
        mean_loss(model, lines).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        losses.append(mean_loss(model, evaluated).item())
        weights.append(copy.deepcopy(model.state_dict()))
    return losses, weights


@pytest.fixture(scope="module")
def reference(inputs, tmp_path_factory):
    """Also the best step, which is neither the first nor the last."""
    steps, batches = job_of(inputs, tmp_path_factory.mktemp("planned"), *RECIPE, *HELD_OUT)
    held_out = {line for each in batches for line in each}
    assert len(held_out) == 3 and not held_out & {line for each in steps for line in each}
    losses, weights = train_plainly(opened(inputs[0]), steps, held_out)
    best = losses.index(min(losses))
    assert 2 < best < STEPS
    return losses, weights, best


# The hook goes to the ranks by value, as part of the function that they run.
KILL = """
import os, signal, sys
from shardwise.cli.app import main
from shardwise.cli.finetune import command as finetune_command

def train(job, caller=os.getpid(), step=int(sys.argv.pop(1)), is_recorded=sys.argv.pop(1) == "recorded"):
    from shardwise.cli.finetune.command import _train_on_launched_rank
    from shardwise.cli.finetune.output import OutputFolder

    def write_record(output, record, real=OutputFolder.write_record):
        is_time = record["best"] and record["best"]["step"] == step
        if is_recorded or not is_time:
            real(output, record)
        if is_time:
            os.kill(caller, signal.SIGKILL)
            os.kill(os.getpid(), signal.SIGKILL)

    OutputFolder.write_record = write_record
    _train_on_launched_rank(job)

finetune_command._train_on_launched_rank = train
main()
"""


@pytest.mark.parametrize(
    ("moment", "before", "after"),
    [
        ("recorded", "--tp 2", "--dp 2 --zero 3"),
        pytest.param("saved", "--dp 2 --zero 1", "--pp 2", marks=pytest.mark.exhaustive),
        pytest.param("saved", "--tp 4 --mode 2d", "--micro-batch-size 1", marks=pytest.mark.exhaustive),
    ],
)
def test_a_killed_run_delivers_the_best_weights_on_another_mesh(inputs, reference, tmp_path, moment, before, after):
    (losses, weights, best), output = reference, tmp_path / "out"
    flags = arguments(inputs, output, *RECIPE, *HELD_OUT, "--save-steps", best - 1, *before.split())
    done = subprocess.run([*PYTHON, "-c", KILL, str(best), moment, *flags], capture_output=True, text=True, timeout=300)
    assert done.returncode == -signal.SIGKILL, done.stderr
    assert f"\nEvaluation after step 2: loss {losses[2]:.3f}"[:-1] in done.stderr
    told = refusal(inputs, output, *RECIPE, "--resume")
    assert "--eval-fraction was 0.4 and is now not given" in told

    finetune(inputs, output, *RECIPE, *HELD_OUT, "--resume", *after.split())
    assert logged(output, "loss", "eval") == pytest.approx(losses, abs=1e-4)
    assert_close(opened(output).state_dict(), weights[best], 1e-3)
    assert json.loads((output / "finetune.json").read_text())["best"]["step"] == best
    assert [each.name for each in output.iterdir() if each.is_dir()] == ["logs"]


@pytest.mark.exhaustive
def test_evaluation_data_and_the_last_weights(inputs, tmp_path):
    lines, evaluated = inputs[1].read_text().splitlines(keepends=True), tmp_path / "evaluated.jsonl"
    evaluated.write_text(lines[1] + lines[5])
    flags = [*RECIPE, "--eval-data", evaluated, "--eval-steps", 4, "--keep-last", "--dp", 3, "--zero", 2]
    losses, weights = train_plainly(opened(inputs[0]), job_of(inputs, tmp_path / "plan", *flags)[0], {1, 5})
    finetune(inputs, output := tmp_path / "out", *flags)
    assert logged(output, "loss", "eval") == pytest.approx([losses[step] for step in (0, 4, 8, 10)], abs=1e-4)
    assert_close(opened(output).state_dict(), weights[-1], 1e-3)
    shutil.copy(inputs[1], evaluated)
    assert "other evaluation data" in refusal(inputs, output, *flags, "--resume")
    assert "Give one" in refusal(inputs, output, *flags, *HELD_OUT)


@pytest.mark.exhaustive
def test_a_run_that_made_the_model_worse_says_so(inputs, tmp_path):
    flags = arguments(inputs, tmp_path / "out", *HELD_OUT, "--steps", 2, "--learning-rate", 3, "--threads", 1)
    done = subprocess.run(
        [*PYTHON, "-c", "from shardwise.cli.app import main; main()", *flags, "--chat-template", TEMPLATE],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert f"It was {logged(tmp_path / 'out', 'loss', 'eval')[0]:.4f} before training" in done.stderr
