"""quantize= and kv_dtype= through real ranks, against transformers with the same rounded weights."""

import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM
from transformers.pytorch_utils import Conv1D

import shardwise as sw
from shardwise.checkpoint.safetensors_file import list_tensors
from shardwise.quantization.codes import QuantFormat, dequantize, in_blocks
from shardwise.quantization.methods.saved import read_saved
from shardwise.quantization.rounding import quantize_plainly
from shardwise.quantization.tensors import QuantizedTensor
from shardwise.tensors.sources import whole
from support.models import PROMPT, assert_folder_matches, logits_of, saved, tiny

FILE = "model.safetensors"


@torch.no_grad()
def rounded(model, kind):
    def round_matrix(weight, kind):
        values = dequantize(quantize_plainly(in_blocks(weight.detach().numpy()), kind), QuantFormat(kind))
        weight.copy_(torch.from_numpy(values[:, : weight.shape[1]]))

    tables = {model.get_input_embeddings().weight, model.get_output_embeddings().weight}
    for weight in tables:
        round_matrix(weight, kind)
    for name, weight in model.named_parameters():
        owner = model.get_submodule(name.rpartition(".")[0])
        if weight.ndim == 3:
            round_matrix(weight.flatten(0, 1), kind)
        elif weight.ndim == 2 and weight not in tables and isinstance(owner, torch.nn.Linear | Conv1D):
            round_matrix(weight.T if isinstance(owner, Conv1D) else weight, kind)
    return model


def as_one_rank_rounds_it(folder, kind, out):
    """int4 mixes formats and scales the inputs, so its values come from a saved copy. They must be near the first."""
    with sw.LLM(folder, tp=1, quantize=kind) as llm:
        llm.save(out / "rounded")
    tensors, stored = load_file(folder / FILE), read_saved(list_tensors(out / "rounded" / FILE))
    for name, before in tensors.items():
        if isinstance(matrix := stored[name], QuantizedTensor):
            after = torch.from_numpy(matrix.read(whole(matrix.shape)))
            tensors[name] = (after.T if re.search(r"\.c_(attn|proj|fc)\.", name) else after).contiguous()
            assert 0.002 < (tensors[name] - before).norm() / before.norm() < 0.09
    save_file(tensors, shutil.copytree(folder, out / "plain") / FILE)
    return AutoModelForCausalLM.from_pretrained(out / "plain", experts_implementation="eager")


@pytest.mark.parametrize(
    ("family", "kind", "options"),
    [
        ("llama", "int8", {"tp": 1}),
        ("llama", "int4", {"tp": 5}),
        ("llama", "fp8", {"tp": 3}),
        ("llama", "int4", {"tp": 2, "backend": "reference"}),
        ("gpt2", "int4", {"tp": 3}),
        ("gpt2", "int4", {"tp": 1, "pp": 2}),
        ("phi3", "int8", {"tp": 4}),
        ("gpt_neox", "fp8", {"tp": 2}),
        ("qwen3_moe", "int4", {"tp": 2}),
        ("granite", "int4", {"tp": 3}),
    ],
)
def test_values_dont_depend_on_the_ranks(family, kind, options, tmp_path):
    model = tiny(family)
    folder = saved(model, tmp_path / "model")
    expected = as_one_rank_rounds_it(folder, kind, tmp_path) if kind == "int4" else rounded(model, kind)
    assert_folder_matches(folder, expected, quantize=kind, **options)


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        ({"quantize": "int8", "dtype": "bfloat16"}, 0.04),
        ({"quantize": "int4", "dtype": "float16"}, 0.04),
        ({"kv_dtype": "int8"}, 0.02),
        ({"kv_dtype": "fp8"}, 0.08),
    ],
)
def test_eight_bit_activations_and_caches_stay_close(options, tolerance, llama_folder, tmp_path):
    kind = options.get("quantize")
    expected = logits_of(as_one_rank_rounds_it(llama_folder, kind, tmp_path) if kind else tiny(), PROMPT)
    with sw.LLM(llama_folder, tp=2, **options) as llm:
        assert 1e-4 < (llm.logits(PROMPT) - expected).norm() / expected.norm() < tolerance


@pytest.mark.parametrize(("kind", "most"), [("int8", 1.1), ("int4", 0.7)])
def test_bytes_held_for_each_weight(kind, most, tmp_path):
    model = tiny(hidden_size=256, intermediate_size=512, tie_word_embeddings=True)
    model.config.save_pretrained(tmp_path)
    with sw.LLM(tmp_path, tp=2, quantize=kind, random_weights=True) as llm:
        assert 0.5 < sum(rank.weight_bytes for rank in llm.ranks) / model.num_parameters() < most


@pytest.mark.parametrize("options", [{"quantize": "int3"}, {"quantize": True}, {"kv_dtype": "int4"}])
def test_unknown_kinds(options, llama_folder):
    with pytest.raises(ValueError, match="int8"):
        sw.LLM(llama_folder, **options)
