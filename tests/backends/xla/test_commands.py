"""What the command says about XLA devices."""

import pytest
from typer.testing import CliRunner

from shardwise.cli.app import app
from support import zoo

pytestmark = pytest.mark.slow


def printed(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


@pytest.mark.parametrize(("family", "region"), [("bert", "attention.output.dense"), ("olmo2", "self_attn.o_proj")])
def test_plan_takes_a_model_that_keeps_its_own_code(family, region, tmp_path):
    zoo.build(family, causal=family != "bert", num_hidden_layers=1).config.save_pretrained(tmp_path)
    assert region in printed("plan", tmp_path, "--devices", "xla", "--tp", 2)


def test_bench_counts_the_devices(llama_folder):
    flags = "--devices xla --tp 2 --prompt-tokens 1 --max-tokens 2 --repeats 1 --max-context 16"
    assert "tp=2, xla backend" in printed("bench", llama_folder, *flags.split())


def test_doctor_lists_them():
    assert "XLA devices      only host devices, with JAX" in printed("doctor")
