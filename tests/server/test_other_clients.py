"""What the clients of vLLM, llama.cpp and Ollama send, and older or newer ones of OpenAI."""

import asyncio
import json
import os
import signal

import openai
import pytest
from openai.types.chat import ChatCompletion

from shardwise.server import event_stream
from shardwise.server.api_error import ApiError
from shardwise.server.infill import Infill
from support.chats import tokenizer_with
from support.models import saved, tiny
from support.serving import CHAT, serving

FLAG = {"type": "object", "properties": {"a": {"const": 1}}, "required": ["a"], "additionalProperties": False}
FUNCTIONS = [{"name": name, "parameters": FLAG} for name in "fg"]


def post(server, path, body):
    status, text = server.fetch(path, body)
    assert status == 200, text
    return json.loads(text)


def said(server, **fields):
    reply = post(server, "/v1/chat/completions", {"messages": CHAT} | fields)
    return ChatCompletion.model_validate(reply).choices[0].message.content


@pytest.mark.parametrize(
    "fields",
    [
        {"guided_json": FLAG, "guided_decoding_backend": "outlines"},
        {"json_schema": json.dumps(FLAG)},
        {"structured_outputs": {"json": FLAG}},
        {"structured_outputs": {"choice": ['{"a": 1}']}},
        {"guided_regex": r'\{"a": 1\}'},
        {"grammar": r'root ::= "{\"a\": 1}"'},
        {"response_format": {"type": "json_object", "schema": FLAG}},
        {"response_format": {"type": "json_schema", "json_schema": {"schema": FLAG | {"uniqueItems": True}}}},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_each_way_to_constrain_the_output(fields, server):
    assert said(server, **fields) == '{"a": 1}'


def test_a_strict_schema_is_kept_whole_or_refused(server):
    named = {"name": "a", "schema": {"type": "array", "uniqueItems": True}, "strict": True}
    with pytest.raises(openai.BadRequestError, match="uniqueItems"):
        server.chat(response_format={"type": "json_schema", "json_schema": named})


def test_fields_that_change_nothing_and_other_names(server, text_llm):
    idle = {"cache_prompt": True, "keep_alive": "5m", "num_ctx": 2048, "timings_per_token": True, "logit_bias": []}
    idle |= {"typical_p": 1.0, "mirostat": 0, "mirostat_tau": 5, "length_penalty": 1.0, "use_beam_search": False}
    idle |= {"reasoning_effort": "high", "verbosity": "low", "continue_final_message": False}
    plain, penalized = (text_llm.chat(CHAT, max_tokens=30, repetition_penalty=each).text for each in (1, 0.5))
    assert said(server, max_tokens=30, **idle) == plain != penalized == said(server, n_predict=30, repeat_penalty=0.5)
    assert said(server, choice=["abcd"], stop="bc", include_stop_str_in_output=True, max_tokens=-1) == "abc"
    forced = {"logit_bias": {"0": 100, "66": 50}, "max_tokens": 2}  # <s> and a
    assert said(server, skip_special_tokens=False, **forced) == "<s><s>"
    assert "a" not in said(server, bad_words=["a"], logit_bias={"66": 50}, max_tokens=2)


def test_functions_and_allowed_tools(server):
    for stream in (False, True):
        reply = server.chat(functions=FUNCTIONS, function_call={"name": "g"}, stream=stream)
        choices = [each.choices[0] for each in reply] if stream else reply.choices
        [call] = [call for each in choices if (call := (each.delta if stream else each.message).function_call)]
        assert (call.name, call.arguments, choices[-1].finish_reason) == ("g", '{"a": 1}', "function_call")
    old = [{"role": "assistant", "function_call": call.to_dict()}, {"role": "function", "name": "g", "content": "1"}]
    new = [{"role": "assistant", "tool_calls": [{"function": call.to_dict()}]}, {"role": "tool", "content": "1"}]
    assert post(server, "/tokenize", {"messages": CHAT + old}) == post(server, "/tokenize", {"messages": CHAT + new})
    tools = [{"type": "function", "function": each} for each in FUNCTIONS]
    for name in "fg":
        allowed = {"mode": "required", "tools": [{"type": "function", "function": {"name": name}}]}
        reply = server.chat(tools=tools, tool_choice={"type": "allowed_tools", "allowed_tools": allowed})
        assert reply.choices[0].message.tool_calls[0].function.name == name


def test_cached_tokens_count_each_prompt_once(server):
    before = server.metric("cached_tokens_total")
    first, again = (server.complete("Only this test sends it. " * 4, n=3, max_tokens=1).usage for _ in range(2))
    assert first.prompt_tokens_details.cached_tokens < 16
    assert 96 <= again.prompt_tokens_details.cached_tokens < again.prompt_tokens
    counted = sum(each.prompt_tokens_details.cached_tokens for each in (first, again))
    assert server.metric("cached_tokens_total") == before + counted


@pytest.mark.slow
def test_reasoning_is_counted_hidden_turned_off_or_ended(scripted_server, script):
    server, chat = scripted_server, script.asking("answer")
    *_, last = server.chat(chat, stream=True, stream_options={"include_usage": True})
    hidden = server.chat(chat, extra_body={"include_reasoning": False})
    assert [each.usage.completion_tokens_details.reasoning_tokens for each in (last, hidden)] == [8, 8]
    assert hidden.choices[0].message.to_dict() == {"role": "assistant", "content": "Yes. No.", "refusal": None}
    switches = [{"think": False}, {"reasoning": {"enabled": False}}, {"thinking": {"type": "disabled"}}]
    for off in [{"reasoning_effort": "none"}, *switches]:
        assert said(server, messages=script.asking("direct"), stop="\n", **off) == "Done"
    assert said(server, messages=script.asking("closed"), thinking_token_budget=5, choice=["Yes"]) == "Yes"


def test_tokenize_and_detokenize(server, text_llm):
    text, tokenizer = "DEF é" * 300, text_llm.tokenizer  # longer than the context
    ids = tokenizer.encode(text)
    counted = {"count": len(ids), "max_model_len": text_llm.max_context, "tokens": ids}
    names = {"token_strs": tokenizer.convert_ids_to_tokens(ids)}
    assert post(server, "/tokenize", {"model": "m", "prompt": text, "return_token_strs": True}) == counted | names
    assert post(server, "/detokenize", {"tokens": ids}) == dict.fromkeys(["prompt", "content"], f"<s>{text}")
    pieces = post(server, "/tokenize", {"content": "DEFé", "with_pieces": True})["tokens"]
    assert [each["piece"] for each in pieces] == ["DEF", [0xC3], [0xA9]]
    chat = post(server, "/tokenize", {"messages": CHAT})
    assert chat["tokens"] == text_llm.chat(CHAT, max_tokens=1).prompt_token_ids
    assert server.complete("ab", {"add_special_tokens": False}, max_tokens=1).usage.prompt_tokens == 2
    for path, body, named in [
        ("/tokenize", {"prompt": "a", "messages": CHAT}, "one of"),
        ("/tokenize", {"prompt": "a" * 140_000}, "131,072"),
        ("/detokenize", {"tokens": [-1]}, "vocabulary"),
    ]:
        status, text = server.fetch(path, body)
        assert status == 400 and named in text


FIM = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|file_sep|>"]


def test_a_suffix_takes_the_format_that_the_tokens_name():
    infill = Infill.of({token: index for index, token in enumerate(FIM)})
    assert infill.prompt("{a}", "b") == "<|fim_prefix|>{a}<|fim_suffix|>b<|fim_middle|>" and 3 in infill.stop_ids
    assert Infill.of({"[PREFIX]": 0, "[SUFFIX]": 1}).prompt("a", "b") == "[SUFFIX]b[PREFIX]a"
    with pytest.raises(ApiError, match="fill-in-the-middle"):
        Infill.of({FIM[0]: 0})


@pytest.mark.exhaustive
def test_a_suffix_through_the_server(tmp_path):
    (tokenizer := tokenizer_with(None, has_markers=False)).add_tokens(FIM)
    tokenizer.save_pretrained(tmp_path)
    with serving(saved(tiny(vocab_size=272), tmp_path)) as server:
        filled = server.complete("a", suffix="b", logprobs=0, max_tokens=1)
        spelled = server.complete("<|fim_prefix|>a<|fim_suffix|>b<|fim_middle|>", logprobs=0, max_tokens=1)
        ours, theirs = (each.choices[0].logprobs.token_logprobs for each in (filled, spelled))
        assert ours == pytest.approx(theirs, abs=1e-5) and filled.usage.prompt_tokens == 6
        [ended] = server.complete("a", suffix="b", logit_bias={str(tokenizer.get_added_vocab()[FIM[3]]): 100}).choices
        assert (ended.text, ended.finish_reason) == ("", "stop")


def test_a_silent_stream_is_kept_alive_until_it_ends(monkeypatch):
    monkeypatch.setattr(event_stream, "KEEP_ALIVE_SECONDS", 0.01)
    sent = []

    async def texts():
        for count in (2, 3):
            while sent.count(b":") < count:
                await asyncio.sleep(0.001)
            yield "a"

    async def run():
        async def send(message):
            sent.append(message.get("body"))

        await asyncio.wait_for(event_stream.EventStream(texts(), lambda: ":").stream_response(send), 30)
        await asyncio.sleep(0.05)

    asyncio.run(run())
    assert sent[:3] == [None, b":", b":"] and sent.count(b"a") == 2 and sent[-2:] == [b"a", b""]


@pytest.mark.exhaustive
def test_each_api_keeps_a_stream_alive_before_its_first_token_and_reports_a_later_failure(text_folder):
    with serving(text_folder) as server:
        os.kill(rank := server.rank_pids()[0], signal.SIGSTOP)
        chat = server.chat(stream=True)
        response = server.responses.create(model="m", input="Hi", stream=True)
        message = server.anthropic.messages.create(model="m", messages=CHAT, max_tokens=9, stream=True)
        with server.client.with_streaming_response.completions.create(model="m", prompt="a", stream=True) as raw:
            assert next(raw.iter_lines()) == ": keep-alive"
        os.kill(rank, signal.SIGKILL)
        with pytest.raises(openai.APIError, match="restarting"):
            list(chat)
        events = []
        with pytest.raises(openai.APIError, match="restarting"):
            events.extend(each.type for each in response)
        assert events[:3] + events[-1:] == ["response.created", *["response.in_progress"] * 2, "response.failed"]
        with pytest.raises(Exception, match="overloaded_error"):
            list(message)
