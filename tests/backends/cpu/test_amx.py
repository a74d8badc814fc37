"""The AMX kernels and their self-check, in processes that preload an emulator of the tile instructions."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import shardwise as sw
from shardwise import native
from support.models import logits_of, saved, tiny

SUPPORTED = native.module().instruction_sets()
BFLOAT16_OPCODE, INT8_OPCODE = "0x5c", "0x5e"
PROMPT = torch.randint(101, (41,), generator=torch.Generator().manual_seed(0)).tolist()  # three tiles and five rows

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        "avx512_vnni" not in SUPPORTED or "amx_tile" in Path("/proc/cpuinfo").read_text(),
        reason="the emulator needs a processor with AVX-512 VNNI and without AMX",
    ),
]


@pytest.fixture(autouse=True)
def instruction_set(monkeypatch):
    """Each process chooses its own."""
    monkeypatch.delenv("SHARDWISE_ISA", raising=False)


@pytest.fixture(scope="module")
def emulator(tmp_path_factory):
    library = tmp_path_factory.mktemp("amx") / "emulator.so"
    sources = [Path(__file__).parents[2] / "native" / name for name in ("amx_emulator.cpp", "amx_preload.cpp")]
    subprocess.run(["c++", "-std=c++17", "-O1", "-mfma", "-shared", "-fPIC", *sources, "-o", library], check=True)
    return f"{os.environ.get('LD_PRELOAD', '')} {library}"


def logits_with(folder, variables, prompts=(PROMPT,), **options):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in variables.items():
            patch.setenv(name, value)
        with sw.LLM(folder, **{"tp": 1, "threads": 2} | options) as llm:
            return [llm.logits(prompt) for prompt in prompts]


@pytest.mark.parametrize(
    ("variables", "expected", "warns"),
    [
        ({}, "amx", False),
        ({"BROKEN_AMX_OPCODE": BFLOAT16_OPCODE}, SUPPORTED[0], True),
        ({"BROKEN_AMX_OPCODE": INT8_OPCODE}, SUPPORTED[0], True),
        ({"BROKEN_AMX_OPCODE": INT8_OPCODE, "SHARDWISE_ISA": "avx512_vnni"}, "avx512_vnni", False),
    ],
)
def test_it_is_chosen_only_if_the_self_check_passes(emulator, variables, expected, warns):
    command = [sys.executable, "-c", "from shardwise import native; print(native.instruction_set())"]
    environment = os.environ | variables | {"LD_PRELOAD": emulator}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    assert (done.stdout.strip(), "failed their self-check" in done.stderr) == (expected, warns)


@pytest.mark.sweep("llama")
@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "deepseek_v3"])
def test_bfloat16_matches_transformers_and_has_the_same_bits_in_any_batch(emulator, family, tmp_path):
    model = tiny(family).bfloat16().float()
    folder = saved(model, tmp_path)
    whole, first, some = logits_with(
        folder, {"LD_PRELOAD": emulator}, [PROMPT, PROMPT[:1], PROMPT[:17]], dtype="bfloat16"
    )
    [without] = logits_with(folder, {"SHARDWISE_ISA": "avx512_vnni"}, dtype="bfloat16")
    expected = logits_of(model, PROMPT)
    assert (whole - expected).abs().median() < 0.01 * expected.std()
    assert not torch.equal(whole, without)
    assert torch.equal(whole[:1], first)
    assert torch.equal(whole[:17], some)


@pytest.mark.exhaustive
@pytest.mark.parametrize("quantize", ["int8", "int4"])
def test_quantized_weights_give_the_bits_of_vnni(emulator, llama_folder, quantize):
    [tiles] = logits_with(llama_folder, {"LD_PRELOAD": emulator}, quantize=quantize, tp=2, threads=1)
    [vectors] = logits_with(llama_folder, {"SHARDWISE_ISA": "avx512_vnni"}, quantize=quantize, tp=2, threads=1)
    assert torch.equal(tiles, vectors)


@pytest.mark.exhaustive
def test_wrong_tiles_change_no_answer(emulator, llama_folder):
    broken = {"LD_PRELOAD": emulator, "BROKEN_AMX_OPCODE": BFLOAT16_OPCODE}
    [fallen_back], [usual] = (logits_with(llama_folder, variables, dtype="bfloat16") for variables in (broken, {}))
    assert torch.equal(fallen_back, usual)
