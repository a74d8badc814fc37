"""GGUF files give the answers of transformers holding the same values."""

import itertools
import pickle
import re
import subprocess
import sys

import gguf
import numpy as np
import pytest

import shardwise as sw
from shardwise.checkpoint.catalog import read_catalog
from shardwise.checkpoint.gguf.tensors import Encoded, TensorInfo
from shardwise.checkpoint.source import ModelSource
from shardwise.quantization.methods.gguf_blocks import KEPT_TYPES
from shardwise.tensors.sources import whole
from support import tokenizers
from support.gguf_cases import mixed, tiny_case
from support.gguf_files import converted, tokenizer_keys, write
from support.models import PROMPT, assert_close, assert_folder_matches, assert_matches, logits_of, tiny
from support.quantized import random_gguf_blocks


@pytest.fixture(scope="module")
def contents():
    return converted(tiny(), mixed)


@pytest.mark.parametrize(("layers", "width"), [(42, 32), (46, 16)])
def test_only_the_largest_gemma_scales_by_another_width(layers, width, tmp_path):
    metadata, tensors, _ = converted(tiny("gemma2", head_dim=32))
    path = write(tmp_path / "model.gguf", metadata | {"gemma2.block_count": layers}, tensors)
    assert ModelSource(str(path)).read_config({}).query_pre_attn_scalar == width


def test_keys_that_change_nothing_and_sampling_defaults(tmp_path):
    metadata, tensors, model = converted(tiny_case("qwen3_moe"))
    idle = {"expert_shared_feed_forward_length": 0, "expert_group_count": 1, "attention.head_count_kv": [2, 2]}
    metadata |= {f"qwen3moe.{key}": value for key, value in idle.items()}
    sampling = {"temp": 1.7, "top_k": 20, "top_p": 0.8, "min_p": 0.05, "penalty_repeat": 1.3}
    metadata |= {f"general.sampling.{key}": value for key, value in sampling.items()}
    with sw.LLM(write(tmp_path / "model.gguf", metadata, tensors), tp=2) as llm:
        assert_close(llm.logits(PROMPT), logits_of(model, PROMPT))
        stated = {"temperature": 1.7, "top_k": 20, "top_p": 0.8, "min_p": 0.05, "repetition_penalty": 1.3}
        by_default, *others = (
            llm.generate(PROMPT, max_tokens=60, seed=0, **each)[0].token_ids
            for each in ({}, stated, {"temperature": 0})
        )
    assert [by_default == each for each in others] == [True, False]


def test_saved_as_a_folder(contents, tmp_path):
    metadata, tensors, model = contents
    keys = tokenizer_keys(tokenizers.byte_fallback(), model="llama")
    with sw.LLM(write(tmp_path / "model.gguf", metadata | keys, tensors), tp=2, dtype="float32") as llm:
        llm.save(tmp_path / "saved")
    assert_folder_matches(tmp_path / "saved", model, tp=3)
    assert ModelSource(str(tmp_path / "saved")).read_tokenizer().encode("a b") == llm.tokenizer.encode("a b")


def wide(case):
    """Its rows fill whole super-blocks, and its heads and shares cut them."""
    sizes = {"hidden_size": 256, "intermediate_size": 768, "num_attention_heads": 16, "num_key_value_heads": 4}
    return tiny_case(case, **sizes, head_dim=16, **{"moe_intermediate_size": 256} if "moe" in case else {})


def in_turn(*kinds):
    """So that matrices which are multiplied together differ."""
    turns = itertools.cycle(kinds)
    return lambda name: next(turns)


@pytest.mark.sweep("llama-3|moe-2")
@pytest.mark.parametrize("tp", [1, 2, 3, 5])
@pytest.mark.parametrize("case", ["llama", "qwen2", "qwen3_moe"])
def test_every_kept_type_keeps_its_values_and_its_size(case, tp, tmp_path):
    metadata, tensors, model = converted(wide(case), in_turn(*KEPT_TYPES))
    path = write(tmp_path / "model.gguf", metadata, tensors)
    with sw.LLM(path, tp=tp, dtype="float32") as llm:
        assert_matches(llm, model)
        assert sum(rank.weight_bytes for rank in llm.ranks) < (1.02 if tp == 1 else 1.2) * path.stat().st_size
        llm.save(tmp_path / "saved")
    assert (tmp_path / "saved/model.safetensors").stat().st_size < 1.1 * path.stat().st_size
    with sw.LLM(tmp_path / "saved", tp=2, dtype="bfloat16") as llm:
        expected = logits_of(model, PROMPT)  # a token or two may go to another expert
        assert ((llm.logits(PROMPT) - expected).norm(dim=1) / expected.norm(dim=1)).median() < 0.08


def test_other_types_become_int8_with_a_notice(tmp_path, caplog):
    metadata, tensors, model = converted(wide("llama"), lambda name: "IQ3_S" if "attn" in name else "IQ2_XXS")
    with sw.LLM(write(tmp_path / "model.gguf", metadata, tensors), tp=2) as llm:
        expected = logits_of(model, PROMPT)
        assert (llm.logits(PROMPT) - expected).norm() / expected.norm() < 0.06
        assert sum(rank.weight_bytes for rank in llm.ranks) < 1.2 * model.num_parameters()
    assert re.search(r"that are IQ2_XXS or IQ3_S become int8.* takes 1\.7 MB", caplog.text)


@pytest.mark.parametrize("kind", sorted(KEPT_TYPES.keys() - {"MXFP4"} | {"IQ3_S"}))
def test_slices_that_cut_long_blocks(kind, tmp_path):
    blocks = random_gguf_blocks(np.random.default_rng(0), kind, (8, 768)).reshape(8, -1)
    blocks.tofile(tmp_path / "blocks")
    tensor = Encoded.of("m", TensorInfo(tmp_path / "blocks", 0, kind, (8, 768))).listed()
    values, exact = tensor.read(whole(tensor.shape)), gguf.dequantize(blocks, gguf.GGMLQuantizationType[kind])
    np.testing.assert_allclose(values, exact, rtol=0, atol=0 if kind in KEPT_TYPES else np.abs(exact).max() / 200)
    np.testing.assert_array_equal(tensor.read([(range(2, 7),), (range(300, 555),)]), values[2:7, 300:555])
    assert tensor.read([(range(8),), (range(0),)]).shape == (8, 0)


def test_ranks_read_kept_types_with_numpy_alone(contents, tmp_path):
    source = ModelSource(str(write(tmp_path / "model.gguf", *contents[:2])))
    code = (
        "import pickle, sys; tensors = pickle.load(sys.stdin.buffer).values();"
        "[each.read([(range(size),) for size in each.shape]) for each in tensors];"
        "print(sorted({'gguf', 'torch', 'transformers'} & sys.modules.keys()))"
    )
    catalog = pickle.dumps(read_catalog(source, source.read_config({})))
    assert subprocess.check_output([sys.executable, "-c", code], input=catalog).strip() == b"[]"


def test_split_files(contents, tmp_path):
    metadata, tensors, model = contents
    (tmp_path / "q8").mkdir()
    write(tmp_path / "q8/model.gguf", metadata, tensors, split_max_tensors=8)
    assert_folder_matches(tmp_path / "q8/model-00002-of-00003.gguf", model, dtype="float32")
    (tmp_path / "q8/model-00003-of-00003.gguf").unlink()
    with pytest.raises(sw.ShardwiseError, match=r"has no model-00003-of-00003\.gguf"):
        sw.LLM(tmp_path / "q8/model-00001-of-00003.gguf")
    with pytest.raises(sw.ShardwiseError, match="parts 1 of 3"):
        sw.LLM((tmp_path / "q8/model-00001-of-00003.gguf").rename(tmp_path / "renamed.gguf"))


@pytest.mark.parametrize(
    ("make", "keys"),
    [
        (tokenizers.byte_level, {"model": "gpt2", "pre": "gpt-2"}),
        (tokenizers.byte_fallback, {"model": "llama"}),
        (tokenizers.byte_fallback, {"model": "gemma4", "add_space_prefix": True}),
    ],
)
def test_the_tokenizer_comes_from_the_file(make, keys, contents, tmp_path):
    original, (metadata, tensors, _) = make(), contents
    ours = ModelSource(
        str(write(tmp_path / "model.gguf", metadata | tokenizer_keys(original, **keys), tensors))
    ).read_tokenizer()
    for text in ("a b  ab", " DEF HI é 🌶\n", "a</s>b"):
        assert ours.encode(text) == (ids := original.encode(text))
        assert ours.decode(ids, skip_special_tokens=True) == original.decode(ids, skip_special_tokens=True)
    chat = [{"role": "user", "content": "a b"}]
    assert ours.apply_chat_template(chat) == original.apply_chat_template(chat)


@pytest.mark.parametrize(
    ("pre", "words"),
    [
        ("gpt-2", ["aB", " 1234"]),
        ("smollm", ["aB", *" 1234"]),
        ("llama-bpe", ["aB", " ", "123", "4"]),
        ("tekken", [*"aB 1234"]),
        ("qwen2", ["क", "िक"]),
        ("qwen35", ["किक", "1", "2"]),
        ("gpt-4o", ["a中文b's", "!/"]),
        ("kimi-k2", ["a", "中文", "b's", "!\n", "/"]),
        ("deepseek-v3", ["a", "中の", "b", "'s", "_x", " ?!", "123", "4"]),
    ],
)
def test_words_are_split_as_the_file_says(pre, words, contents, tmp_path):
    metadata = contents[0] | tokenizer_keys(tokenizers.byte_level(), model="gpt2", pre=pre)
    backend = ModelSource(str(write(tmp_path / "model.gguf", metadata, contents[1]))).read_tokenizer().backend_tokenizer
    text = "".join(words)
    assert [text[start:end] for _, (start, end) in backend.pre_tokenizer.pre_tokenize_str(text)] == words


@pytest.mark.parametrize(
    ("marks", "stops"),
    [(["<|end|>", "<|user|>", "<|start|>"], [1, 2]), (["<|end|>", "<|return|>", "<|call|>"], [1, 3, 4])],
)
def test_the_end_of_a_thought_is_no_end_of_a_reply(marks, stops, contents, tmp_path):
    keys = tokenizer_keys(tokenizers.byte_level(), model="gpt2", pre="gpt-4o", suppress_tokens=[7])
    keys["tokenizer.ggml.tokens"][2:5] = marks
    source = ModelSource(str(write(tmp_path / "model.gguf", contents[0] | keys, contents[1])))
    assert source.read_json("generation_config.json") == {"eos_token_id": stops, "suppress_tokens": [7]}


@pytest.mark.parametrize("kind", [gguf.TokenType.CONTROL, gguf.TokenType.NORMAL])
def test_an_end_of_turn_stops_generation(kind, contents, tmp_path):
    metadata, tensors, model = contents
    first = int(logits_of(model, PROMPT)[-1].argmax())
    keys = tokenizer_keys(tokenizers.byte_fallback(), model="llama")
    keys["tokenizer.ggml.tokens"][first], keys["tokenizer.ggml.token_type"][first] = "<end_of_turn>", int(kind)
    with sw.LLM(write(tmp_path / "model.gguf", metadata | keys, tensors), dtype="float32") as llm:
        assert llm.generate(PROMPT, max_tokens=2)[0].finish_reason == "stop"


@pytest.mark.parametrize(
    ("keys", "more", "named"),
    [
        ({"general.architecture": "gptj"}, {}, "'gptj'"),
        ({"general.type": "adapter"}, {}, "adapter"),
        ({"prism.hadamard.version": 1}, {}, "Hadamard"),
        ({"llama.logit_scale": 2.0}, {}, "llama.logit_scale"),
        ({"llama.attention.causal": False}, {}, "llama.attention.causal"),
        ({"llama.rope.dimension_count": 8}, {}, "dimension_count"),
        ({"llama.rope.scaling.type": "longrope"}, {}, "longrope"),
        ({"llama.attention.head_count_kv": [2, 1]}, {}, "head_count_kv for each layer"),
        ({"tokenizer.ggml.model": "gpt2", "tokenizer.ggml.pre": "jais"}, {}, "'jais'.*as tokenizer"),
        ({}, {"rope_freqs.weight": np.linspace(1, 8, 8, dtype=np.float32)}, "rope_freqs"),
        ({}, {"rope_factors_long.weight": np.ones(8, np.float32)}, "rope_factors_long"),
        ({}, {"blk.0.attn_sinks.weight": np.ones(4, np.float32)}, "attn_sinks"),
        ({}, {"output.weight": np.ones((101, 64), np.int8)}, "type I8"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(keys, more, named, contents, tmp_path):
    with pytest.raises(sw.ShardwiseError, match=named):
        sw.LLM(write(tmp_path / "model.gguf", contents[0] | keys, contents[1] | more))


def test_files_that_cannot_be_opened(contents, tmp_path):
    path = write(tmp_path / "model.gguf", *contents[:2])
    with pytest.raises(sw.ShardwiseError, match=f"give {path}"):
        sw.LLM(tmp_path)
    with pytest.raises(ValueError, match="does not exist"):
        sw.LLM("models/absent.gguf")
    data = path.read_bytes()
    first = gguf.GGUFReader(path).tensors[0].field
    kind_at = first.offset + sum(part.nbytes for part in first.parts[:4])
    retyped = data[:kind_at] + bytes([gguf.GGMLQuantizationType.Q4_0]) + data[kind_at + 1 :]
    for damaged in (retyped, data[:-100], data[:200], b"", b"version https://git-lfs"):
        path.write_bytes(damaged)
        with pytest.raises(sw.ShardwiseError, match="cut short"):
            sw.LLM(path)
