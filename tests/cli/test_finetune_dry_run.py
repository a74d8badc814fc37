"""`shardwise finetune --dry-run`."""

import json
import re
import tempfile

import pytest
from peft import LoraConfig, get_peft_model

from shardwise.cli.finetune import dry_run
from support.finetune_command import TEMPLATE, finetune, opened, refusal, write_inputs

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    """The checkpoint has no weights. Also the model that it had."""
    folder, data = write_inputs(tmp_path_factory.mktemp("dry_run"))
    model = opened(folder)
    (folder / "model.safetensors").unlink()
    return folder, data, model


def shown(folder, data, tmp_path, *flags):
    return finetune((folder, data), tmp_path / "out", "--dry-run", "--chat-template", TEMPLATE, *flags).stdout


def test_the_example_is_marked_and_nothing_stays(inputs, tmp_path, monkeypatch):
    texts = ["[bold]Hi[/]\n  TRAINED | é", "Red: \x1b[31m\r", "And?", "No"]
    messages = [{"role": role, "content": text} for role, text in zip(["user", "assistant"] * 2, texts, strict=True)]
    (data := tmp_path / "data.jsonl").write_text((json.dumps({"messages": messages}) + "\n") * 10)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    text = shown(inputs[0], data, tmp_path, "--eval-fraction", 0.2, "--batch-size", 3, "--epochs", 2)
    assert text.splitlines()[1:7] == [
        r"  context | <s>[user][bold]Hi[/]\n",
        r"  context |   TRAINED | é</s>[assistant]",
        r"  TRAINED | Red: \x1b[31m\r</s>",
        r"  context | [user]And?</s>[assistant]",
        r"  TRAINED | No</s>",
        "",
    ]
    assert re.search(r"Training: +8 lines.*\nSteps: +6, .*\n.*\nEvaluation: +2 lines, every step\n", text)
    assert list(tmp_path.iterdir()) == [data]


@pytest.mark.exhaustive
def test_an_adapter_on_an_adapter_is_refused(tmp_path):
    folder, data = write_inputs(tmp_path)
    get_peft_model(opened(folder), LoraConfig()).save_pretrained(tmp_path / "first")
    assert "shardwise convert" in refusal((tmp_path / "first", data), tmp_path / "out", "--lora", "--dry-run")


def test_memory_follows_the_layout(inputs, tmp_path, monkeypatch):
    folder, data, model = inputs
    monkeypatch.setattr(dry_run, "format_bytes", lambda size: str(round(size)))

    def by_rank(*flags):
        """Weights, gradients, optimizer and activations."""
        rows = re.findall(r"^ +\d+ +(\d+) +(\d+) +(\d+) +(\d+) ", shown(folder, data, tmp_path, *flags), re.MULTILINE)
        return [list(map(int, row)) for row in rows]

    size = 4 * model.num_parameters()
    [[*held, activations]] = by_rank()
    assert held == [size, size, 2 * size]
    assert [each[:3] for each in by_rank("--dp", 2, "--zero", 1)] == [[size] * 3] * 2
    assert sum(each[0] for each in by_rank("--pp", 2)) == pytest.approx(size, rel=0.01)
    assert [each[0] for each in by_rank("--tp", 2)] == pytest.approx([size / 2] * 2, rel=0.02)
    assert by_rank("--activation-checkpointing")[0][3] < activations
    adapted = get_peft_model(model, LoraConfig(r=4, target_modules=["q_proj", "down_proj"]))
    adapter = 4 * adapted.get_nb_trainable_parameters()[0]
    [[*held, _]] = by_rank("--lora", "--lora-rank", 4, "--lora-targets", "q_proj,down_proj", "--dtype", "bfloat16")
    assert held == [size // 2 + adapter, adapter, 2 * adapter]
