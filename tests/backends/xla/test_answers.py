"""The decoder on XLA host devices gives transformers' answers, through its real process."""

import itertools

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import shardwise as sw
from shardwise.models.families.registry import FAMILIES, describe
from shardwise.quantization.methods.gguf_blocks import KEPT_TYPES
from support.cuda_decoding import OPTIONS, check_decoding
from support.eagle import Eagle, fitted
from support.gguf_files import converted, write
from support.models import PROMPT, SMOLLM, as_table, assert_close, greedy, logits_of, saved, tiny, tiny_config
from support.published import in_layers, publish
from support.switches import SWITCHES, rope
from support.xla import assert_listed_in, on_xla

pytestmark = pytest.mark.slow

PROMPTS = [PROMPT, PROMPT[:1], PROMPT[4:11], [*PROMPT[:17], 3, 9], (PROMPT * 2)[1:]]


def assert_batch_matches(llm, model):
    """Sequences of unlike lengths, which share a block, join and leave one batch."""
    params = [sw.SamplingParams(max_tokens=count, temperature=0, logprobs=101) for count in (6, 9, 3, 1, 4)]
    for prompt, out in zip(PROMPTS, llm.generate(PROMPTS, params), strict=True):
        expected = logits_of(model, prompt + out.token_ids)[len(prompt) - 1 : -1]
        assert out.token_ids == expected.argmax(-1).tolist()
        assert_close(as_table(out.logprobs), expected.log_softmax(-1))
    assert_close(llm.logits(PROMPT), logits_of(model, PROMPT))


@pytest.mark.parametrize("tp", [1, 2, 3])
@pytest.mark.parametrize("family", [family for family in FAMILIES if not describe(tiny_config(family)).needs])
@pytest.mark.sweep("llama-3|mixtral-2|bloom-1")
def test_family(family, tp, tmp_path):
    configs = [changes for own, changes in SWITCHES.values() if own == family] + [{}]
    model = tiny(family, **configs[-tp % len(configs)])
    with sw.LLM(saved(model, tmp_path), dump_programs=tmp_path, **on_xla(tp)) as llm:
        assert_batch_matches(llm, model)
    assert_listed_in(tmp_path)


@pytest.mark.parametrize(
    ("family", "changes", "shares"),
    [
        ("llama", {"hidden_size": 96, "num_attention_heads": 12, "num_key_value_heads": 3, "mlp_bias": True}, [1] * 5),
        ("mixtral", {"hidden_act": "sigmoid"}, [1e-4, 1]),
        ("gpt2", {}, [1, 1e-4]),
    ],
)
@pytest.mark.sweep("^llama")
def test_padding_has_no_effect_even_where_it_is_all_that_a_device_holds(family, changes, shares, tmp_path):
    model = tiny(family, **changes)
    with sw.LLM(saved(model, tmp_path), shares=shares, **on_xla(len(shares))) as llm:
        assert_batch_matches(llm, model)


@pytest.mark.exhaustive
def test_few_tokens_read_only_their_own_experts(tmp_path):
    model = tiny("qwen3_moe", num_experts=7)
    with sw.LLM(saved(model, tmp_path), **on_xla(2, batch=[3])) as llm:
        assert_batch_matches(llm, model)


def test_longrope_in_one_batch_with_short_sequences(tmp_path):
    factors = {"short_factor": [1.0, 1.1, 1.2, 1.3], "long_factor": [2.0, 3.0, 4.0, 5.0]}
    model = tiny("phi3", original_max_position_embeddings=32, **rope("longrope", **factors))
    with sw.LLM(saved(model, tmp_path), **on_xla(2)) as llm:
        assert_batch_matches(llm, model)


@pytest.mark.exhaustive
@pytest.mark.long
def test_the_real_smollm(monkeypatch):
    monkeypatch.delenv("XLA_FLAGS")  # as users compile it
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(SMOLLM, dtype="float32"),
        AutoTokenizer.from_pretrained(SMOLLM),
    )
    prompts = [tokenizer.encode(text) for text in ("The river that runs through Paris is called the", "One, two,")]
    with sw.LLM(SMOLLM, dtype="float32", **on_xla(2)) as llm:
        outs = llm.generate(prompts, max_tokens=8, temperature=0)
        logits = llm.logits(ids := prompts[0] + outs[0].token_ids)
    for prompt, out in zip(prompts, outs, strict=True):
        assert out.token_ids == logits_of(model, prompt + out.token_ids)[len(prompt) - 1 : -1].argmax(-1).tolist()
    theirs, exact = logits_of(model, ids), logits_of(model.double(), ids)
    assert (logits - exact).abs().max() <= 3 * (theirs - exact).abs().max()


@pytest.mark.parametrize(("dtype", "batch"), [(torch.bfloat16, 1), (torch.float16, 8)])
def test_16_bits_are_as_close_to_float32_as_transformers(dtype, batch, tmp_path):
    folder = saved(tiny().to(dtype), tmp_path / "model")
    exact, theirs = (
        logits_of(AutoModelForCausalLM.from_pretrained(folder, dtype=each), PROMPT) for each in (torch.float32, dtype)
    )
    with sw.LLM(folder, **on_xla(2, batch=[batch])) as llm:
        assert 0 < (llm.logits(PROMPT) - exact).abs().mean() <= 1.2 * (theirs - exact).abs().mean()
        assert llm.ranks[0].weight_bytes < 0.55 * (folder / "model.safetensors").stat().st_size


@pytest.mark.exhaustive
def test_a_gguf_file_of_every_kept_type(tmp_path):
    kinds = itertools.cycle(each for each in KEPT_TYPES if each != "MXFP4")
    sizes = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 32}
    model = tiny(**sizes, num_attention_heads=8, num_key_value_heads=2)
    metadata, tensors, model = converted(model, lambda name: next(kinds))
    with sw.LLM(write(tmp_path / "model.gguf", metadata, tensors), dtype="float32", **on_xla(2)) as llm:
        assert_close(llm.logits(PROMPT), logits_of(model, PROMPT))


@pytest.mark.parametrize(
    ("family", "quantize", "kv_dtype", "batch"),
    [("llama", "int8", "auto", 1), ("mixtral", "int4", "int8", 8), ("gpt2", "fp8", "fp8", 8)],
)
@pytest.mark.sweep("int4")
def test_quantized_models_are_the_reference_backends_and_are_saved(family, quantize, kv_dtype, batch, tmp_path):
    folder, options = saved(tiny(family), tmp_path / "model"), {"quantize": quantize, "kv_dtype": kv_dtype}
    with (
        sw.LLM(folder, dump_programs=tmp_path, **options, **on_xla(2, batch=[batch])) as llm,
        sw.LLM(folder, backend="reference", **options) as host,
    ):
        assert_close(llm.logits(PROMPT[:6]), host.logits(PROMPT[:6]), 1e-4 if kv_dtype == "auto" else 1e-2)
        assert llm.ranks[0].weight_bytes < 0.25 * (folder / "model.safetensors").stat().st_size
        llm.save(tmp_path / "ours")
        host.save(tmp_path / "theirs")
        assert host.import_cache(llm.export_cache(PROMPT)) == PROMPT
    ours, theirs = (
        [each.read_bytes() for each in (tmp_path / name).glob("*.safetensors")] for name in ("ours", "theirs")
    )
    assert ours == theirs != []
    assert_listed_in(tmp_path)


@pytest.mark.parametrize("family", ["llama", "mixtral"])
@pytest.mark.sweep("llama")
def test_act_order_with_a_projection_left_dense(family, tmp_path):
    settings = {"quant_method": "gptq", "bits": 4, "group_size": 16, "sym": False, "desc_act": True}
    model = publish(tiny(family), tmp_path, settings, lambda name: in_layers(name) and "0.self_attn.k_proj" not in name)
    with sw.LLM(tmp_path, **on_xla(3)) as llm:
        assert_batch_matches(llm, model)


def test_padding_does_not_meet_the_spare_codes_of_a_narrow_ranks_last_block(tmp_path):
    sizes = {"hidden_size": 48, "num_attention_heads": 3, "num_key_value_heads": 3, "num_hidden_layers": 1}
    model = publish(tiny(**sizes), tmp_path, {"quant_method": "gptq", "bits": 4, "group_size": -1, "sym": False})
    with sw.LLM(tmp_path, **on_xla(2)) as llm:
        assert_close(llm.logits(PROMPT), logits_of(model, PROMPT))


def test_an_eagle_head_drafts_as_on_the_host(tmp_path):
    model = tiny(num_hidden_layers=1)
    expected, folder = greedy(model, PROMPT, 20), saved(model, tmp_path / "model")
    head = fitted(Eagle(model, has_embedding=False), PROMPT + expected, len(PROMPT) - 2, steps=20)
    draft = {"draft": head.save(tmp_path / "head"), "draft_tokens": 3}
    with sw.LLM(folder, **draft, **on_xla(2)) as llm, sw.LLM(folder, tp=1, **draft) as host:
        ours, theirs = (each.generate(PROMPT, max_tokens=20, temperature=0)[0] for each in (llm, host))
    assert ours == theirs
    assert ours.token_ids == expected and ours.accepted > 3


@pytest.mark.parametrize("option", OPTIONS)
@pytest.mark.sweep("tree")
def test_drafts_and_windows_give_the_hosts_tokens(option, tmp_path):
    check_decoding(option, tmp_path, 24, **on_xla(2))


@pytest.mark.exhaustive
def test_a_sparse_text_longer_than_the_cache(llama_folder):
    options = {"attention": {"block_size": 8, "local_blocks": 2, "global_blocks": 1}, "max_context": 600}
    with sw.LLM(llama_folder, **options, **on_xla(2)) as llm, sw.LLM(llama_folder, **options) as host:
        ours, theirs = (each.generate(PROMPT * 25, max_tokens=20, logprobs=101)[0] for each in (llm, host))
    assert_close(as_table(ours.logprobs), as_table(theirs.logprobs))


def test_broken_logits_are_an_error_and_their_cache_harms_no_later_request(tmp_path):
    model = tiny(num_hidden_layers=1)
    model.model.embed_tokens.weight.data[99] = torch.nan
    with sw.LLM(saved(model, tmp_path), **on_xla(2)) as llm:
        for first in range(5):
            with pytest.raises(sw.ShardwiseError, match="NaN"):
                llm.generate([first, *[99] * 55], max_tokens=3)
        assert_batch_matches(llm, model)
