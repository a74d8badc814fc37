import json

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig

import shardwise as sw
from shardwise.backends.interface import Capacity
from shardwise.cli.plan import plan
from shardwise.cli.verify import verify
from shardwise.config import Options
from shardwise.errors import InvalidArgument
from shardwise.frontend.engine_launcher import _lay_out_checkpoint
from shardwise.host import Host
from shardwise.planning.memory import NotEnoughMemory
from shardwise.planning.model_config import ModelConfig
from shardwise.planning.sources import draft_source
from support import gguf_files, tokenizers
from support.models import PROMPT, SIZES, greedy, saved, tiny

AMPLE = {"cpu": (10**11, "this machine")}


def layout_of(folder, **options):
    return _lay_out_checkpoint(ModelConfig(folder, Options(**options), Host()))


@pytest.fixture(scope="module")
def small_folder(tmp_path_factory):
    return saved(tiny("gpt2", n_layer=1, n_embd=32, vocab_size=120).bfloat16(), tmp_path_factory.mktemp("small"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"draft_tokens": 3}, "draft_tokens needs a draft"),
        ({"draft": "ngram", "draft_tokens": 0}, "draft_tokens"),
        ({"draft": "ngram", "draft_tokens": {0: [1], 2: [1]}}, "no tree"),
        ({"draft": 5}, 'draft must be "ngram".*not 5'),
        ({"draft": "./nowhere"}, "nowhere does not exist"),
        ({"attention": {"window": 0}}, "attention's window"),
        ({"attention": {"window": 8, 4: 2}}, "Unknown option '4'"),
    ],
)
def test_options_are_checked_before_the_model_is_read(options, message):
    with pytest.raises(InvalidArgument, match=message):
        sw.LLM("./no such model", **options)


@pytest.mark.parametrize("options", [{"draft": "ngram", "draft_tokens": 2}, {"attention": {"window": 4}}])
def test_only_a_paged_cache_takes_the_options(options, llama_folder, tmp_path):
    AutoConfig.for_model("mpt", d_model=32, n_heads=2, n_layers=1, vocab_size=50).save_pretrained(tmp_path)
    for refusing in (
        lambda: sw.LLM(tmp_path, **options),
        lambda: plan(str(tmp_path), described={}, options=options),
        lambda: plan(str(llama_folder), as_json=True, described={}, options=options),
        lambda: verify(str(llama_folder), options=options),
    ):
        with pytest.raises(InvalidArgument, match=f"{' and '.join(options)} cannot be used here"):
            refusing()


def test_a_draft_of_another_family_is_split_counted_and_not_saved(llama, llama_folder, small_folder, tmp_path):
    options = {"draft": small_folder, "draft_tokens": 2, "tp": 2}
    both, model, draft = layout_of(llama_folder, **options), *(layout_of(f, tp=2) for f in (llama_folder, small_folder))
    assert both.parameters == model.parameters + draft.parameters
    with sw.LLM(llama_folder, **options) as llm:
        [out] = llm.generate(PROMPT, max_tokens=8, temperature=0)
        assert out.drafted
        assert out.token_ids == greedy(llama, PROMPT, 8)
        for rank, total, first, second in zip(
            llm.ranks, both.footprints, model.footprints, draft.footprints, strict=True
        ):
            assert rank.weight_bytes == total.weights == first.weights + second.weights
            assert total.cache_per_token == first.cache_per_token + second.cache_per_token
        llm.save(tmp_path)
    torch.testing.assert_close(load_file(tmp_path / "model.safetensors"), llama.state_dict())


def test_the_draft_counts_in_the_memory_check_and_the_plan(llama_folder, capsys):
    alone = layout_of(llama_folder, tp=1, memory_fraction=1)
    [footprint] = alone.footprints
    free = {"cpu": (footprint.weights + footprint.working + 256 * footprint.cache_per_token, "this machine")}
    assert alone.fit_cache(free).context == 256
    with pytest.raises(NotEnoughMemory):
        layout_of(llama_folder, tp=1, memory_fraction=1, draft=llama_folder).fit_cache(free)
    plan(str(llama_folder), described={}, options={"draft": str(llama_folder)})
    assert "The sizes include the draft" in capsys.readouterr().out


def test_which_options_a_draft_follows(llama, llama_folder, small_folder, tmp_path):
    assert layout_of(llama_folder, draft=small_folder).draft.dtype == "bfloat16"
    options = {"dtype": "float16", "kv_dtype": "int8", "quantize": "int4", "config_overrides": {"num_hidden_layers": 1}}
    draft = layout_of(llama_folder, draft=llama_folder, **options).draft
    assert (draft.dtype, draft.kv_dtype, len(draft.spec.layers)) == ("float16", "int8", 2)
    assert draft.quant_formats["model.layers.1.mlp.gate_proj.weight"].kind == "lut4"
    source = draft_source(Options(draft="owner/name", revision="v2", token="secret", cache_dir=tmp_path))
    assert (source.revision, source.token, source.cache_dir) == (None, "secret", tmp_path)
    metadata, tensors, _ = gguf_files.converted(llama, lambda name: "Q8_0" if "attn_q.weight" in name else "F32")
    gguf_files.write(file := tmp_path / "draft.gguf", metadata, tensors)
    assert {
        each.kind for each in layout_of(llama_folder, draft=file, quantize="int4").draft.quant_formats.values()
    } == {"int8"}


def test_costs_follow_the_bytes_that_a_token_reads(llama_folder, tmp_path):
    def speculation(folder=llama_folder, **options):
        return layout_of(folder, **options).job(Capacity(1, 1, 1)).speculation

    assert speculation() is None
    assert (speculation(draft="ngram").draft_cost, speculation(draft="ngram").token_cost) == (0, 0.08)
    assert speculation(draft=llama_folder).draft_cost == pytest.approx(1.03)
    assert speculation(draft=llama_folder, draft_tokens=4).draft_cost == 0.5
    one_expert = saved(tiny("mixtral", num_experts_per_tok=1), tmp_path)
    assert speculation(one_expert, draft=llama_folder).draft_cost == pytest.approx(1.03, abs=0.02)


def test_a_window_lets_the_context_exceed_the_cache(llama_folder):
    def context(tokens, **options):
        return layout_of(llama_folder, kv_cache_tokens=tokens, **options).fit_cache(AMPLE).context

    window = {"window": 32, "global_tokens": 4}
    assert context(64, attention=window) == context(64, attention=window, draft="ngram") == 1024
    assert context(48, attention=window) == 48
    assert context(64) == context(64, attention=window, draft=llama_folder) == 64


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tokens: tokens | {"a": tokens["b"], "b": tokens["a"]}, "'a' has the id 66 in the model and 67 in"),
        (lambda tokens: {t.replace("~", "~~"): i for t, i in tokens.items()}, "is '~' in the model and '~~' in"),
        (lambda tokens: {t: i for t, i in tokens.items() if not 100 < i < 200}, "261 tokens and the draft 162"),
        (lambda tokens: tokens | {"new": 261}, "No weights"),
        (lambda tokens: {t.replace("~", "<|reserved_special_token_3|>"): i for t, i in tokens.items()}, "No weights"),
    ],
)
def test_tokenizers_are_compared_before_weights_are_read(tmp_path, change, message):
    for name in ("model", "draft"):
        AutoConfig.for_model("llama", vocab_size=tokenizers.VOCABULARY, **SIZES["llama"]).save_pretrained(
            tmp_path / name
        )
        tokenizers.byte_level().save_pretrained(tmp_path / name)
    settings = json.loads((path := tmp_path / "draft" / "tokenizer.json").read_text())
    settings["model"]["vocab"] = change(settings["model"]["vocab"])
    path.write_text(json.dumps(settings))
    with pytest.raises(sw.ShardwiseError, match=message):
        layout_of(tmp_path / "model", draft=tmp_path / "draft")


def test_a_draft_must_be_of_a_fast_family(llama_folder, tmp_path):
    AutoConfig.for_model("olmo").save_pretrained(tmp_path)
    with pytest.raises(InvalidArgument, match=r"The draft .* cannot be used\. It is not a language model .* but olmo"):
        layout_of(llama_folder, draft=tmp_path)
