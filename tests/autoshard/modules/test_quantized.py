"""int8 for the linear layers of a model that keeps its own forward."""

import pytest
import torch
from safetensors.torch import load_file
from typer.testing import CliRunner

import shardwise as sw
from shardwise.backends.platform import TORCH_PROCESS_BYTES
from shardwise.cli.app import app
from shardwise.host import Host
from support import custom, zoo
from support.matching import assert_same_calls
from support.models import assert_close, saved
from support.rounding import with_rounded_linears

pytestmark = pytest.mark.slow

IDS = torch.randint(101, (3, 20), generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def reader():
    whole = zoo.rerandomised(custom.Reader())
    with sw.parallelize(whole, tp=3, quantize="int8", dtype="float32", example_inputs=IDS[:, :5]) as model:
        yield model, whole, with_rounded_linears(whole)


@torch.no_grad()
def test_a_modules_own_code_sees_the_rounded_weights(reader):
    model, whole, rounded = reader
    assert model.plan.sharded_fraction > 0.9  # 100 inner units and heads of 8: ranks share blocks
    assert_close(model(IDS), rounded(IDS), 1e-5)
    assert_close(model.in_inference_mode(IDS), rounded(IDS), 1e-5)
    assert (model(IDS) - whole(IDS)).abs().max() > 1e-4
    assert torch.equal(model.direct.weight, rounded.direct.weight)
    assert torch.equal(model.rows(2).mul_(2), 2 * rounded.rows(2))  # the caller gets a copy of its own


def test_the_plan_gives_the_bytes_held(reader):
    model, whole, _ = reader
    plan = sw.Plan.from_json(sw.plan(whole, tp=3, quantize="int8", example_inputs=IDS[:, :5]).to_json())
    assert [rank.weight_bytes for rank in model.ranks] == plan.bytes_per_rank


def test_saved_widened_for_load_state_dict(reader, tmp_path):
    model, _, rounded = reader
    model.save(tmp_path)
    assert_close(load_file(tmp_path / "model.safetensors"), dict(rounded.state_dict()), 0)


def test_a_change_to_a_weight_is_never_lost_silently():
    with sw.parallelize(custom.Reader(), tp=1, quantize="int8") as model:
        for way, message in [
            ("whole", "Leave quantize out"),
            ("row", "Leave quantize out"),
            ("data", "Leave quantize out"),
        ]:
            with pytest.raises(sw.ShardwiseError, match=message):
                model.change(way)
        with pytest.raises(ValueError, match="outside an embedding table"):
            model(-IDS)


def test_conv1d_and_a_tied_table_are_saved_and_reopened(tmp_path):
    whole, inputs = zoo.build("gpt2"), zoo.inputs_for("text")
    rounded = with_rounded_linears(whole)
    with sw.load(saved(whole, tmp_path / "source"), tp=2, quantize="int8", dtype="float32") as model:
        assert_same_calls(model, rounded, inputs, new_tokens=3)
        logits, held = model(**inputs).logits, [rank.weight_bytes for rank in model.ranks]
        model.save(tmp_path / "int8")
    with sw.load(tmp_path / "int8", tp=2, dtype="float32") as model:
        assert torch.equal(model(**inputs).logits, logits)
        assert [rank.weight_bytes for rank in model.ranks] == held == sw.plan(tmp_path / "int8", tp=2).bytes_per_rank


def test_memory_is_checked_for_the_rounded_weights(tmp_path, monkeypatch):
    whole = zoo.build("vit", causal=False)
    room = TORCH_PROCESS_BYTES + whole.num_parameters() * 2
    monkeypatch.setattr(Host, "free_memory", lambda self: (room, "the test"))
    command = ["plan", str(saved(whole, tmp_path)), "--tp", "1"]
    assert "does not fit" in CliRunner().invoke(app, command).output
    assert "The weights fit here" in CliRunner().invoke(app, [*command, "--quantize", "int8"]).output
