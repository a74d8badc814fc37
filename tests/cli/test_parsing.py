"""Repeated flags, and hints for names that we do not have."""

import subprocess
import sys
from importlib.metadata import version

import pytest
import typer
from typer.core import TyperOption
from typer.testing import CliRunner

import shardwise as sw
from shardwise.cli.app import app

COMMANDS = typer.main.get_command(app).commands


def complaint(*words):
    result = CliRunner().invoke(app, list(words))
    assert result.exit_code == 2
    return " ".join(result.output.replace("│", " ").split())


@pytest.mark.parametrize("name", [name for name in COMMANDS if name != "doctor"])
def test_no_repeated_flag_is_dropped(name):
    options = [each for each in COMMANDS[name].params if isinstance(each, TyperOption)]
    flags = [each.opts[0] for each in options if not each.is_flag and not each.multiple]
    assert "--revision" in flags
    for flag in flags:
        with pytest.raises(Exception, match=f"{flag} is given more than once"):
            COMMANDS[name].make_context(name, ["model", flag, "1", f"{flag}=2"])


def test_repeats_that_lose_nothing_pass():
    words = ["model", "--tp", "2", "--tp=2", "--stop", "--tp", "--stop", "b", "--ignore-eos", "--ignore-eos"]
    given = COMMANDS["generate"].make_context("generate", [*words, "--", "--prompt"]).params
    assert (given["tp"], list(given["stop"]), given["prompt"]) == ("2", ["--tp", "b"], "--prompt")
    assert "--adapter is given more than once" in complaint("chat", "model", "--adapter", "a", "--adapter", "b")


@pytest.mark.parametrize(
    ("command", "flag", "hint"),
    [
        ("serve", "--max-model-len", "--max-context"),
        ("serve", "--kv-cache-dtype", "--kv-dtype"),
        ("serve", "--max-num-seqs", None),
        ("serve", "--max-total-tokens", None),  # one request's limit in TGI, and the whole cache in SGLang
        ("generate", "--max_tokens", "--max-tokens"),
        ("generate", "--temprature", "--temperature"),
        ("generate", "--tokens", None),
        ("finetune", "--model", None),
        ("finetune", "--gradient-accumulation-steps", None),
        ("finetune", "--lr_scheduler_type", "--lr-scheduler"),
        ("finetune", "--val-set-size", "--eval-fraction"),
        ("finetune", "--steps-per-eval", "--eval-steps"),
    ],
)
def test_hints_for_flags(command, flag, hint):
    told = complaint(command, "model", flag, "1").partition(f"No such option: {flag}.")[2]
    assert told and [word for word in told.split() if word.startswith("--")] == [f"{hint}."] * bool(hint)


@pytest.mark.parametrize(
    ("takes", "name", "advice"),
    [
        (sw.SamplingParams, "max_completion_tokens", "Use 'max_tokens'"),
        (sw.SamplingParams, "top_logprobs", "Use 'logprobs'"),
        (sw.SamplingParams, "frequncy_penalty", "Use 'frequency_penalty'"),
        (sw.SamplingParams, "allowed_token_ids", "The options are"),
        (sw.SamplingParams, "max_length", "The options are"),
        (sw.SamplingParams, "top_a", "The options are"),
        (sw.SamplingParams, "diversity_penalty", "The options are"),
        (sw.LLM, "kv_cache_dtype", "Use 'kv_dtype'"),
        (sw.LLM, "ep", "The options are"),
        (sw.LLM, "tokenizer_mode", "The options are"),
    ],
)
def test_hints_for_keywords(takes, name, advice):
    with pytest.raises(ValueError, match=advice):
        takes(*["model"] * (takes is sw.LLM), **{name: 1})


def test_version():
    result = CliRunner().invoke(app, ["--version"])
    assert (result.exit_code, result.stdout) == (0, f"shardwise {version('shardwise')}\n")


@pytest.mark.parametrize("name", COMMANDS)
def test_help_explains_every_flag(name):
    assert [each.name for each in COMMANDS[name].params if not each.help] == []
    result = CliRunner().invoke(app, [name, "--help"])
    assert result.exit_code == 0
    assert "<bool>" not in result.stdout


def test_help_imports_neither_torch_nor_transformers():
    script = "import sys, shardwise.cli.app; print({'torch', 'transformers'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"
