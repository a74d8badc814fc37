"""Multi-token prediction layers, against a transformers model that consists of that layer."""

import pytest
import torch
from safetensors.torch import load_file, save_file

import shardwise as sw
from support.conformance import LONG, check
from support.draft_heads import run_head
from support.models import PROMPT, assert_close, saved, tiny

pytestmark = pytest.mark.slow

QWEN = ("mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc", "mtp.norm")
DEEPSEEK = ("{}enorm", "{}hnorm", "{}eh_proj", "{}shared_head.norm")
NEMOTRON = ("mtp.layers.0.enorm", "mtp.layers.0.hnorm", "mtp.layers.0.eh_proj", "mtp.layers.1.final_layernorm")
ONE_LAYER = {"num_hidden_layers": 1}
LAYOUTS = {
    "glm4_moe": (DEEPSEEK, ONE_LAYER | {"first_k_dense_replace": 0}),
    "deepseek_v3": (DEEPSEEK, ONE_LAYER | {"first_k_dense_replace": 0}),
    "qwen3_5_text": (QWEN, ONE_LAYER | {"layer_types": ["full_attention"]}),
    "qwen3_next": (QWEN, ONE_LAYER | {"layer_types": ["full_attention"]}),
    "nemotron_h": (NEMOTRON, {"layers_block_type": ["full_attention", "moe"]}),
}


def add_mtp(family, folder):
    """Returns the model, and a function from its features and the next tokens to the layer's features."""
    modules, changes = LAYOUTS[family]
    model, layer = tiny(family).requires_grad_(False), tiny(family, seed=1, **changes).requires_grad_(False)
    prefix = f"model.layers.{model.config.num_hidden_layers}." if modules is DEEPSEEK else "mtp.layers.0."
    names, hidden = [f"{each.format(prefix)}.weight" for each in modules], model.config.hidden_size
    generator = torch.Generator().manual_seed(2)
    own = [
        *(1 + 0.1 * torch.randn(2, hidden, generator=generator)),
        0.1 * torch.randn(hidden, 2 * hidden, generator=generator),
    ]
    tensors = load_file(saved(model, folder) / "model.safetensors")
    tensors |= {name: each.clone() for name, each in zip(names, own, strict=False)}
    for name, tensor in load_file(saved(layer, folder / "layer") / "model.safetensors").items():
        if ".layers." in name:
            rest = name.partition(".layers.")[2]
            tensors[prefix + rest[2:] if modules is DEEPSEEK else f"mtp.layers.{rest}"] = tensor
        elif "norm" in name:
            tensors[names[-1]] = tensor
        elif modules is DEEPSEEK:
            tensors[prefix + ("shared_head.head.weight" if "head" in name else "embed_tokens.weight")] = tensor
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})

    epsilon = model.config.layer_norm_epsilon if modules is NEMOTRON else model.config.rms_norm_eps

    def predict(features, tokens):
        embedded = model.get_input_embeddings()(torch.tensor(tokens))
        normed = [
            torch.rms_norm(x, [hidden], weight + (modules is QWEN), epsilon)
            for x, weight in zip((embedded, features), own, strict=False)
        ]
        return layer.base_model(inputs_embeds=(torch.cat(normed, -1) @ own[2].T)[None], use_cache=False)[0][0]

    return model, predict


@pytest.mark.parametrize("family", LAYOUTS)
def test_features_and_logits(family, tmp_path):
    model, predict = add_mtp(family, tmp_path)
    _, logits, features, predicted = run_head(tmp_path, "mtp", 2, "reference")
    expected = model.base_model(torch.tensor([PROMPT]), use_cache=False)[0][0]
    expected_next = predict(expected[:-1], PROMPT[1:])
    assert_close(features[1], expected)
    assert_close(predicted[1], expected_next)
    assert_close(torch.cat(logits, 1), model.lm_head(expected_next)[-6:])


@pytest.mark.parametrize("family", LAYOUTS)
@pytest.mark.sweep("qwen3_5_text")
def test_the_answers_stay_the_same(family, tmp_path, monkeypatch):
    monkeypatch.setattr("shardwise.planning.layout._MOST_ASKED_DRAFT_COST", 0.01)  # or one early miss ends the drafting
    model, _ = add_mtp(family, tmp_path)
    with sw.LLM(tmp_path, tp=2, draft="mtp", draft_tokens=3) as llm:
        # The model and the draft share their noise, so at this temperature even a random layer is often right.
        outs = check(llm, model, [LONG, PROMPT[:4]], new_tokens=30, temperature=4.0)
    assert 0 < sum(out.accepted for out in outs) < sum(out.drafted for out in outs)


def test_without_the_draft_its_tensors_cause_no_warning(tmp_path, caplog):
    model, _ = add_mtp("glm4_moe", tmp_path)
    with sw.LLM(tmp_path, tp=1) as llm:
        check(llm, model, [PROMPT])
    assert not caplog.records


@pytest.mark.parametrize(("family", "message"), [("llama", "llama models have no"), ("glm4_moe", "checkpoint has no")])
def test_a_model_without_one(family, message, tmp_path):
    with pytest.raises(ValueError, match=f"{message} multi-token prediction layer"):
        sw.LLM(saved(tiny(family), tmp_path), tp=1, draft="mtp")
