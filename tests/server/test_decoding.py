import json
import subprocess

import pytest

from support.forking.client import SHARDWISE
from support.serving import CHAT, serving

pytestmark = pytest.mark.slow

BEAMS = {"num_beams": 3, "length_penalty": 0.5, "early_stopping": "never"}


def test_beams(server, text_llm):
    wanted = text_llm.generate(["Hi", "DEF"], max_tokens=6, n=2, **BEAMS)
    reply = server.complete(["Hi", "DEF"], BEAMS, max_tokens=6, n=2)
    assert [each.text for each in reply.choices] == [each.text for each in wanted]
    assert not reply.usage.model_extra
    reply = server.chat(max_tokens=6, top_p=0, extra_body=BEAMS)
    assert reply.choices[0].message.content == text_llm.chat(CHAT, max_tokens=6, **BEAMS).text
    for wrong, message in [
        ({"stream": True}, "stream cannot be used"),
        ({"num_beams": 65}, "num_beams"),
        ({"early_stopping": "no"}, "'never'"),
        ({"echo": True, "logprobs": 0}, "echo and logprobs"),
        ({"response_format": {"type": "json_object"}}, "response_format"),
        ({"num_beams": 64, "prompt": ["a"] * 65}, "4160 sequences"),
    ]:
        status, text = server.fetch("/v1/completions", {"prompt": "Hi"} | BEAMS | wrong)
        assert status == 400 and message in text


def test_beams_from_the_command(text_folder, text_llm):
    flags = ["--num-beams", "3", "--early-stopping", "true", "--max-tokens", "6"]
    printed = subprocess.check_output([*SHARDWISE, "generate", text_folder, "Hi", *flags]).decode()
    assert printed == text_llm.generate("Hi", num_beams=3, early_stopping=True, max_tokens=6)[0].text + "\n"


def test_counts_of_guesses(text_folder):
    with serving(text_folder, "--draft", "ngram") as server:
        body = {"prompt": "aaaa", "max_tokens": 40, "logit_bias": {"70": 100}}
        usage = json.loads(server.fetch("/v1/completions", body)[1])["usage"]
        assert 0 < usage["accepted_tokens"] <= usage["drafted_tokens"]
        for name in ("drafted_tokens", "accepted_tokens"):
            assert server.metric(f"{name}_total") == usage[name]
