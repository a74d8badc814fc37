"""Every kind of layer and weight format, adapters, embedders and a model's own code, on a real GPU.

Each case compiles kernels of its own, so they are few, and their models have several features each.
"""

import copy
from contextlib import contextmanager
from itertools import cycle

import pytest
import torch
from transformers import AutoModelForSequenceClassification

import shardwise as sw
from shardwise.checkpoint.catalog import read_catalog
from shardwise.checkpoint.source import ModelSource
from shardwise.frontend.llm import engine_of
from shardwise.tensors.sources import whole
from support import conformance, gguf_files, zoo
from support.adapters import trained
from support.conformance import LONG
from support.models import PROMPT, as_table, assert_close, logits_of, saved, tiny
from support.pooling import encoder, write_pipeline
from support.published import publish

pytestmark = [pytest.mark.slow, pytest.mark.gpu, pytest.mark.usefixtures("_no_fall_back")]
DTYPES = ["bfloat16", "float32"]  # only the first uses tensor cores
# One sequence, a few, and more than a tile's rows. Each is a prompt's tokens, and then the steps of a graph.
BATCHES = [([LONG * 2], 24), ([[9], PROMPT[4:7], LONG[1:]], 10), ([PROMPT[first:] for first in range(20)], 4)]
WIDE = {"hidden_size": 256, "intermediate_size": 512}


@pytest.fixture(params=["cuda", "reference"])
def opened(request):
    @contextmanager
    def open_llm(path, ranks=1, **options):
        options |= {"backend": "reference"} if request.param == "reference" else {}
        with sw.LLM(path, devices=["cuda:0"] * ranks, kv_cache_tokens=4096, max_context=256, **options) as llm:
            assert engine_of(llm).info.backend == request.param
            yield llm

    return open_llm


def with_parameters_in(dtype, model):
    """A copy. Unlike `to`, it leaves the rotary frequencies and the routers' corrections in float32."""
    model = copy.deepcopy(model)
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype)
    return model


def rounded(model):
    return with_parameters_in(torch.float32, with_parameters_in(torch.bfloat16, model))


def logprobs_of(models, names, prompts, outs):
    runs = zip(names, prompts, outs, strict=True)
    rows = [logits_of(models[name], prompt + out.token_ids)[len(prompt) - 1 : -1] for name, prompt, out in runs]
    return torch.cat(rows).float().log_softmax(-1)


def check(llm, models, dtype):
    """The whole distribution at each step. `models` are by adapter, and the prompts take them in turns."""
    narrow = {name: with_parameters_in(torch.bfloat16, model) for name, model in models.items()}
    sampling = {"temperature": 1.0, "seed": 0, "ignore_eos": True, "logprobs": models[None].config.vocab_size}
    for prompts, new in BATCHES:
        names = [name for name, _ in zip(cycle(models), prompts)]
        outs = llm.generate(prompts, max_tokens=new, adapter=names, **sampling)
        ours, exact = torch.cat([as_table(out.logprobs) for out in outs]), logprobs_of(models, names, prompts, outs)
        if dtype == "float32":
            assert_close(ours, exact, 1e-3)
            continue
        # By quantiles, since rounding sends a few tokens to other experts.
        errors, theirs = ((each - exact).norm(dim=1) for each in (ours, logprobs_of(narrow, names, prompts, outs)))
        assert errors.median() <= 1.5 * theirs.median(), f"with {len(prompts)} prompts"
        assert errors.quantile(0.8) <= 3 * theirs.quantile(0.8), f"with {len(prompts)} prompts"


LAYERS = {
    "delta-net-and-experts": "qwen3_5_moe_text",
    "mamba-2": "nemotron_h",
    "short-convolution": "lfm2",
    "latent-attention": "deepseek_v3",
    "latent-attention-with-an-indexer": "glm_moe_dsa",
    "windows-and-sinks": "gpt_oss",
    "shared-caches": "gemma4_text",
}


@pytest.mark.parametrize("kind", LAYERS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_layers(kind, dtype, tmp_path, opened):
    model = rounded(tiny(LAYERS[kind]))
    with opened(saved(model, tmp_path), dtype=dtype) as llm:
        check(llm, {None: model}, dtype)
        if dtype == "float32":
            conformance.check_shared_prefix(llm, model)
            conformance.check_beams(llm, model)


REAL_HEADS = {
    "qwen3_5_moe_text": {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "head_dim": 256}
    | {"num_experts": 64, "num_experts_per_tok": 8, "moe_intermediate_size": 128},
    "nemotron_h": {"mamba_head_dim": 64, "ssm_state_size": 128, "head_dim": 128},
    "deepseek_v3": {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
    | {"num_attention_heads": 16, "num_key_value_heads": 16},
}


@pytest.mark.parametrize("family", REAL_HEADS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_heads_of_published_sizes(family, dtype, tmp_path, opened):
    """The compiler lays out their tiles in other ways."""
    model = rounded(tiny(family, **REAL_HEADS[family]))
    with opened(saved(model, tmp_path), dtype=dtype) as llm:
        check(llm, {None: model}, dtype)


@pytest.mark.parametrize("family", ["qwen3_5_moe_text", "deepseek_v3"])
def test_layers_on_two_ranks(family, tmp_path, opened):
    model = tiny(family)
    with opened(saved(model, tmp_path), 2) as llm:
        conformance.check_mixed_batch(llm, model)


@pytest.mark.parametrize("case", ["int4-bfloat16", "int8-bfloat16", "fp8-float32"])
def test_quantize(case, tmp_path, opened):
    """transformers gets the values that the rank holds."""
    model, (scheme, dtype) = rounded(tiny(**WIDE)), case.split("-")
    with opened(saved(model, tmp_path / "dense"), quantize=scheme, dtype=dtype) as llm:
        llm.save(tmp_path / "held")
        held = read_catalog(source := ModelSource(str(tmp_path / "held")), source.read_config({}))
        for name, parameter in model.named_parameters():
            if parameter.ndim == 2:
                values = torch.from_numpy(held[name].read(whole(parameter.shape)))
                assert 0 < (values - parameter).norm() < 0.12 * parameter.norm()
                parameter.data = values
        check(llm, {None: model}, dtype)


PUBLISHED = {
    "gptq": ("llama", {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": False, "desc_act": True}),
    "fp8-experts": ("mixtral", {"quant_method": "fp8", "weight_block_size": [128, 128]}),
    "nvfp4-experts": ("mixtral", {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16}),
    "mxfp4-experts": ("gpt_oss", {"quant_method": "mxfp4"}),
}


@pytest.mark.parametrize("layout", PUBLISHED)
def test_quantized_checkpoints(layout, tmp_path, opened):
    family, settings = PUBLISHED[layout]
    part = ".experts." if layout.endswith("experts") else ".layers."
    model = publish(rounded(tiny(family, num_hidden_layers=1, **WIDE)), tmp_path, settings, lambda name: part in name)
    with opened(tmp_path, dtype="bfloat16") as llm:
        check(llm, {None: model}, "bfloat16")


@pytest.mark.parametrize("types", ["Q4_K Q6_K Q5_K Q8_0 Q4_0", "Q2_K Q3_K IQ4_XS Q4_1 Q5_1"])
def test_gguf_files(types, tmp_path, opened):
    by_role = dict(zip(["ffn_down", "ffn_", "attn_output", "attn_", ""], types.split(), strict=True))
    metadata, tensors, model = gguf_files.converted(
        rounded(tiny(num_hidden_layers=1, **WIDE)), lambda name: next(by_role[each] for each in by_role if each in name)
    )
    with opened(gguf_files.write(tmp_path / "model.gguf", metadata, tensors), dtype="bfloat16") as llm:
        check(llm, {None: model}, "bfloat16")


@pytest.mark.filterwarnings("ignore::UserWarning")  # PEFT's
@pytest.mark.parametrize("dtype", DTYPES)
def test_adapters_mixed_in_a_batch(dtype, tmp_path, opened):
    base = rounded(tiny())
    settings = {
        "all": {"target_modules": "all-linear"},
        "ends": {"target_modules": ["embed_tokens", "lm_head", "k_proj"], "r": 5},
    }
    models = {name: trained(base, tmp_path / name, **each) for name, each in settings.items()}
    with opened(
        saved(base, tmp_path / "base"), adapters={name: tmp_path / name for name in models}, dtype=dtype
    ) as llm:
        check(llm, models | {None: base}, dtype)


@pytest.mark.parametrize("case", ["olmo2-bfloat16", "gpt_oss-float32", "olmo_hybrid-float32", "mpt-float32"])
def test_a_models_own_code(case, tmp_path, opened):
    """Packed and paged, with experts, with recurrent layers, and with a cache of its own."""
    model_type, dtype = case.split("-")
    model = rounded(zoo.build(model_type, **{"max_seq_len" if model_type == "mpt" else "max_position_embeddings": 256}))
    with opened(saved(model, tmp_path), model_impl="transformers", dtype=dtype) as llm:
        assert ("packed batches" in llm.route) == (model_type != "mpt")
        check(llm, {None: model}, dtype)


TEXTS = ["Hi", "A longer text than the others", "In between"]


@pytest.mark.parametrize("family", ["bert", "qwen3"])
def test_embedders(family, tmp_path):
    model = encoder(tmp_path, family, num_key_value_heads=2)
    write_pipeline(tmp_path, {"Pooling": {"pooling_mode": ["mean"]}, "Normalize": {}})
    with sw.LLM(tmp_path, devices=["cuda:0"]) as embedder:
        results = embedder.embed(TEXTS)
    means = torch.stack([model(torch.tensor([each.prompt_token_ids]))[0][0].mean(0) for each in results])
    assert_close(torch.tensor([each.embedding for each in results]), torch.nn.functional.normalize(means), 1e-3)


def test_a_classifier(tmp_path):
    model = encoder(tmp_path, kind=AutoModelForSequenceClassification, num_labels=3)
    with sw.LLM(tmp_path, devices=["cuda:0"]) as classifier:
        results = classifier.classify(TEXTS)
    expected = torch.cat([model(torch.tensor([each.prompt_token_ids])).logits for each in results]).softmax(-1)
    assert_close(torch.tensor([each.probs for each in results]), expected, 1e-3)
