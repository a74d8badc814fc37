"""Several adapters over one model, mixed in one batch, against PEFT."""

import shutil
from functools import partial

import peft
import pytest
import torch
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.pytorch_utils import Conv1D

import shardwise as sw
from shardwise.errors import InvalidArgument
from shardwise.frontend.llm import engine_of
from shardwise.models.weight_reader import tensors_on_ranks
from shardwise.tensors.sources import whole
from support import conformance, gguf_files
from support.adapters import TIED, trained
from support.conformance import LONG
from support.cuda import on_ranks
from support.gguf_cases import mixed, tiny_case
from support.models import PROMPT, SIZES, as_table, assert_close, logits_of, saved, tiny
from support.published import publish
from support.vision import chat_with, picture, reference, save_vision_model

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")]  # PEFT's

USUAL = {
    "all": {"target_modules": "all-linear"},
    "wide": {"target_modules": ["k_proj", "gate_proj"], "r": 20, "use_rslora": True, "rank_pattern": {"k_proj": 3}},
    "ends": {"target_modules": ["embed_tokens", "lm_head", "o_proj"], "r": 5, "alpha_pattern": {"o_proj": 3}},
}


def train_all(base, folder, settings):
    """PEFT's models by name, with the base under None, and the value of `adapters`."""
    models = {name: trained(base, folder / name, **each) for name, each in settings.items()}
    return models | {None: base}, {name: folder / name for name in settings}


def check_batch(llm, models, names, prompts, new_tokens=4, tolerance=1e-4):
    vocabulary = models[None].config.vocab_size
    options = {"max_tokens": new_tokens, "temperature": 1.0, "seed": 0, "ignore_eos": True, "logprobs": vocabulary}
    outs = llm.generate(prompts, adapter=names, **options)
    for out, name, prompt in zip(outs, names, prompts, strict=True):
        expected = logits_of(models[name], prompt + out.token_ids)[len(prompt) - 1 : -1]
        assert_close(as_table(out.logprobs), expected.log_softmax(-1), tolerance)
    return outs


def check_mixed(llm, models, **options):
    """Each adapter gets the same long prompt, so that a shared prefix would show, and then a short one of its own."""
    names = list(models)
    prompts = [LONG] * len(names) + [PROMPT[index : 2 * index + 1] for index in range(len(names))]
    return check_batch(llm, models, names * 2, prompts, **options)


def check_folder(base, folder, settings, opened=None, **options):
    models, adapters = train_all(base, folder, settings)
    with sw.LLM(opened or saved(base, folder / "base"), adapters=adapters, **{"tp": 2} | options) as llm:
        check_mixed(llm, models)


@pytest.fixture(scope="module")
def usual(llama, tmp_path_factory):
    return train_all(llama, tmp_path_factory.mktemp("adapters"), USUAL)


@pytest.fixture(scope="module")
def adapted(llama_folder, usual):
    with sw.LLM(llama_folder, tp=2, adapters=usual[1]) as llm:
        yield llm


LAYOUTS = {
    "one": {"tp": 1, "threads": 3},
    "three": {"tp": 3},
    "reference": {"tp": 2, "backend": "reference"},
    "stages": {"tp": 2, "pp": 2},
    "replicas": {"tp": 1, "dp": 2},
    "idle-rank": {"shares": [1e-4, 1]},
    "preempted": {"tp": 2, "kv_cache_tokens": 128, "max_context": 128},
    "cuda": on_ranks(2),
}


@pytest.mark.sweep("one|three|reference")
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_adapter_in_a_batch_matches_peft(layout, llama_folder, usual):
    with sw.LLM(llama_folder, adapters=usual[1], **LAYOUTS[layout]) as llm:
        check_mixed(llm, usual[0])


def test_the_prefix_cache_keeps_adapters_apart(adapted, usual):
    check_mixed(adapted, usual[0])
    for name in usual[0]:
        check_batch(adapted, usual[0], [name], [[*LONG, 3]])


def test_a_result_does_not_depend_on_the_batch(adapted, usual):
    """With more decoded rows of one adapter than a tile has."""
    run = partial(adapted.generate, max_tokens=3, logprobs=101, temperature=0)
    outs = run([[token, 7] for token in range(30)], adapter=["all", "wide"] * 15)
    assert outs[28].logprobs == run([28, 7], adapter="all")[0].logprobs


def test_every_kind_of_call_takes_an_adapter(adapted, usual):
    model = usual[0]["wide"]

    class Chosen:
        generate, logits = partial(adapted.generate, adapter="wide"), partial(adapted.logits, adapter="wide")

    conformance.check_alone(Chosen, model)
    adapted.generate(PROMPT, num_beams=3, max_tokens=5)  # leaves the base's partial blocks of the same text
    conformance.check_beams(Chosen, model)
    [first] = adapted.stream(PROMPT, adapter="wide", max_tokens=1, logprobs=101)
    assert_close(as_table(first.logprobs)[0], logits_of(model, PROMPT)[-1].log_softmax(-1))


@pytest.mark.parametrize(
    ("adapter", "words"),
    [("other", "no adapter named 'other'. It has 'all'"), (["all"], "1 names for 2 prompts"), (1, "named 1")],
)
def test_a_wrong_name_is_refused(adapter, words, adapted):
    with pytest.raises(InvalidArgument, match=words):
        adapted.generate([PROMPT, PROMPT], adapter=adapter)


def test_a_cache_file_is_for_one_adapter(adapted, llm, llama_folder, usual):
    models, adapters = usual
    exported = adapted.export_cache(LONG[3:], adapter="all")
    with pytest.raises(InvalidArgument, match="not among this model's adapters"):
        llm.import_cache(exported)
    llm.import_cache(adapted.export_cache(LONG[3:]))
    with sw.LLM(llama_folder, tp=1, adapters={"all": adapters["wide"], "renamed": adapters["all"]}) as other:
        other.import_cache(exported)
        renamed = {None: models[None], "all": models["wide"], "renamed": models["all"]}
        check_batch(other, renamed, list(renamed), [LONG[3:]] * 3)


FEATURES = {
    "dora": {"use_dora": True, "target_modules": "all-linear"},
    "biases": {"lora_bias": True, "bias": "lora_only", "target_modules": ["v_proj", "o_proj"]},
    "head": {"modules_to_save": ["lm_head"]},
    "tables": {"modules_to_save": ["embed_tokens", "lm_head"]},
    "tokens": {"trainable_token_indices": [0, 50, 100]},
    "embedding": {"target_modules": ["embed_tokens"]},
    "dora-ends": {"use_dora": True, "target_modules": ["embed_tokens", "lm_head"]},
}


@pytest.mark.sweep("tied-cpu")
@pytest.mark.parametrize("backend", ["cpu", "reference", "cuda"])
@pytest.mark.parametrize("tables", ["tied", "apart"])
def test_the_features_of_peft(tables, backend, tmp_path):
    base = tiny(attention_bias=True, **TIED if tables == "tied" else {})
    check_folder(base, tmp_path, FEATURES, **on_ranks(2) if backend == "cuda" else {"backend": backend, "tp": 3})


def linears_of(model):
    """Without those that only a merged adapter can change."""
    kinds = nn.Linear, Conv1D, nn.Embedding
    names = [name for name, each in model.named_modules() if isinstance(each, kinds)]
    beyond_peft = ("embed_positions", "feed_forward.router", *["out_proj"] * ("mamba" in str(model).lower()))
    return [name for name in names if not name.endswith(("kv_b_proj", *beyond_peft))]


@pytest.mark.sweep(r"qwen3_5_text")
@pytest.mark.parametrize("family", SIZES)
def test_every_family(family, tmp_path):
    base = tiny(family)
    targets = linears_of(base)
    settings = {"all": {"target_modules": targets, "r": 3, "lora_alpha": 3}, "some": {"target_modules": targets[1::3]}}
    check_folder(base, tmp_path, settings)


@pytest.mark.sweep("llama")
@pytest.mark.parametrize("case", ["llama", "gpt2", "qwen3_5_text", "gpt_neox", "phi3"])
def test_a_gguf_base(case, tmp_path):
    """Its converter permutes rows, and its queries, keys and values have different formats."""
    metadata, tensors, base = gguf_files.converted(tiny_case(case), mixed)
    targets = linears_of(base)
    settings = {"all": {"target_modules": targets, "r": 4, "lora_alpha": 4}}
    if case != "gpt2":
        settings["dora"] = {"target_modules": targets[1:-1], "use_dora": True}
    check_folder(base, tmp_path, settings, gguf_files.write(tmp_path / "m.gguf", metadata, tensors), dtype="float32")


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_base_with_shuffled_inputs(family, tmp_path):
    settings = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": False, "desc_act": True}
    base = publish(tiny_case(family), tmp_path / "base", settings)
    check_folder(base, tmp_path, {"all": {"target_modules": "all-linear"}}, tmp_path / "base", dtype="float32", tp=3)


def test_a_base_that_is_quantized_as_it_loads(tmp_path):
    """int4 scales its inputs, and an adapter must get them as they were."""
    base = tiny_case("llama")
    with sw.LLM(saved(base, tmp_path / "base"), tp=1, quantize="int4") as llm:
        engine = engine_of(llm)
        held = tensors_on_ranks(engine.client.ask, engine.job.spec, engine.job.plan, engine.job.quant_formats)
        assert any(each.has_input_scales for each in engine.job.quant_formats.values())
        values = {name: torch.from_numpy(each.read(whole(each.shape))) for name, each in held.items()}
    base.load_state_dict(values)
    check_folder(base, tmp_path, {"all": USUAL["all"], "wide": USUAL["wide"]}, tmp_path / "base", quantize="int4")


@pytest.mark.sweep("bfloat16")
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_in_16_bits(dtype, llama_folder, usual):
    models, adapters = usual
    with sw.LLM(llama_folder, tp=1, dtype=dtype, adapters=adapters) as llm:
        for name in adapters:
            expected = logits_of(models[name], PROMPT)
            effect = (expected - logits_of(models[None], PROMPT)).norm()
            assert (llm.logits(PROMPT, adapter=name) - expected).norm() < 0.1 * effect


@pytest.mark.exhaustive
@pytest.mark.parametrize("draft", ["ngram", "model"])
def test_with_a_draft(draft, llama_folder, usual):
    """The draft model has no adapters, so it is right for only some of the requests."""
    options, drafted = {"draft": llama_folder if draft == "model" else draft, "draft_tokens": 3}, 0
    with sw.LLM(llama_folder, tp=2, adapters=usual[1], **options) as llm:
        for name, model in usual[0].items():  # greedy texts soon repeat
            [out] = llm.generate(PROMPT, adapter=name, max_tokens=60, temperature=0)
            assert out.token_ids == logits_of(model, PROMPT + out.token_ids)[len(PROMPT) - 1 : -1].argmax(-1).tolist()
            drafted += out.drafted * (name is not None)
    assert drafted


@pytest.mark.exhaustive
def test_beside_a_merged_adapter(llama_folder, usual, tmp_path):
    merged = trained(tiny(), tmp_path / "merged").merge_and_unload()
    check_folder(merged, tmp_path, {"all": USUAL["all"]}, llama_folder, adapter=tmp_path / "merged")


def test_an_adapter_brings_its_chat_template(text_folder, tmp_path):
    vocabulary = AutoConfig.from_pretrained(text_folder).vocab_size
    trained(AutoModelForCausalLM.from_pretrained(text_folder), tmp_path / "plain")
    shutil.copytree(tmp_path / "plain", tmp_path / "own")
    (tmp_path / "own/chat_template.jinja").write_text("{% for m in messages %}Q {{ m.content }} A{% endfor %}")
    chat, options = [{"role": "user", "content": "Hi"}], {"max_tokens": 1, "logprobs": vocabulary}
    with sw.LLM(text_folder, tp=1, adapters={name: tmp_path / name for name in ("plain", "own")}) as llm:
        own, plain, base = llm.chat([chat] * 3, adapter=["own", "plain", None], **options)
        assert own.prompt_token_ids == llm.tokenizer.encode("Q Hi A", add_special_tokens=False)
        assert plain.prompt_token_ids == base.prompt_token_ids != own.prompt_token_ids
        assert plain.logprobs == llm.generate(base.prompt_token_ids, adapter="plain", **options)[0].logprobs


@pytest.mark.exhaustive
def test_images_are_refused_only_if_the_tower_has_changed(tmp_path):
    base, processor = save_vision_model("gemma3", tmp_path / "base")
    settings = {"text": {"target_modules": r".*language_model.*q_proj"}, "both": {"target_modules": ["q_proj"]}}
    models, adapters = train_all(base, tmp_path, settings)
    parts = ["Look: ", picture(0, 90, 60)]
    with sw.LLM(tmp_path / "base", tp=2, adapters=adapters) as llm:
        assert_close(llm.logits(PROMPT, adapter="both"), logits_of(models["both"], PROMPT))
        for name in (None, "text"):
            reply = llm.chat(chat_with(*parts), adapter=name, max_tokens=3, temperature=0, logprobs=272)
            assert_close(as_table(reply.logprobs), reference(models[name], processor, parts, 3)[1])
        with pytest.raises(InvalidArgument, match="'both' also changes the vision tower"):
            llm.chat(chat_with(*parts), adapter="both")


REFUSED = {
    "norm": ("llama", {"modules_to_save": ["norm"]}, "more than linear layers and embeddings .*model.norm.weight"),
    "whole": ("llama", {"config": peft.IA3Config()}, "whole matrices"),
    "bias": ("llama", {"lora_bias": True}, "a bias to a layer that has none"),
    "latent": ("deepseek_v3", {"target_modules": ["kv_b_proj"]}, "latent attention .*kv_b_proj"),
    "experts": ("qwen3_moe", {"target_modules": [], "target_parameters": ["experts.down_proj"]}, "routed experts"),
}


@pytest.mark.sweep("norm")
@pytest.mark.parametrize("case", REFUSED)
def test_what_needs_merging_is_refused(case, tmp_path):
    family, settings, words = REFUSED[case]
    trained(base := tiny(family), tmp_path / "adapter", **settings)
    with pytest.raises(InvalidArgument, match=f"The adapter 'mine' .*{words}"):
        sw.LLM(saved(base, tmp_path / "base"), tp=1, adapters={"mine": tmp_path / "adapter"})


@pytest.mark.exhaustive
def test_added_tokens_are_refused(llama_folder, tmp_path):
    (larger := tiny()).resize_token_embeddings(104)
    trained(larger, tmp_path, saving={"save_embedding_layers": True})
    with pytest.raises(InvalidArgument, match="vocabulary of another size"):
        sw.LLM(llama_folder, tp=1, adapters={"mine": tmp_path})


@pytest.mark.sweep("list|missing|own-code")
@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"adapters": ["a"]}, "adapters must map names"),
        ({"adapters": {"a": "/no/such/folder"}}, "The adapter 'a' cannot be found"),
        ({"model_impl": "transformers"}, "adapters cannot be used here: .* transformers' code"),
        ({"devices": "xla"}, "adapters cannot be used here: the xla backend"),
        ({"random_weights": True}, "own weights"),
    ],
    ids=["list", "missing", "own-code", "xla", "random"],
)
def test_where_adapters_cannot_run(options, words, llama_folder, usual):
    with pytest.raises(InvalidArgument, match=words):
        sw.LLM(llama_folder, **{"tp": 1, "adapters": usual[1]} | options)
