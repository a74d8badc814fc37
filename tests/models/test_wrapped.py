"""Vision-language models, whose text half runs on the decoder and whose tower runs beside it."""

import asyncio
import os
import shutil
import signal
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, AutoModelForImageTextToText
from typer.testing import CliRunner

import shardwise as sw
from shardwise.cli.app import app
from shardwise.config import Options
from shardwise.frontend.inputs import tower
from shardwise.frontend.llm import engine_of
from shardwise.host import Host
from shardwise.models.families import registry
from shardwise.planning.model_config import ModelConfig
from support import conformance, zoo
from support.cuda import on_ranks
from support.models import PROMPT, as_table, assert_close, edit_json, greedy, logits_of
from support.published import publish
from support.serving import serving
from support.vision import chat_with, inputs_of, picture, reference, save_vision_model

pytestmark = pytest.mark.slow

WRAPPED = [
    "qwen2_vl",
    "qwen2_5_vl",
    "qwen3_vl",
    "qwen3_vl_moe",
    "qwen3_5",
    "qwen3_5_moe",
    "gemma3",
    "gemma4",
    "mistral3",
]
NEW = 12
GREEDY = {"max_tokens": NEW, "ignore_eos": True, "temperature": 0, "logprobs": 272}
START = "A start that fills a block: "
CHATS = [
    [START, picture(0, 90, 60), "?"],
    [START, picture(4, 90, 60), "?"],  # the same ids
    ["Text alone"],
    [picture(1, 30, 70), " or ", picture(2, 50, 3)],
    [START, picture(0, 90, 60), " and", picture(3, 64, 64)],
]


@pytest.fixture(autouse=True)
def _short_steps(monkeypatch):
    monkeypatch.setattr("shardwise.backends.platform.STEP_TOKENS", 13)
    monkeypatch.setattr("shardwise.backends.platform.STEP_OUTPUTS", 8)


@pytest.fixture
def towers(monkeypatch):
    """The processes that have started."""
    started = []

    def start(*arguments):
        started.append(pool := tower_pool(*arguments))
        return pool

    tower_pool = tower.RankPool
    monkeypatch.setattr(tower, "RankPool", start)
    return started


def check_chats(llm, model, processor, chats=CHATS, new_tokens=NEW):
    assert engine_of(llm).info.backend != "transformers"
    replies = llm.chat([chat_with(*parts) for parts in chats], **GREEDY | {"max_tokens": new_tokens})
    for parts, reply in zip(chats, replies, strict=True):
        tokens, logprobs = reference(model, processor, parts, new_tokens)
        assert reply.token_ids == tokens
        assert_close(as_table(reply.logprobs), logprobs)
    return replies


@pytest.mark.parametrize("tp", [1, 2, 3])
@pytest.mark.parametrize("family", WRAPPED)
@pytest.mark.sweep("qwen3_vl-3|gemma3-2")
def test_text_and_images_in_batches_after_prefixes_and_preempted(family, tp, tmp_path, towers):
    model, processor = save_vision_model(family, tmp_path)
    with sw.LLM(tmp_path, tp=tp, kv_cache_tokens=256 if family == "gemma4" else 144) as llm:
        assert_close(llm.logits(PROMPT), logits_of(model, PROMPT))
        conformance.check(llm, model, [conformance.LONG, [9], PROMPT[2:19]])
        assert not towers
        check_chats(llm, model, processor)
        check_chats(llm, model, processor, CHATS[::-1], new_tokens=2)
        for seed, more in enumerate(["", "[assistant] goes on"]):  # only the last, partial block has an image
            check_chats(llm, model, processor, [["123456789", picture(seed, 32, 16), more]], new_tokens=2)
    [pool] = towers
    with pytest.raises(ProcessLookupError):
        os.kill(pool.pids[0], 0)


LAYOUTS = {
    "stages": {"tp": 2},
    "positions": {"tp": 2, "cache_split": "positions"},
    "reference": {"tp": 2, "backend": "reference"},
    "cuda": on_ranks(1),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3", "gemma4"])
@pytest.mark.sweep("qwen3_vl-stages")
def test_other_layouts(family, layout, tmp_path):
    model, processor = save_vision_model(family, tmp_path)
    stages = {"pp": model.config.text_config.num_hidden_layers} if layout == "stages" else {}
    with sw.LLM(tmp_path, **LAYOUTS[layout], **stages) as llm:
        check_chats(llm, model, processor, CHATS[2:4], new_tokens=4)


@pytest.mark.parametrize("layout", ["cpu", "stages", "reference", "cuda"])
@pytest.mark.sweep("cpu")
def test_a_placeholder_without_an_image(layout, tmp_path):
    model, _ = save_vision_model("gemma4", tmp_path)
    ids = [*PROMPT[:5], image := model.config.image_token_id, *PROMPT[5:8]]
    layouts = LAYOUTS | {"cpu": {"tp": 1}, "stages": {"pp": 2}}
    with sw.LLM(tmp_path, **layouts[layout]) as llm:
        assert_close(llm.logits(ids), logits_of(model, ids))
        # Without log-probabilities, a device that samples goes on before the host has read the token.
        reply = llm.generate(ids, logit_bias={image: 100}, max_tokens=9, temperature=0)[0].token_ids
        [again] = llm.generate(ids + reply, **GREEDY | {"max_tokens": 1})  # from the keys that the reply left
        assert reply == [image] * 9 and again.cached_tokens == 16
        assert_close(as_table(again.logprobs), logits_of(model, ids + reply)[-1:].log_softmax(-1))


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3"])
def test_drafts_beams_embeddings_and_prompt_logprobs(family, tmp_path, monkeypatch):
    monkeypatch.setattr("shardwise.planning.layout._MOST_ASKED_DRAFT_COST", 0.01)  # or one early miss ends the drafting
    model, processor = save_vision_model(family, tmp_path / "model")
    with sw.LLM(tmp_path / "model", tp=2, draft=tmp_path / "model", draft_tokens={0: [1, 2], 1: [3]}) as llm:
        reply = llm.chat(chat_with(*CHATS[0]), **GREEDY | {"temperature": 2, "seed": 0})
        assert 0 < reply.accepted < reply.drafted  # the draft sees no image
        forced = {"prefix_allowed_tokens_fn": lambda _, ids: [reply.token_ids[len(ids) - len(reply.prompt_token_ids)]]}
        assert_close(as_table(reply.logprobs), reference(model, processor, CHATS[0], NEW, **forced)[1])
        assert_close(llm.logits(model.get_input_embeddings()(torch.tensor(PROMPT))), logits_of(model, PROMPT))
        beam = llm.chat(chat_with(*CHATS[0]), num_beams=3, max_tokens=4, ignore_eos=True)
        scored = llm.chat(chat_with(*CHATS[4]), max_tokens=1, prompt_logprobs=0)
    ids, logprobs = scored.prompt_token_ids, model(**inputs_of(processor, CHATS[4])).logits[0].log_softmax(-1)
    for place, entry in enumerate(scored.prompt_logprobs[1:], 1):
        is_skipped = family == "gemma3" and ids[place - 1] == ids[place] == model.config.image_token_id
        expected = {ids[place]: pytest.approx(logprobs[place - 1, ids[place]].item(), abs=1e-4)}
        assert entry == (None if is_skipped else expected)
    assert len(scored.prompt_logprobs) == len(ids)
    assert beam.token_ids == reference(model, processor, CHATS[0], 4, num_beams=3)[0]


ADAPTERS = {
    "lora": peft.LoraConfig(target_modules="all-linear", init_lora_weights=False),
    "dora": peft.LoraConfig(target_modules=["q_proj", "fc1", "qkv"], init_lora_weights=False, use_dora=True),
    "tower": peft.LoraConfig(target_modules=r".*vis.*\.(q_proj|qkv)", init_lora_weights=False),
    "text": peft.LoraConfig(
        target_modules=["q_proj"], exclude_modules=r".*language_model.*\.0\..*", init_lora_weights=False
    ),
}


@pytest.mark.parametrize(
    "case",
    [
        "gemma3-lora",
        "gemma3-dora",
        "gemma3-text",
        "qwen3_vl-tower",
        "qwen3_vl_moe-none",
        "qwen3_5_moe-none",
        "gemma4-none",
    ],
)
@pytest.mark.sweep("gemma3-lora")
def test_an_adapter_and_a_save_that_opens_in_transformers(case, tmp_path):
    (family, kind), options = case.split("-"), {}
    model, processor = save_vision_model(family, tmp_path / "model")
    if kind in ADAPTERS:
        torch.manual_seed(0)
        model = peft.get_peft_model(model, ADAPTERS[kind]).eval()
        model.save_pretrained(options.setdefault("adapter", tmp_path / "adapter"))
    with sw.LLM(tmp_path / "model", tp=2, **options) as llm:
        [reply] = check_chats(llm, model, processor, CHATS[:1], new_tokens=3)
        llm.save(tmp_path / "saved")
    reopened = AutoModelForImageTextToText.from_pretrained(tmp_path / "saved", experts_implementation="eager")
    assert_close(reference(reopened, processor, CHATS[0], 3)[1], as_table(reply.logprobs))
    assert (tmp_path / "saved/processor_config.json").exists()


@pytest.mark.parametrize("use_dora", [False, True])
@pytest.mark.sweep("False")
def test_an_adapter_of_the_text_class(use_dora, tmp_path):
    model, processor = save_vision_model("qwen3_5", tmp_path / "model")
    torch.manual_seed(0)
    settings = peft.LoraConfig(target_modules=["q_proj", "up_proj"], init_lora_weights=False, use_dora=use_dora)
    text = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(tmp_path / "model"), settings)
    text.save_pretrained(tmp_path / "adapter")
    model.model.language_model.load_state_dict(text.merge_and_unload().model.state_dict())
    with sw.LLM(tmp_path / "model", tp=1, adapter=tmp_path / "adapter") as llm:
        check_chats(llm, model, processor, CHATS[:1], new_tokens=2)
        llm.save(tmp_path / "saved")


@pytest.mark.parametrize("adapter", ["none", "tower"])
@pytest.mark.sweep("none")
def test_the_tower_outlives_its_files(adapter, tmp_path):
    (tmp_path / "files").mkdir()
    model, processor = save_vision_model("qwen3_vl", folder := tmp_path / "files/model")
    if adapter in ADAPTERS:
        torch.manual_seed(0)
        model = peft.get_peft_model(model, ADAPTERS[adapter]).eval()
        model.save_pretrained(tmp_path / "files/adapter")
    with sw.LLM(folder, tp=1, adapter=tmp_path / "files/adapter" if adapter in ADAPTERS else None) as llm:
        shutil.rmtree(tmp_path / "files")
        llm.save(folder)  # so that the old path names another file
        [reply] = check_chats(llm, model, processor, CHATS[:1], new_tokens=2)
    reopened = AutoModelForImageTextToText.from_pretrained(folder)
    assert_close(reference(reopened, processor, CHATS[0], 2)[1], as_table(reply.logprobs))
    assert not [each for each in Path("/proc/self/fd").glob("*") if "files/model" in str(each.resolve())]


@pytest.mark.exhaustive
@pytest.mark.parametrize("options", [["--lora"], []], ids=["lora", "full"])
def test_finetune_trains_the_text_of_a_wrapper(options, tmp_path):
    model, _ = save_vision_model("qwen3_5", tmp_path / "model")
    (tmp_path / "data.jsonl").write_text('{"text": "Roses are red."}\n')
    paths = [tmp_path / "model", tmp_path / "data.jsonl", "--output", tmp_path / "out"]
    flags = ["--steps", "2", "--learning-rate", "1e-2", *options]
    assert CliRunner().invoke(app, ["finetune", *map(str, paths), *flags]).exit_code == 0
    trained = AutoModelForImageTextToText.from_pretrained(tmp_path / "out")
    assert (logits_of(trained, PROMPT) - logits_of(model, PROMPT)).abs().max() > 0.01
    with sw.LLM(tmp_path / "out", tp=1) as llm:
        assert_close(llm.logits(PROMPT), logits_of(trained, PROMPT))
        assert llm.chat(chat_with(picture()), max_tokens=1).token_ids


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", ["gemma3", "gemma4", "qwen2_5_vl", "qwen3_5"])
def test_the_commands(family, tmp_path):
    def invoke(*arguments):
        return CliRunner().invoke(app, list(map(str, arguments)))

    model, processor = save_vision_model(family, tmp_path / "model")
    assert "match transformers" in invoke("verify", tmp_path / "model", "--tp", 2).stdout
    assert "vision tower" in invoke("plan", tmp_path / "model", "--tp", 2).stdout
    assert invoke("convert", tmp_path / "model", tmp_path / "int8", "--quantize", "int8").exit_code == 0
    with sw.LLM(tmp_path / "int8", tp=2) as llm:
        ours = as_table(llm.chat(chat_with(*CHATS[0]), **GREEDY | {"max_tokens": 1}).logprobs)
    assert 0 < (ours - reference(model, processor, CHATS[0], 1)[1]).abs().mean() < 0.06


@pytest.mark.exhaustive
@pytest.mark.parametrize("prefix", ["model.language_model.", "language_model.model.", "model."])
def test_each_spelling_of_the_text_model_without_a_tower(prefix, tmp_path):
    model, _ = save_vision_model("qwen2_5_vl", tmp_path)
    state = {name: each for name, each in model.state_dict().items() if "visual" not in name}
    save_file({k.replace("model.language_model.", prefix): v for k, v in state.items()}, tmp_path / "model.safetensors")
    with sw.LLM(tmp_path, tp=1) as llm:
        assert_close(llm.logits(PROMPT), logits_of(model, PROMPT))
        with pytest.raises(ValueError, match="no vision tower"):
            llm.chat(chat_with(picture()))


@pytest.mark.exhaustive
def test_a_checkpoint_of_the_text_type(tmp_path):
    model, _ = save_vision_model("qwen3_vl", tmp_path / "whole", tie_word_embeddings=True)
    model.model.language_model.save_pretrained(tmp_path / "text")
    edit_json(tmp_path / "text/config.json", tie_word_embeddings=True)
    for folder in ("whole", "text"):
        with sw.LLM(tmp_path / folder, tp=1) as llm:
            assert_close(llm.logits(PROMPT), logits_of(model, PROMPT))


@pytest.mark.exhaustive
def test_a_quantized_tower_runs_and_a_damaged_one_spares_text(tmp_path):
    model, processor = save_vision_model("qwen3_vl", tmp_path)
    settings = {"quant_method": "gptq", "bits": 8, "group_size": 32}
    model = publish(model, tmp_path, settings, lambda name: name.endswith(("qkv", "o_proj")))
    with sw.LLM(tmp_path, tp=2) as llm:
        check_chats(llm, model, processor, CHATS[:1], new_tokens=2)
    tensors = load_file(tmp_path / "model.safetensors")
    save_file(
        {k: v.clone() for k, v in tensors.items() if not k.endswith("qkv.scales")}, tmp_path / "model.safetensors"
    )
    with sw.LLM(tmp_path, tp=1) as llm:
        with pytest.raises(sw.ShardwiseError, match=r"lacks .*qkv\.scales"):
            llm.chat(chat_with(picture()))
        assert_close(llm.logits(PROMPT), logits_of(model, PROMPT))


def test_a_busy_or_dead_tower_holds_up_only_its_own_requests(tmp_path, towers):
    model, processor = save_vision_model("gemma3", tmp_path)

    async def with_a_stopped_tower(llm):
        waiting = llm.astream(chat_with(picture(1)), max_tokens=1)
        await llm.agenerate([chat_with("Text"), chat_with(*CHATS[0])], max_tokens=2)  # whose image is remembered
        os.kill(towers[0].pids[0], signal.SIGKILL)
        await anext(waiting)

    with sw.LLM(tmp_path, tp=1) as llm:
        llm.chat(chat_with(*CHATS[0]), max_tokens=1)
        os.kill(towers[0].pids[0], signal.SIGSTOP)
        with pytest.raises(sw.ShardwiseError, match="vision tower's process was killed"):
            asyncio.run(with_a_stopped_tower(llm))
        check_chats(llm, model, processor, CHATS[1:2], new_tokens=1)
        with pytest.raises(ValueError, match="without images"):
            llm.export_cache(chat_with(picture()))


@pytest.mark.exhaustive
@pytest.mark.parametrize("case", ["llama4", "kimi_k25", "gemma4_unified", "mistral3-ministral3"])
def test_the_text_of_other_wrappers_and_its_save(case, tmp_path):
    """The processors of the first three need torchvision."""
    family, _, text_type = case.partition("-")
    if family not in CONFIG_MAPPING:
        pytest.skip(f"this transformers lacks {family}")
    default = CONFIG_MAPPING[family](**{"text_config": {"model_type": text_type}} if text_type else {})
    settings = zoo.shrunk_settings(default) | ({"audio_token_id": 208} if hasattr(default, "audio_config") else {})
    settings["text_config"] = {name: each for name, each in settings["text_config"].items() if each is not None}
    model = AutoModelForImageTextToText.from_config(type(default)(**settings), experts_implementation="eager")
    zoo.rerandomised(model).save_pretrained(tmp_path / "model")
    with sw.LLM(tmp_path / "model", tp=2, max_context=64) as llm:
        assert engine_of(llm).info.backend != "transformers"
        conformance.check_alone(llm, model)
        bare = [5, model.config.image_token_id, 6]
        assert_close(llm.logits(bare), logits_of(model, bare))
        ids = llm.as_transformers().generate(torch.tensor([PROMPT[1:]]), max_new_tokens=1)
        assert ids[0, -1:].tolist() == greedy(model, PROMPT[1:], 1)
        llm.save(tmp_path / "saved")
    reopened = AutoModelForImageTextToText.from_pretrained(tmp_path / "saved").state_dict()
    assert all(torch.equal(each, reopened[name]) for name, each in model.state_dict().items())


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", ["gemma3", "qwen3_vl_moe"])
def test_an_int8_folder_that_was_saved_from_transformers_code(family, tmp_path, monkeypatch):
    save_vision_model(family, tmp_path / "model")
    chat, options = chat_with(*CHATS[0]), GREEDY | {"max_tokens": 1}
    with monkeypatch.context() as patch:
        patch.setattr(registry, "family_of", lambda config: None)
        with sw.LLM(tmp_path / "model", tp=1, quantize="int8") as llm:
            expected = as_table(llm.chat(chat, **options).logprobs)
            llm.save(tmp_path / "saved")
    with sw.LLM(tmp_path / "saved", tp=2) as llm:
        assert engine_of(llm).info.backend != "transformers"
        assert_close(as_table(llm.chat(chat, **options).logprobs), expected, 1e-3)


@pytest.mark.exhaustive
def test_load_opens_the_int8_experts_of_a_wrapper(tmp_path):
    save_vision_model("qwen3_vl_moe", tmp_path / "model")
    with sw.LLM(tmp_path / "model", tp=1, quantize="int8") as llm:
        expected = llm.logits(PROMPT)
        llm.save(tmp_path / "int8")
    with sw.load(tmp_path / "int8", tp=2, dtype="float32") as handle:
        assert_close(handle(torch.tensor([PROMPT])).logits[0], expected)


@pytest.mark.exhaustive
def test_the_server(tmp_path):
    model, processor = save_vision_model("qwen3_vl", tmp_path)
    tokens, logprobs = reference(model, processor, CHATS[3], 3)
    with serving(tmp_path) as server:
        entries = server.chat(chat_with(*CHATS[3]), max_tokens=3, logprobs=True).choices[0].logprobs.content
    assert [each.logprob for each in entries] == pytest.approx(logprobs[range(3), tokens].tolist(), abs=1e-4)


@pytest.mark.exhaustive
def test_images_that_cannot_run_are_refused(tmp_path):
    save_vision_model("gemma3", tmp_path)
    with sw.LLM(tmp_path, tp=1, attention={"window": 8}) as llm, pytest.raises(ValueError, match="attention option"):
        llm.chat(chat_with(picture()))
    with sw.LLM(tmp_path, tp=1, kv_cache_tokens=64, random_weights=True) as llm:
        assert len(llm.chat(chat_with(picture()), max_tokens=2, ignore_eos=True).token_ids) == 2
        with pytest.raises(ValueError, match="needs a kv_cache_tokens of 80"):
            llm.chat(chat_with(picture()), max_tokens=100)
    edit_json(tmp_path / "processor_config.json", image_seq_length=9)
    with sw.LLM(tmp_path, tp=1) as llm:
        with pytest.raises(ValueError, match="cannot run on these images"):
            llm.chat(chat_with(picture()), max_tokens=1)
        assert llm.chat(chat_with("Hi"), max_tokens=1).token_ids


def test_the_cache_leaves_room_for_the_tower_unless_text_needs_it(tmp_path):
    save_vision_model("qwen2_5_vl", tmp_path)
    model_config = ModelConfig(tmp_path, Options(tp=1, devices="cpu", memory_fraction=1.0), Host())
    layout = model_config.lay_out(model_config.fetch_weights())
    [own] = layout.footprints

    def tokens(spare):
        return layout.fit_cache({"cpu": (own.weights + own.working + 320 * own.cache_per_token + spare, "")}).tokens

    assert layout.reserved > layout.weights.tower.weight_bytes > 0
    assert tokens(0) == tokens(layout.reserved) == 320
