import os
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
from typer.testing import CliRunner

import shardwise as sw
from shardwise import native
from shardwise.autoshard.planner import Planner
from shardwise.cli.app import app
from shardwise.cli.doctor import examine
from shardwise.models import shard_plan
from shardwise.models.families.registry import FAMILIES
from support import zoo
from support.forking.client import SHARDWISE
from support.hosts import fake_host
from support.models import SMOLLM, saved, tiny

pytestmark = pytest.mark.slow

A_HOST = ["--devices-per-host", 1, "--device-memory", "8GB", "--memory-bandwidth", "50GB/s", "--flops", "1TFLOP/s"]


def shell(*arguments, stdin=b"", **options):
    command = [*SHARDWISE, *map(str, arguments)]
    return subprocess.run(command, input=stdin, capture_output=True, timeout=300, **options)


def invoke(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


@pytest.mark.fresh_processes
@pytest.mark.exhaustive
def test_the_readmes_command(tmp_path):
    done = shell("generate", SMOLLM, "The capital of France is", "--tp", 2, "--max-tokens", 2, cwd=tmp_path)
    assert (done.returncode, done.stdout) == (0, b" Paris.\n")
    assert b"Loading weights" in done.stderr


def test_a_prompt_on_stdin_as_windows_saves_it(text_folder, text_llm):
    flags = ["--max-tokens", 20, "--temperature", 1, "--seed", 5, "--logit-bias", '{"70": 2}', "--shares", "2,1"]
    done = shell("generate", text_folder, *flags, stdin="\ufeffé\r\nb\r\n".encode())
    [expected] = text_llm.generate("é\nb", max_tokens=20, temperature=1, seed=5, logit_bias={70: 2})
    assert done.stdout.decode() == expected.text + "\n"


def test_chat_commands_are_obeyed_and_not_sent(text_folder, text_llm):
    typed = b"one\n/clear\n/claer\n/bin is a path\n/system Be long\nthree\n/system\n/clear\nfour\n /bye \nfive\n"
    done = shell("chat", text_folder, "--system", "Be brief", "--max-tokens", 12, stdin=typed)

    def reply(*turns):
        return text_llm.chat([{"role": role, "content": text} for role, text in turns], max_tokens=12).text

    path = ("user", "/bin is a path")
    replies = [reply(("system", "Be brief"), ("user", "one")), reply(("system", "Be brief"), path)]
    replies += [
        reply(("system", "Be long"), path, ("assistant", replies[1]), ("user", "three")),
        reply(("user", "four")),
    ]
    assert done.stdout.decode() == "".join(each + "\n" for each in replies)
    assert (done.returncode, done.stderr.decode().count("/bye ends the chat")) == (0, 1)


def test_chat_keeps_the_conversation(text_folder, text_llm):
    done = shell("chat", text_folder, "--system", "Be brief", "--max-tokens", 6, stdin=b"one\n\ntwo\n")
    messages = [{"role": "system", "content": "Be brief"}]
    for line in ("one", "two"):
        messages.append({"role": "user", "content": line})
        messages.append({"role": "assistant", "content": text_llm.chat(messages, max_tokens=6).text})
    assert done.stdout.decode() == "".join(message["content"] + "\n" for message in messages[2::2])


@pytest.mark.parametrize(
    ("arguments", "stdin", "named"),
    [
        (["./absent", "Hi"], b"", "absent"),
        (["./absent", "Hi", "--tp", "two"], b"", "--tp"),
        (["./absent", "Hi", "--top-p", "7"], b"", "top_p"),
        (["./absent"], b"\xff\xfe", "UTF-8"),
    ],
)
@pytest.mark.fresh_processes
def test_an_error_is_one_message(arguments, stdin, named):
    done = shell("generate", *arguments, stdin=stdin)
    [message] = done.stderr.decode().splitlines()
    assert (done.returncode, done.stdout) == (1, b"")
    assert named in message


def test_plan_fetches_no_weights(tmp_path):
    result = invoke("plan", SMOLLM, "--tp", 2, "--cache-dir", tmp_path)
    rows = [line.split()[:8] for line in result.stdout.splitlines() if " cpu " in line]
    assert rows == [[str(rank), "cpu", "4-5", "2", "768", "24576", "136.8", "MB"] for rank in range(2)]
    assert [path.name for path in tmp_path.glob("*/snapshots/*/*")] == ["config.json"]


def test_plan_describes_a_model_that_does_not_fit(llama_folder, tmp_path):
    shutil.copy(llama_folder / "config.json", tmp_path)
    result = invoke("plan", tmp_path, "--config-overrides", '{"vocab_size": 100000000000}')
    assert result.exit_code == 0
    assert "does not fit" in result.stdout


@pytest.mark.parametrize(
    ("family", "flags"),
    [*((family, []) for family in FAMILIES), ("opt", ["--backend", "reference"]), ("llama", ["--dtype", "bfloat16"])],
)
@pytest.mark.sweep("^(llama|opt|mixtral|qwen3_5_text|gemma4_text)-")
def test_verify_accepts_right_answers(family, flags, tmp_path):
    result = invoke("verify", saved(model := tiny(family), tmp_path), "--tp", 2, *flags)
    assert result.exit_code == 0, result.output
    assert result.stdout.count(" ok\n") == 2 + model.config.get_text_config().num_hidden_layers


@pytest.mark.parametrize("command", [["verify", "--tp", 1], ["plan", "--devices", "cpu", "--hosts", 2, *A_HOST]])
def test_a_subfolder_is_entered_once(command, llama_folder):
    result = invoke(*command, llama_folder.parent, "--subfolder", llama_folder.name)
    assert result.exit_code == 0, result.exception


def test_verify_names_the_first_layer_that_differs(tmp_path, monkeypatch):
    def faulty(*arguments):
        plan = shard_plan.plan_decoder(*arguments)
        splits = plan.tensors["model.layers.1.mlp.up_proj.weight"].splits
        splits[0] = splits[0][::-1]
        return plan

    monkeypatch.setattr("shardwise.planning.layout.plan_decoder", faulty)
    result = invoke("verify", saved(tiny(num_hidden_layers=3), tmp_path), "--tp", 2)
    assert isinstance(result.exception, sw.ShardwiseError)
    assert str(result.exception).endswith("is model.layers.1.")


def test_bench_reports_both_speeds(llama_folder):
    lines = invoke("bench", llama_folder, "--tp", 2, "--batch", 2, "--max-tokens", 8).stdout.splitlines()
    assert [line.split()[0] for line in lines if "tokens/s" in line] == ["Prefill", "Decode"]


def test_doctor(tmp_path, monkeypatch):
    assert native.instruction_set() in invoke("doctor").stdout
    assert shell("doctor", env=os.environ | {"SHARDWISE_ISA": "sse9"}).returncode == 1
    monkeypatch.setattr(native, "is_built", lambda: False)
    files = {
        "sys/fs/cgroup/cpu.max": "50000 100000",
        "sys/fs/cgroup/memory.max": "1000000",
        "sys/kernel/mm/transparent_hugepage/enabled": "always madvise [never]",
    }
    advice = {finding.topic: finding.advice for finding in examine(fake_host(tmp_path, files))}
    assert "compiler" in advice["Instruction set"]
    assert all(advice[topic] for topic in ("CPU quota", "Memory", "Huge pages"))


def test_output_that_cannot_be_written_is_one_message(text_folder):
    command = [*SHARDWISE, "generate", text_folder, "é", "--max-tokens", "9"]
    with Path("/dev/full").open("wb") as full:
        done = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
    assert done.returncode != 0
    assert "Error: [Errno 28]" in done.stderr
    assert "Traceback" not in done.stderr


def test_verify_on_experts_of_an_odd_width(tmp_path):
    assert invoke("verify", saved(tiny("mixtral", intermediate_size=37), tmp_path), "--tp", 3).exit_code == 0


def test_plan_takes_any_model(tmp_path):
    model = zoo.build("clip", causal=False)
    (saved(model, tmp_path) / "model.safetensors").unlink()
    assert "CLIPModel on 3 ranks: 100.0%" in invoke("plan", tmp_path, "--tp", 3).stdout
    assert sw.Plan.from_json(invoke("plan", tmp_path, "--tp", 3, "--json").stdout) == sw.plan(model, tp=3)


def test_verify_takes_any_model(tmp_path):
    result = invoke("verify", saved(zoo.build("llava", causal=False), tmp_path), "--tp", 2)
    assert result.exit_code == 0, result.output
    assert all(name in result.stdout for name in ("language_model.layers.1 ", "encoder.layers.1 ", "logits "))


def test_verify_names_the_first_layer_of_any_model_that_differs(tmp_path, monkeypatch):
    def faulty(*arguments, find=Planner.plan):
        plan = find(*arguments)
        weights = plan.regions["encoder.block.1.layer.1.DenseReluDense.wo"].weights
        name = "encoder.block.1.layer.1.DenseReluDense.wi.weight"
        weights[name] = replace(weights[name], ranges=weights[name].ranges[::-1])
        return plan

    monkeypatch.setattr(Planner, "plan", faulty)
    result = invoke("verify", saved(zoo.build("t5", causal=False), tmp_path), "--tp", 2)
    assert str(result.exception).endswith("is encoder.block.1.")
