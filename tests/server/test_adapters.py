"""Adapters that clients name as the model."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from transformers import AutoModelForCausalLM

from shardwise.cli.flags import read_adapters
from shardwise.errors import InvalidArgument
from support.adapters import trained
from support.models import PROMPT, logits_of
from support.serving import CHAT, serving


@pytest.mark.slow
def test_requests_choose_among_the_operators_adapters(text_folder, tmp_path):
    models = {"m": (base := AutoModelForCausalLM.from_pretrained(text_folder))}
    models |= {name: trained(base, tmp_path / name, r=rank) for name, rank in {"a": 4, "b": 8}.items()}
    (tmp_path / "b/chat_template.jinja").write_text("{% for m in messages %}{{ m.content }}{% endfor %}")
    with serving(text_folder, "--adapters", f"a={tmp_path / 'a'}", "--adapters", f"b={tmp_path / 'b'}") as server:
        listed = json.loads(server.fetch("/v1/models")[1])["data"]
        assert {each["id"]: each.get("parent") for each in listed} == {"m": None, "a": "m", "b": "m"}

        def check(name):
            reply = server.client.completions.create(model=name, prompt=PROMPT, echo=True, logprobs=0, max_tokens=0)
            expected = logits_of(models[name], PROMPT).log_softmax(-1)[range(20), PROMPT[1:]].tolist()
            assert reply.choices[0].logprobs.token_logprobs[1:] == pytest.approx(expected, abs=1e-4)
            return reply.model

        with ThreadPoolExecutor(6) as threads:
            assert list(threads.map(check, [*models] * 2)) == [*models] * 2
        chats = [server.client.chat.completions.create(model=name, messages=CHAT, max_tokens=1) for name in "mab"]
        assert chats[0].usage.prompt_tokens == chats[1].usage.prompt_tokens > chats[2].usage.prompt_tokens
        assert server.fetch("/v1/completions", {"model": str(tmp_path / "a"), "prompt": PROMPT})[0] == 404


@pytest.mark.exhaustive
def test_the_page_offers_an_adapter_that_brings_the_chat_template(text_folder, tmp_path):
    base = shutil.copytree(text_folder, tmp_path / "base")
    for name in "ab":
        trained(AutoModelForCausalLM.from_pretrained(base), tmp_path / name)
    (base / "chat_template.jinja").rename(tmp_path / "b/chat_template.jinja")
    with serving(base, "--tp", "1", *(f"--adapters={name}={tmp_path / name}" for name in "ab")) as server:
        assert json.loads(server.fetch("/status")[1])["chat_models"] == ["b"]
        assert server.fetch("/v1/chat/completions", {"model": "b", "messages": CHAT, "max_tokens": 1})[0] == 200


@pytest.mark.parametrize(("flags", "words"), [(["./lora"], "a name and a place"), (["a=x", "a=y"], "two adapters")])
def test_wrong_flags(flags, words):
    with pytest.raises(InvalidArgument, match=words):
        read_adapters(flags)
