"""The public calls: what they take, what they return, and what they refuse."""

import pickle
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch

import shardwise as sw
from support import tokenizers
from support.models import PROMPT, assert_matches
from support.processes import all_end, cpu_ticks, eventually

HI = [{"role": "user", "content": "Hi"}]


def is_idle(llm):
    before = [cpu_ticks(rank.pid) for rank in llm.ranks]
    threading.Event().wait(0.3)
    return before == [cpu_ticks(rank.pid) for rank in llm.ranks]


def test_importing_loads_neither_torch_nor_transformers():
    code = "import sys, shardwise as sw; sw.LLM, sw.SamplingParams(); print({'torch', 'transformers'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_every_way_to_write_one_prompt(llm):
    [expected] = llm.generate([PROMPT], max_tokens=3)
    assert (expected.text, llm.tokenizer) == ("", None)
    for prompt in (PROMPT, tuple(PROMPT), np.array(PROMPT), torch.tensor([PROMPT]), [list(np.array(PROMPT))]):
        assert llm.generate(prompt, sw.SamplingParams(max_tokens=3)) == [expected]


def test_max_tokens_defaults_to_the_rest_of_the_context(llm):
    assert len(llm.generate([1] * 1000)[0].token_ids) == 24
    assert llm.logits([1] * 1024).shape == (1024, 101)


def test_a_chat_has_the_templates_ids_with_one_bos(text_llm):
    expected = text_llm.tokenizer.apply_chat_template(HI, add_generation_prompt=True, return_dict=False)
    assert expected.count(0) == 1
    assert text_llm.chat(HI, max_tokens=1).prompt_token_ids == expected
    assert next(text_llm.stream(HI, max_tokens=1)).prompt_token_ids == expected
    parts = [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]
    assert [out.prompt_token_ids for out in text_llm.chat([HI, parts], max_tokens=1)] == [expected] * 2
    assert text_llm.generate("Hi", max_tokens=1)[0].prompt_token_ids == text_llm.tokenizer.encode("Hi")


def test_chat_template_and_its_keywords(text_llm):
    def rendered(**options):
        return text_llm.tokenizer.decode(text_llm.chat(HI, max_tokens=1, **options).prompt_token_ids)

    assert rendered(chat_template_kwargs={"speaker": "poet"}) == "<s>[user]Hi[poet]"
    assert rendered(chat_template="{{ messages[0].content }}!") == "Hi!"
    assert len(text_llm.chat(HI, n=3, max_tokens=1)) == 3


def test_another_tokenizer(text_folder, tmp_path):
    tokenizer = tokenizers.byte_fallback()
    tokenizer.save_pretrained(tmp_path)
    for given in (tokenizer, tmp_path):
        with sw.LLM(text_folder, tokenizer=given) as llm:
            assert llm.generate("a b", max_tokens=1)[0].prompt_token_ids == tokenizer.encode("a b")


@pytest.mark.parametrize(
    ("prompt", "options", "named"),
    [
        ([], {}, "empty"),
        (["a", []], {}, "index 1 is empty"),
        ([1, 264], {}, "264"),
        ([1, -1], {}, "-1"),
        ([1, 2.5], {}, "2.5"),
        (None, {}, "None"),
        (b"Hi", {}, "b'Hi'"),
        (HI, {}, "chat"),
        ("\ud800", {}, "not text"),
        ([1] * 1024, {}, "1024 tokens"),
        pytest.param("word " * 2_000_000, {}, "10,000,000 characters", id="huge"),
        ("a", {"max_tokens": 0}, "max_tokens"),
        ("a", {"max_tokens": 2, "min_tokens": 3}, "min_tokens"),
        ("a", {"temperature": -1}, "temperature"),
        ("a", {"temperature": float("nan")}, "nan"),
        ("a", {"top_p": 0}, "top_p"),
        ("a", {"top_k": 1.5}, "top_k"),
        ("a", {"min_p": 2}, "min_p"),
        ("a", {"n": 0}, "n must"),
        ("a", {"seed": "x"}, "seed"),
        ("a", {"stop": [""]}, "stop"),
        ("a", {"stop": 5}, "stop"),
        ("a", {"stop_token_ids": 5}, "stop_token_ids"),
        ("a", {"stop_token_ids": [500]}, "500"),
        ("a", {"logit_bias": {500: 1}}, "500"),
        ("a", {"logprobs": 500}, "500"),
        ("a", {"repetition_penalty": 0}, "repetition_penalty"),
        ("a", {"presence_penalty": 3}, "presence_penalty"),
        ("a", {"sampling_params": [sw.SamplingParams()] * 2}, "2 SamplingParams for 1"),
        ("a", {"max_new_tokens": 5}, "Use 'max_tokens'"),
        ("a", {"lora_request": None}, "Use 'adapter'"),
        ("a", {"structured_outputs": {}}, "Use 'json_schema'"),
        ("a", {"temprature": 1}, "Use 'temperature'"),
    ],
)
def test_a_bad_request_names_its_fault(text_llm, prompt, options, named):
    with pytest.raises(sw.ShardwiseError, match=named) as caught:
        text_llm.generate(prompt, **options)
    assert isinstance(caught.value, ValueError)


@pytest.mark.parametrize("messages", ["Hi", [], [{"role": "user"}], [{"role": "user", "content": [{"type": "image"}]}]])
def test_a_bad_chat(text_llm, messages):
    with pytest.raises(sw.ShardwiseError, match=r"list of messages|Only text"):
        text_llm.chat(messages)


def test_stream_and_logits_take_one_prompt(text_llm):
    for call in (text_llm.stream, text_llm.logits):
        with pytest.raises(sw.ShardwiseError, match="one string or one list"):
            call(["a", "b"])


def test_text_without_a_tokenizer(llm):
    for call in (lambda: llm.generate("Hi"), lambda: llm.chat(HI), lambda: llm.generate(PROMPT, stop="a")):
        with pytest.raises(sw.ShardwiseError, match="needs a tokenizer"):
            call()


def test_errors_survive_pickling():
    copy = pickle.loads(pickle.dumps(sw.RankFailed(3, "fell over.")))
    assert (copy.rank, str(copy)) == (3, "Rank 3 fell over.")


def test_every_way_out_of_a_stream_cancels_it(llama, endless_folder):
    with sw.LLM(endless_folder, tp=2) as llm:
        kept = llm.stream(PROMPT)
        assert not is_idle(llm)
        for _ in kept:
            break
        next(llm.stream(PROMPT))
        cancelled = llm.stream(PROMPT)
        threading.Timer(0.2, cancelled.cancel).start()
        assert all(piece.finish_reason is None for piece in cancelled)
        assert eventually(lambda: is_idle(llm))
        assert list(kept) == []
        assert_matches(llm, llama)


def test_close_ends_streams_and_calls(endless_folder):
    llm = sw.LLM(endless_folder, tp=2)
    stream = llm.stream(PROMPT)
    threading.Timer(0.2, llm.close).start()
    with pytest.raises(sw.ShardwiseError, match="closed"):
        llm.generate(PROMPT)
    assert list(stream) == []
    llm.close()
    with pytest.raises(sw.ShardwiseError, match="closed"):
        llm.logits(PROMPT)


@pytest.mark.fresh_processes
def test_the_last_reference_closes_and_a_stream_is_one(llama_folder):
    llm = sw.LLM(llama_folder, tp=2)
    pids, stream = [rank.pid for rank in llm.ranks], llm.stream(PROMPT, max_tokens=500)
    del llm
    assert len(list(stream)) == 500
    del stream
    assert all_end(pids)


def test_a_completion_names_its_cached_tokens_and_its_stop_string(text_llm):
    prompt = "This prompt is in no other test. " * 3
    [first], [again] = (text_llm.generate(prompt, choice=["abcd"], stop=["x", "bc"]) for _ in range(2))
    assert (first.text, first.stop_string) == ("a", "bc") and first == again
    assert first.cached_tokens < 16 and again.cached_tokens >= 64
    [beams] = text_llm.generate(prompt, num_beams=2, max_tokens=2)
    assert beams.stop_string is None and 64 <= beams.cached_tokens < len(beams.prompt_token_ids)
    assert all(piece.cached_tokens >= 64 for piece in text_llm.stream(prompt, max_tokens=3))
