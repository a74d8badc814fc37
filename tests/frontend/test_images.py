import asyncio
import base64

import pytest
from PIL import Image

import shardwise as sw
from shardwise.frontend.inputs.images import open_images
from shardwise.frontend.llm import engine_of
from shardwise.models.families.registry import TEXT_HALVES
from support.models import as_table, assert_close, edit_json
from support.vision import chat_with, data_url, picture, reference, save_llava, save_vision_model

pytestmark = pytest.mark.slow

NEW = 20
CHATS = [
    ["What is", picture(0, 90, 60), "?"],
    ["Text alone"],
    [picture(1, 30, 70), " or ", picture(2, 50, 3)],
    [picture(3, 64, 64)],
]


@pytest.fixture(scope="module")
def llava(tmp_path_factory):
    with sw.LLM(save_llava(tmp_path_factory.mktemp("llava")), tp=2) as llm:
        yield llm


def with_part(part):
    return [{"role": "user", "content": [part]}]


def with_url(url, **more):
    return with_part({"type": "image_url", "image_url": {"url": url, **more}})


@pytest.mark.parametrize("family", ["llava", "idefics3"])
@pytest.mark.sweep("llava")
def test_interleaved_and_preempted_chats_match_transformers(family, tmp_path):
    model, processor = save_vision_model(family, tmp_path)
    chats = [chat_with(*parts) for parts in CHATS]
    with sw.LLM(tmp_path, tp=2, kv_cache_tokens=256 if family == "idefics3" else 144) as llm:
        replies = llm.chat(chats, max_tokens=NEW, ignore_eos=True, temperature=0, logprobs=272)
    for parts, reply in zip(CHATS, replies, strict=True):
        tokens, logprobs = reference(model, processor, parts, NEW)
        assert reply.token_ids == tokens
        assert_close(as_table(reply.logprobs), logprobs)


@pytest.mark.parametrize("route", ["decoder", "transformers"])
@pytest.mark.sweep("transformers")
def test_a_preempted_request_that_has_sampled_a_placeholder(route, tmp_path, monkeypatch):
    if route == "transformers":
        monkeypatch.delitem(TEXT_HALVES, "qwen2_5_vl_text")
    _, processor = save_vision_model("qwen2_5_vl", tmp_path)
    options = {"max_tokens": 60, "temperature": 1, "seed": 1, "ignore_eos": True}
    options["logit_bias"] = {processor.image_token_id: 5}
    with sw.LLM(tmp_path, tp=2, kv_cache_tokens=112) as llm:  # two prompts fit, but not two answers
        alone = llm.chat(chat_with(picture()), **options).token_ids
        assert processor.image_token_id in alone[:10]
        assert [each.token_ids for each in llm.chat([chat_with(picture())] * 2, **options)] == [alone] * 2


def test_every_call_and_both_spellings(llava):
    chat, options = chat_with(picture()), {"max_tokens": 5, "ignore_eos": True}
    expected = llava.chat(chat, **options).token_ids

    async def in_asyncio():
        streamed = [token async for piece in llava.astream(chat, **options) for token in piece.token_ids]
        return [streamed, (await llava.agenerate(chat, **options))[0].token_ids]

    assert asyncio.run(in_asyncio()) == [expected] * 2
    assert [token for piece in llava.stream(chat, **options) for token in piece.token_ids] == expected
    assert llava.chat(with_part({"type": "image", "image": picture()}), **options).token_ids == expected


def test_a_string_reaches_a_template_that_wants_lists(llava):
    chats = [[{"role": "user", "content": "Hi"}], chat_with("Hi")]
    string, listed = llava.chat(chats, max_tokens=1, prompt_logprobs=0)
    assert string.prompt_logprobs == listed.prompt_logprobs


def test_low_detail_scales_an_image_down(llava):
    large, options = picture(0, 1024, 768), {"max_tokens": 1, "logprobs": 3}
    low, high = (llava.chat(with_url(data_url(large), detail=each), **options) for each in ("low", "high"))
    large.thumbnail((512, 512))
    assert low.logprobs == llava.chat(chat_with(large), **options).logprobs != high.logprobs


def test_exif_rotation_and_transparency():
    exif = Image.Exif()
    exif[0x0112] = 6
    turned, clear = open_images([data_url(picture(), exif=exif), Image.new("RGBA", (2, 2))], "The chat")
    assert turned.tobytes() == picture().rotate(-90, expand=True).tobytes()
    assert clear.getpixel((0, 0)) == (255, 255, 255)


_TRUNCATED = base64.b64encode(base64.b64decode(data_url(picture()).partition(",")[2])[:900]).decode()
REFUSED = {
    "URL is fetched": with_url("https://example.invalid/cat.png"),
    "path is opened": with_part({"type": "image", "path": __file__}),
    "'input_audio'": with_part({"type": "input_audio", "input_audio": {}}),
    "'video'": with_part({"type": "video", "video": []}),
    "has the part": with_part({"type": "text", "text": 3}),
    "detail='tiny'": with_url(data_url(picture()), detail="tiny"),
    "not valid base64": with_url("data:image/png;base64,$"),
    "is damaged:": with_url(f"data:image/png;base64,{_TRUNCATED}"),
    "format is none of": with_url(data_url(picture(), "BMP")),
    "animated": with_url(data_url(picture(), "GIF", save_all=True, append_images=[picture(1)])),
    "8 bits": chat_with(Image.new("I;16", (9, 9))),
    "pixels in all": chat_with(Image.new("1", (8100, 8100))),
    "200 times": chat_with(picture(0, 300, 1)),
    "33 images": chat_with(*[picture()] * 33),
    "context holds 512": chat_with(*[picture()] * 32),
    "<image> in its text": chat_with(picture(), "<ima", "ge>"),
    "reserves for media": chat_with("<image>"),
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_bad_chat_is_refused(llava, message):
    with pytest.raises(ValueError, match=message):
        llava.chat(REFUSED[message], max_tokens=1)


def test_a_template_that_drops_the_image(llava):
    with pytest.raises(ValueError, match=r"processor refuses|leaves them out"):
        llava.chat(chat_with(picture()), chat_template="{{ messages[0].content | string | length }}", max_tokens=1)


def test_a_text_model_takes_no_images(text_llm):
    with pytest.raises(ValueError, match="no vision-language model"):
        text_llm.chat(chat_with(picture()))


def test_images_that_the_model_raises_on_end_only_their_request(tmp_path):
    edit_json(save_llava(tmp_path) / "processor_config.json", patch_size=16)
    with sw.LLM(tmp_path, tp=2) as llm:
        before = llm.chat(chat_with("Hi"), max_tokens=3).token_ids
        with pytest.raises(ValueError, match="cannot run on these images"):
            llm.chat(chat_with(picture()), max_tokens=3)
        assert llm.chat(chat_with("Hi"), max_tokens=3).token_ids == before


def test_a_save_still_takes_images(llava, tmp_path):
    chat = chat_with(picture())
    llava.save(tmp_path / "saved")
    with sw.LLM(tmp_path / "saved", tp=1) as again:
        assert again.chat(chat, max_tokens=4).token_ids == llava.chat(chat, max_tokens=4).token_ids


def test_text_beside_an_image_cannot_spell_the_end_token(llava):
    end = llava.tokenizer.eos_token
    plain, spelled = (llava.chat(chat_with(picture(), each), max_tokens=1).prompt_token_ids for each in ("zq", end))
    assert engine_of(llava).prompts.decode(spelled) == engine_of(llava).prompts.decode(plain).replace("zq", end)
