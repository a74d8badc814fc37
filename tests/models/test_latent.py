"""What is particular to the families with latent attention."""

import pytest
import torch
from safetensors.torch import load, load_file, save_file

import shardwise as sw
from shardwise.models.families.registry import FAMILIES
from support.adapters import trained
from support.conformance import LONG, check
from support.cuda import on_ranks
from support.models import PROMPT, as_table, assert_close, assert_folder_matches, edit_json, logits_of, saved, tiny
from support.published import publish

pytestmark = pytest.mark.slow
OWN_CODE = {"AutoConfig": "configuration_deepseek.DeepseekV3Config", "AutoModel": "modeling_deepseek.DeepseekV3Model"}


@pytest.fixture(scope="module")
def model():
    return tiny("glm_moe_dsa")


@pytest.fixture(scope="module")
def folder(model, tmp_path_factory):
    return saved(model, tmp_path_factory.mktemp("model"))


def test_ranks_divide_one_compressed_cache(folder):
    with sw.LLM(folder, tp=2, kv_cache_tokens=640) as llm:
        cache, ranks = load(llm.export_cache(LONG)), llm.ranks
    widths = {name: each.shape[-1] for name, each in cache.items() if each.ndim == 3}
    assert widths == {
        **{f"latents.{layer}": 22 for layer in range(3)},
        **{f"keys.{layer}": 6 for layer in range(3)},
        **{f"index_keys.{layer}": 10 for layer in (0, 2)},
    }
    floats = 3 * (32 + 16) + 2 * 16  # padded
    assert [rank.cache_bytes for rank in ranks] == [640 // 2 * 4 * floats] * 2


@pytest.mark.parametrize("case", ["by heads", "by heads, with none", "by position, with none", "cuda"])
@pytest.mark.sweep("by heads, with none")
def test_either_split_and_a_rank_without_heads(model, folder, case):
    options = on_ranks(2) if case == "cuda" else {"tp": 2, "cache_split": "heads" if "heads" in case else "positions"}
    with sw.LLM(folder, shares=[1e-4, 1] if "none" in case else None, **options) as llm:
        check(llm, model, [LONG[:19]], new_tokens=2)


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", ["deepseek_v3", "deepseek_v32"])
def test_a_long_context(family, tmp_path):
    model = tiny(family, **({"index_topk": 210} if family == "deepseek_v32" else {}))
    prompt = torch.randint(101, (450,), generator=torch.Generator().manual_seed(0)).tolist()
    with sw.LLM(saved(model, tmp_path), tp=2) as llm:
        check(llm, model, [prompt], new_tokens=3)


@pytest.mark.parametrize("kv_dtype", ["int8", "fp8"])
@pytest.mark.sweep("int8")
def test_an_8_bit_cache_moves_between_backends_and_rank_counts(kv_dtype, tmp_path):
    model = tiny("deepseek_v3")
    folder, options = saved(model, tmp_path), {"max_tokens": 1, "logprobs": 101}
    with sw.LLM(folder, tp=2, kv_dtype=kv_dtype) as llm:
        cache, [first] = llm.export_cache(LONG), llm.generate([[*LONG, 4]], **options)
    with sw.LLM(folder, tp=1, kv_dtype=kv_dtype, backend="reference") as llm:
        llm.import_cache(cache)
        [second] = llm.generate([[*LONG, 4]], **options)
    assert_close(as_table(second.logprobs), as_table(first.logprobs), 1e-3)
    assert 0 < (as_table(first.logprobs)[0] - logits_of(model, [*LONG, 4])[-1].log_softmax(-1)).abs().mean() < 0.06


@pytest.mark.parametrize("case", ["kimi_k2", "kimi_k2, trusted", "deepseek_v3"])
@pytest.mark.sweep("trusted")
def test_published_configs_run_without_the_code_that_they_name(case, tmp_path):
    model = tiny("deepseek_v3")
    edit_json(saved(model, tmp_path) / "config.json", model_type=case.split(",")[0], auto_map=OWN_CODE)
    with sw.LLM(tmp_path, tp=1, backend="cpu", trust_remote_code="trusted" in case) as llm:
        assert_close(llm.logits(PROMPT), logits_of(model, PROMPT))


def test_a_refusal_says_how_to_do_without_the_models_own_code(tmp_path):
    model = publish(tiny("deepseek_v3"), tmp_path, QUANTIZED["fp8"])
    edit_json(tmp_path / "config.json", auto_map={"AutoModel": OWN_CODE["AutoModel"]})
    with pytest.raises(sw.ShardwiseError, match=r'leave out trust_remote_code.*\{"auto_map": \{\}\}'):
        sw.LLM(tmp_path, tp=1, trust_remote_code=True)
    edit_json(tmp_path / "config.json", auto_map=OWN_CODE)  # whose files are missing
    with sw.LLM(tmp_path, tp=1, trust_remote_code=True, config_overrides={"auto_map": {}}) as llm:
        assert_close(llm.logits(PROMPT), logits_of(model, PROMPT))


QUANTIZED = {
    "fp8": {"quant_method": "fp8", "weight_block_size": [16, 32]},
    "gptq": {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": False, "desc_act": True},
}


@pytest.mark.parametrize("method", QUANTIZED)
@pytest.mark.sweep("fp8")
def test_a_quantized_checkpoint_runs_and_saves(method, tmp_path):
    sizes = {"q_lora_rank": 96, "kv_lora_rank": 64, "qk_nope_head_dim": 24, "qk_rope_head_dim": 8, "v_head_dim": 32}
    model = tiny("deepseek_v32", seed=1, index_head_dim=16, index_n_heads=24, **sizes)
    model = publish(model, tmp_path / "published", QUANTIZED[method], lambda name: ".self_attn." in name)
    with sw.LLM(tmp_path / "published", tp=2, dtype="float32") as llm:
        check(llm, model, [PROMPT])
        llm.save(tmp_path / "saved")
    assert_folder_matches(tmp_path / "saved", model, tp=1)


@pytest.mark.exhaustive
def test_stages_keep_a_layer_with_the_one_that_selects_for_it(tmp_path):
    model = tiny("glm_moe_dsa", num_hidden_layers=4, indexer_types=["full", "shared", "shared", "full"])
    assert_folder_matches(saved(model, tmp_path), model, tp=1, pp=2)


@pytest.mark.exhaustive
def test_the_mtp_layer_has_an_indexer_even_if_the_last_layer_has_none(tmp_path):
    model = tiny("glm_moe_dsa", indexer_types=["full", "full", "shared"])
    tensors = load_file(saved(model, tmp_path) / "model.safetensors")
    extra = {name.replace(".1.", ".3.", 1): each.clone() for name, each in tensors.items() if "layers.1." in name}
    extra |= {f"model.layers.3.{name}.weight": torch.ones(64) for name in ("enorm", "hnorm", "shared_head.norm")}
    save_file(tensors | extra | {"model.layers.3.eh_proj.weight": torch.eye(64, 128)}, tmp_path / "model.safetensors")
    with sw.LLM(tmp_path, tp=2, draft="mtp", draft_tokens=2) as llm:
        assert check(llm, model, [PROMPT])[0].drafted


@pytest.mark.exhaustive
def test_an_adapter_changes_every_projection(model, folder, tmp_path):
    targets = ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj", "o_proj"]
    assert_folder_matches(folder, trained(model, tmp_path, target_modules=targets), adapter=tmp_path)


@pytest.mark.exhaustive
def test_an_int8_folder_that_was_saved_on_transformers_code_opens(tmp_path, monkeypatch):
    folder = saved(tiny("deepseek_v3", kv_lora_rank=32), tmp_path / "model")
    with monkeypatch.context() as patch:
        patch.delitem(FAMILIES, "deepseek_v3")
        with sw.LLM(folder, tp=1, quantize="int8") as llm:
            expected = llm.logits(PROMPT)
            llm.save(tmp_path / "saved")
    with sw.LLM(tmp_path / "saved", tp=2, backend="cpu") as llm:
        assert_close(llm.logits(PROMPT), expected, 1e-3)
