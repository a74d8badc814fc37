import copy
import errno
import fcntl
import json
import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion
from transformers import AutoModelForCausalLM
from typer.testing import CliRunner

import shardwise as sw
from shardwise.cli.app import app
from shardwise.cli.batch import runner
from shardwise.cli.batch.output_file import id_of
from shardwise.server.in_process import InProcessServer
from support.adapters import trained
from support.editing import change_one_row
from support.forking.client import SHARDWISE
from support.models import PROMPT, logits_of
from support.processes import eventually

pytestmark = pytest.mark.slow

CHAT = [{"role": "user", "content": "Hi"}]


class Files:
    def __init__(self, model, folder):
        self.model, self.input, self.output = model, folder / "in.jsonl", folder / "out.jsonl"

    @property
    def arguments(self):
        return ["generate", str(self.model), "--input", str(self.input), "--output", str(self.output)]

    def writing_to(self, output):
        other = copy.copy(self)
        other.output = output
        return other

    def write(self, *lines):
        self.input.write_text("".join((each if isinstance(each, str) else json.dumps(each)) + "\n" for each in lines))

    def run(self, *flags):
        """The error's message, if there is one."""
        error = CliRunner().invoke(app, [*self.arguments, "--max-tokens", "4", *flags]).exception
        assert isinstance(error, sw.ShardwiseError | None)
        return error and str(error)

    @property
    def records(self):
        return list(map(json.loads, self.output.read_text().splitlines()))

    @property
    def ids(self):
        return sorted(each["id"] for each in self.records)


@pytest.fixture
def files(text_folder, tmp_path):
    return Files(text_folder, tmp_path)


def numbered(count, **options):
    return [{"id": index, "prompt": f"Line {index}", **options} for index in range(count)]


def test_results_of_a_file_as_windows_saves_it(files, text_llm):
    sampled = {"temperature": 1, "seed": 3, "n": 2, "max_tokens": 6}
    lines = [
        {"id": 1, "prompt": "é\u2028b", "messages": None},
        {"id": "1", "messages": CHAT, "logit_bias": {"70": 2}, **sampled},
        {"id": "ids", "prompt": [5, 6], "logprobs": 1.0},
    ]
    text = "\r\n \r\n".join(json.dumps(each, ensure_ascii=False) for each in lines)
    files.input.write_bytes(text.encode("utf-8-sig"))
    assert files.run("--tp", "2") is None
    expected = {
        1: text_llm.generate("é\u2028b", max_tokens=4),
        "1": text_llm.chat(CHAT, logit_bias={70: 2}, **sampled),
        "ids": text_llm.generate([5, 6], max_tokens=4),
    }
    assert {each["id"]: [(out["text"], out["token_ids"]) for out in each["outputs"]] for each in files.records} == {
        name: [(out.text, out.token_ids) for out in outputs] for name, outputs in expected.items()
    }
    before = files.output.read_bytes()
    files.write(*reversed(lines))
    assert files.run() is None
    assert files.output.read_bytes() == before


def test_each_bad_line_has_one_error_and_spoils_no_other(files):
    good = {"id": "good", "prompt": "a"}
    with_ids = {
        "max_tokens": {"prompt": "a", "max_new_tokens": 3},
        "temperature": {"prompt": "a", "temprature": 1},
        "response_format": {"prompt": "a", "response_format": {"type": "json_object"}},
        "not both": {"prompt": "a", "messages": CHAT},
        "messages must": {"messages": "Hi"},
        "prompt must": {"prompt": 5},
        "one string": {"prompt": ["a", "b"]},
        "context": {"prompt": "a" * 2000},
    }
    files.write(good, good, good, "{", "{", "[1]", {"id": 1.5}, *({"id": k, **v} for k, v in with_ids.items()))
    files.input.write_bytes(files.input.read_bytes() + b'{"id": 1, "prompt": "\xe9"}\n')
    assert "15 of 16 lines failed" in files.run()
    errors = [each for each in files.records if "error" in each]
    assert all(each["id"] in each["error"] for each in errors if each["id"])
    assert sorted(int(each["error"].split()[1]) for each in errors if not each["id"]) == [2, 3, 4, 5, 6, 7, 16]
    files.output.write_text("".join(json.dumps(each) + "\n" for each in errors[:3]))
    assert "15 of 16 lines failed" in files.run()
    assert len(files.records) == 16
    assert [each["id"] for each in files.records if "outputs" in each] == ["good"]


def test_lines_without_ids_and_with_other_columns(files, text_llm, caplog):
    data = {"choices": ["x"], "score": 2.0, "gap": None, "custom_id": "c", "error": {"a": 1}, "input_error": 0}
    tools = [{"type": "function", "function": {"name": "now", "parameters": {"type": "object", "properties": {}}}}]
    lines = [{"prompt": "a", **data}, "", {"prompt": "a", "digest": "d"}, {"id": 3.0, "messages": CHAT}]
    files.write(*lines, {"id": "tools", "messages": CHAT, "tools": json.dumps(tools)})
    assert files.run() is None
    assert caplog.text.count("copied to the output") == 1
    found = {each["id"]: each for each in files.records}
    assert found.keys() == {"line-1", "line-3", 3, "tools"}
    carried = {name: found["line-1"]["input_input_error" if name == "error" else name] for name in data}
    assert carried == data and "error" not in found["line-1"]
    assert (found["line-3"]["line"], found["line-3"]["input_digest"]) == (3, "d")
    assert found["line-3"]["outputs"][0]["token_ids"] == text_llm.generate("a", max_tokens=4)[0].token_ids
    assert found["tools"]["prompt_tokens"] == len(text_llm.chat(CHAT, tools=tools, max_tokens=1).prompt_token_ids)
    before = files.output.read_bytes()
    assert files.run() is None
    files.write({"prompt": "b"}, *lines)
    assert "the id 'line-1'" in files.run()
    assert files.output.read_bytes() == before


def request(name, url="/v1/chat/completions", **body):
    return {"custom_id": name, "method": "POST", "url": url, "body": {"model": "gpt-4o-mini", **body}}


def test_a_batch_file_of_openai_is_answered_in_its_shape_and_resumed(files, text_llm):
    lines = [
        "{",
        request("chat", messages=CHAT, max_completion_tokens=6, stream=True),
        request("text", "/completions", prompt="a") | {"id": 7},
        request("field", messages=CHAT, temperature="hot"),
        request("route", "/v1/nothing"),
        request("chat", messages=CHAT),
        {"id": "plain", "prompt": "a"},
    ]
    files.write(*lines)
    assert "5 of 7 lines failed" in files.run()
    found = {each["custom_id"]: each for each in files.records}
    chat = ChatCompletion.model_validate(found["chat"]["response"]["body"])
    assert (chat.choices[0].message.content, chat.model) == (text_llm.chat(CHAT, max_tokens=6).text, str(files.model))
    text = Completion.model_validate(found["text"]["response"]["body"])
    assert (text.choices[0].text, found["text"]["input_id"]) == (text_llm.generate("a", max_tokens=4)[0].text, 7)
    outcomes = {
        name: ((each["response"] or {}).get("status_code"), bool(each["error"])) for name, each in found.items()
    }
    failures = {"field": (400, True), "route": (404, True), "plain": (None, True), None: (None, True)}
    assert outcomes == {"chat": (200, False), "text": (200, False), **failures}
    assert found["field"]["response"]["body"]["error"]["param"] == "temperature"
    files.write(*lines[:3], request("field", messages=CHAT), *lines[4:])
    assert "4 of 7 lines failed" in files.run()
    assert [(each["custom_id"], each["error"]) for each in files.records[7:]] == [("field", None)]
    files.write(request("chat", messages=CHAT))
    assert "the id 'chat'" in files.run()


@pytest.mark.exhaustive
def test_a_ranks_death_is_no_error_of_an_openai_line(files, monkeypatch):
    files.write(*(request(str(index), "/v1/completions", prompt=f"Line {index}") for index in range(20)))
    post = InProcessServer.post

    def dying(server, path, body):
        if body["prompt"] == "Line 10":
            os.kill(server._model.ranks[1].pid, signal.SIGKILL)
        return post(server, path, body)

    with monkeypatch.context() as patch:
        patch.setattr(InProcessServer, "post", dying)
        assert "Rank 1" in files.run("--tp", "2")
    assert files.run() is None
    assert sorted(int(each["custom_id"]) for each in files.records) == list(range(20))


@pytest.mark.exhaustive
def test_a_schema_flag_applies_to_openai_lines(files):
    files.write(
        request("a", messages=CHAT), request("b", "/v1/messages", messages=CHAT), request("c", "/tokenize", prompt="a")
    )
    assert files.run("--json-schema", '{"const": 77}', "--stop", "x") is None
    chat, message, tokens = (each["response"]["body"] for each in sorted(files.records, key=lambda x: x["custom_id"]))
    assert chat["choices"][0]["message"]["content"] == message["content"][0]["text"] == "77" and tokens["count"] == 2
    files.output.unlink()
    assert "2 of 3 lines failed" in files.run("--json-schema", '{"type": "array", "uniqueItems": true}')


@pytest.mark.exhaustive
@pytest.mark.parametrize("form", ["plain", "openai"])
def test_lines_choose_among_adapters(files, tmp_path, form):
    models = {"base": (base := AutoModelForCausalLM.from_pretrained(files.model)), "a": trained(base, tmp_path / "a")}
    flags, names = ["--adapters", f"a={tmp_path / 'a'}"], {"base": None, "a": "a", "typo": "b"}
    if form == "plain":
        files.write(*({"id": k, "prompt": PROMPT, "adapter": v, "logprobs": 0} for k, v in names.items()))
    else:
        files.write(*(request(k, "/v1/completions", prompt=PROMPT, model=v, logprobs=0) for k, v in names.items()))
    assert "1 of 3 lines failed" in files.run(*flags)
    found = {id_of(each): each for each in files.records}
    for name, model in models.items():
        if form == "plain":
            [best] = found[name]["outputs"][0]["logprobs"][0].values()
        else:
            best = found[name]["response"]["body"]["choices"][0]["logprobs"]["token_logprobs"][0]
        assert best == pytest.approx(logits_of(model, PROMPT)[-1].log_softmax(0).max().item(), abs=1e-4)
    trained(base, tmp_path / "a", r=2)
    assert "another model's answers" in files.run(*flags)


@pytest.mark.parametrize("kept", [3, 40, -1])
def test_a_torn_last_line(files, kept):
    files.write(*numbered(3))
    files.run()
    first, second, _ = files.output.read_bytes().splitlines(keepends=True)
    files.output.write_bytes(first + second[:kept])
    assert files.run() is None
    assert files.ids == [0, 1, 2]


def test_a_kill_loses_and_doubles_nothing(files):
    files.write(*numbered(1200, max_tokens=20, ignore_eos=True))
    with subprocess.Popen([*SHARDWISE, *files.arguments, "--max-tokens", "4"]) as run:
        assert eventually(lambda: files.output.exists() and files.output.stat().st_size, 120)
        run.kill()
    assert files.output.read_bytes().count(b"\n") < 1200
    assert eventually(lambda: files.run("--tp", "2") is None)
    assert files.ids == list(range(1200))


def test_a_ranks_death_is_no_lines_error(files, monkeypatch):
    files.write(*numbered(20))
    agenerate = sw.LLM.agenerate

    def dying(llm, **arguments):
        if arguments["prompts"] == ["Line 10"]:
            os.kill(llm.ranks[1].pid, signal.SIGKILL)
        return agenerate(llm, **arguments)

    with monkeypatch.context() as patch:
        patch.setattr(sw.LLM, "agenerate", dying)
        assert "Rank 1" in files.run("--tp", "2")
    assert files.run() is None
    assert files.ids == list(range(20))


def test_an_edited_input(files):
    files.write(*numbered(1), {"id": 1, "prompt": 5})
    assert "1 of 2" in files.run()
    files.write(*numbered(3))
    assert files.run() is None
    assert files.ids == [0, 1, 1, 2]
    assert "have changed" in files.run("--seed", "1")
    files.write({"id": 7, "prompt": "new"}, {"id": 2, "prompt": "other"})
    assert "the id 2 (line 2" in files.run()
    assert files.ids == [0, 1, 1, 2]


def test_one_output_never_has_two_models_answers(files, tmp_path):
    original, files.model = files.model, shutil.copytree(files.model, tmp_path / "model")
    files.write(*numbered(1))
    assert files.run() is None
    before = files.output.read_bytes()
    change_one_row(files.model)
    for lines in (numbered(1), numbered(2), numbered(2)[1:]):
        files.write(*lines)
        assert "another model's answers, such as for the id 0" in files.run()
    shutil.copy(original / "model.safetensors", files.model)
    assert "another model's answers" in files.run("--quantize", "int8")
    (files.model / "chat_template.jinja").write_text("{{ messages[0].content }}")
    assert "another model's answers" in files.run()
    assert files.output.read_bytes() == before
    shutil.copytree(original, files.model, dirs_exist_ok=True)
    assert files.run() is None
    assert files.ids == [0, 1]


def test_an_output_of_the_first_version_is_resumed(files, monkeypatch):
    monkeypatch.setattr(runner, "_full_name", lambda _: "/models/tiny")  # where the sample's model lay
    shutil.copy(Path(__file__).with_name("batch_version_1.jsonl"), files.output)
    files.write(*numbered(3))
    assert files.run() is None
    assert files.ids == [0, 1, 2]
    assert "have changed" in files.run("--seed", "1")


@pytest.mark.parametrize("text", ["", "\ufeff\r\n \n"])
def test_an_empty_input_is_refused_and_leaves_no_output(files, text):
    files.input.write_text(text)
    assert files.run() == f"{files.input} holds no request: it is empty."
    assert not files.output.exists()


def test_an_output_that_cannot_be_written_is_named_with_the_cause(files, tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    files.write(*numbered(1))
    absent, long = tmp_path / "absent/out.jsonl", tmp_path / ("o" * 300)
    assert f"{absent} cannot be written, since there is no folder" in files.writing_to(absent).run()
    assert f"{long} cannot be written: File name too long" in files.writing_to(long).run()
    monkeypatch.setattr(os, "fsync", full)
    assert files.run() == f"The output {files.output} cannot be written: No space left on device."


def test_files_that_are_refused_stay_as_they_are(files):
    assert "--input must be" in files.run()
    files.input.write_text("id,prompt\n1,Hi\n")
    assert "Line 1 is not JSON" in files.run()
    files.write({"text": "Hi"})
    assert 'Line 1 needs "prompt"' in files.run()
    files.write(*numbered(1))
    assert "is the input" in files.writing_to(files.input).run()
    assert "place of the prompt" in files.run("Hi")
    for text in ("notes", '{"id": 1, "prompt": "a"}', '{"id": \n\n'):
        files.output.write_text(text)
        assert "not a result" in files.run()
        assert files.output.read_text() == text
    with files.output.open() as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert "Another run" in files.run()


@pytest.mark.parametrize(
    "flags", [["--choice", "77", "--choice", "88"], ["--regex", "77|88"], ["--json-schema", '{"enum": [77, 88]}']]
)
def test_structured_output_by_flags(files, flags):
    files.write(*numbered(1))
    assert files.run(*flags) is None
    assert files.records[0]["outputs"][0]["text"] in ("77", "88")
