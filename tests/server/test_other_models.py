"""Adapters, encoders and vision-language models behind the server."""

import peft
import pytest
import torch
from transformers import AutoModel, AutoTokenizer

from support.models import PROMPT, logits_of, tiny
from support.serving import CHAT, serving, statuses_of_fuzzed_requests
from support.vision import chat_with, data_url, picture, reference, save_vision_model

pytestmark = pytest.mark.slow

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"


def test_an_adapter(llama, llama_folder, tmp_path):
    torch.manual_seed(0)
    config = peft.LoraConfig(r=16, target_modules=["q_proj", "down_proj"], use_rslora=True, init_lora_weights=False)
    (model := peft.get_peft_model(tiny(), config).eval()).save_pretrained(tmp_path)
    with serving(llama_folder, "--adapter", tmp_path) as server:
        ours = server.complete(PROMPT, echo=True, logprobs=0, max_tokens=0).choices[0].logprobs.token_logprobs[1:]
    tuned, base = (logits_of(each, PROMPT).log_softmax(-1)[range(20), PROMPT[1:]].tolist() for each in (model, llama))
    assert ours == pytest.approx(tuned, abs=1e-4) and ours != pytest.approx(base, abs=1e-2)


def test_embeddings():
    texts, tokenizer, model = (
        ["A cat.", "Two dogs ran."],
        AutoTokenizer.from_pretrained(ENCODER),
        AutoModel.from_pretrained(ENCODER),
    )
    ids = tokenizer(texts)["input_ids"]
    expected = torch.cat([torch.nn.functional.normalize(model(torch.tensor([each]))[0].mean(1)) for each in ids])
    with serving(ENCODER) as server:
        for options in [{"input": texts}, {"input": ids, "encoding_format": "float"}]:  # the client's default is base64
            reply = server.client.embeddings.create(model="m", **options)
            torch.testing.assert_close(
                torch.tensor([each.embedding for each in reply.data]), expected, atol=1e-5, rtol=0
            )
            assert reply.usage.prompt_tokens == sum(map(len, ids))
        assert server.fetch("/v1/chat/completions", {"messages": CHAT})[0] == 400
        assert {200, 400} <= statuses_of_fuzzed_requests(server, "/v1/embeddings", {"input": "a"}) <= {200, 400, 404}


def test_an_inline_image_is_seen_and_no_url_is_fetched(tmp_path):
    (model, processor), parts = save_vision_model("llava", tmp_path), [picture(), "What?"]
    tokens, logprobs = reference(model, processor, parts, 3)
    with serving(tmp_path) as server:
        entries = server.chat(chat_with(*parts), max_tokens=3, logprobs=True).choices[0].logprobs.content
        assert [each.logprob for each in entries] == pytest.approx(logprobs[range(3), tokens].tolist(), abs=1e-4)
        image, text = data_url(parts[0]), server.chat(chat_with(*parts), max_tokens=3).choices[0].message.content
        content = [{"type": "input_image", "image_url": image}, {"type": "input_text", "text": "What?"}]
        response = server.responses.create(model="m", input=[{"role": "user", "content": content}], max_output_tokens=3)
        source = {"type": "base64", "media_type": "image/png", "data": image.partition(",")[2]}
        content = [{"type": "image", "source": source}, {"type": "text", "text": "What?"}]
        message = {"model": "m", "messages": [{"role": "user", "content": content}]}
        assert text and response.output_text == text
        assert server.anthropic.messages.create(max_tokens=3, **message).content[0].text == text
        assert server.anthropic.messages.count_tokens(**message).input_tokens == response.usage.input_tokens
        linked = [{"type": "image_url", "image_url": {"url": f"{server.url}/health"}}]
        status, text = server.fetch("/v1/chat/completions", {"messages": [{"role": "user", "content": linked}]})
        assert status == 400 and "data:" in text
