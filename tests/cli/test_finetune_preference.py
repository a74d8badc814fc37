"""`shardwise finetune` on preference pairs, against TRL's DPOTrainer in one process."""

import json
import signal
import subprocess

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from support import tokenizers
from support.finetune_command import TEMPLATE, arguments, finetune, logged, opened, refusal, write_inputs
from support.forking.client import PYTHON
from support.models import assert_close

pytestmark = pytest.mark.slow

PAIRS = [
    {
        "prompt": [{"role": "user", "content": prompt}],
        "chosen": [{"role": "assistant", "content": chosen}],
        "rejected": [{"role": "assistant", "content": rejected}],
    }
    for prompt, chosen, rejected in [
        ("Hi", "Hello there", "Go"),
        ("1 + 1?", "2", "It is 3, I think"),
        ("A long question this time", "Yes", "No"),
        ("Hi again", "Hello", "Go away"),
        ("2 + 2?", "It is 4", "3"),
    ]
]
TRAINED, EVALUATED = PAIRS[:3], PAIRS[3:]
STEPS, RATE = 4, 1e-3
RECIPE = ["--steps", STEPS, "--beta", 0.3, "--chat-template", TEMPLATE]

KILL_AFTER_SAVE = """
import os, signal
from shardwise.cli.app import main
from shardwise.cli.finetune import command as finetune_command

def train(job, caller=os.getpid()):
    import shardwise.train
    from shardwise.cli.finetune.command import _train_on_launched_rank

    def save_checkpoint(*args, real=shardwise.train.save_checkpoint, **kwargs):
        real(*args, **kwargs)
        os.kill(caller, signal.SIGKILL)
        os.kill(os.getpid(), signal.SIGKILL)

    shardwise.train.save_checkpoint = save_checkpoint
    _train_on_launched_rank(job)

finetune_command._train_on_launched_rank = train
main()
"""


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    model, _ = write_inputs(folder := tmp_path_factory.mktemp("preference"))
    for name, rows in [("pairs", TRAINED), ("evaluated", EVALUATED)]:
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return model, folder / "pairs.jsonl"


def train_with_trl(model, folder):
    """Each step has all the pairs, so their order does not matter. Returns what was logged, by name."""
    import datasets
    import trl

    tokenizer = tokenizers.byte_level()
    tokenizer.chat_template, tokenizer.pad_token = TEMPLATE, tokenizer.eos_token
    recipe = {"max_steps": STEPS, "learning_rate": RATE, "beta": 0.3, "logging_steps": 1, "eval_steps": 1}
    quiet = {"report_to": [], "save_strategy": "no", "use_cpu": True, "bf16": False}
    trainer = trl.DPOTrainer(
        model,
        args=trl.DPOConfig(folder, eval_strategy="steps", **recipe, **quiet),
        train_dataset=datasets.Dataset.from_list(TRAINED),
        eval_dataset=datasets.Dataset.from_list(EVALUATED),
        processing_class=tokenizer,
    )
    trainer.train()
    return lambda name: [float(each[name]) for each in trainer.state.log_history if name in each]


@pytest.mark.parametrize(
    ("lora", "before", "after"),
    [
        (True, "--tp 2", "--dp 2 --zero 2"),
        pytest.param(False, "--tp 2", "--dp 2", marks=pytest.mark.exhaustive),
        pytest.param(False, "--dp 2 --zero 3", "--pp 2", marks=pytest.mark.exhaustive),
        pytest.param(True, "--dp 4 --micro-batch-size 2", "--tp 4 --mode 2d", marks=pytest.mark.exhaustive),
    ],
)
def test_it_is_trls_dpo_even_if_it_is_killed(inputs, tmp_path, lora, before, after):
    expected = AutoModelForCausalLM.from_pretrained(inputs[0], dtype=torch.float32, attention_dropout=0.0)
    output, recipe = tmp_path / "out", RECIPE + ["--lora", "--weight-decay", 1e-9] * lora
    if lora:
        finetune(inputs, tmp_path / "start", *recipe, "--learning-rate", 1e-30)  # it stays as it begins
        expected = PeftModel.from_pretrained(expected, tmp_path / "start", is_trainable=True)
    logged_by_trl = train_with_trl(expected, tmp_path / "trl")

    recipe += ["--learning-rate", RATE, "--eval-data", inputs[1].with_stem("evaluated"), "--keep-last"]
    flags = arguments(inputs, output, *recipe, "--save-steps", 2, *before.split())
    done = subprocess.run([*PYTHON, "-c", KILL_AFTER_SAVE, *flags], capture_output=True, text=True, timeout=300)
    assert done.returncode == -signal.SIGKILL, done.stderr
    if not lora:  # they are then computed again, and not from the checkpoint
        (output / ".unfinished/reference").unlink()
    finetune(inputs, output, *recipe, "--resume", *after.split())

    for ours, theirs in [("loss", "loss"), ("grad_norm", "grad_norm"), ("reward_margin", "rewards/margins")]:
        assert logged(output, ours) == pytest.approx(logged_by_trl(theirs), abs=1e-4, rel=1e-4)
    assert logged(output, "loss", "eval") == pytest.approx(logged_by_trl("eval_loss"), abs=1e-4)
    trained = PeftModel.from_pretrained(opened(inputs[0]), output) if lora else opened(output)
    weights = trained.state_dict()
    assert_close(weights, {name: expected.state_dict()[name] for name in weights})


def test_evaluation_data_of_another_kind_is_refused(inputs, tmp_path):
    told = refusal(inputs, tmp_path / "out", *RECIPE, "--eval-data", inputs[1].with_stem("data"))
    assert "Only one of DATA and --eval-data has preference pairs" in told
