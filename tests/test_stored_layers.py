"""Saved models and cache files of the layers and formats that 0.1.0 lacked still open.

Two ranks wrote newer_layers.zip. Its logits come from transformers, except those of the int4 model.
"""

import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file

import shardwise as sw
from support.cache_files import metadata_of
from support.models import as_table, assert_close

IDS = list(range(20))


@pytest.mark.parametrize(("name", "cache_version"), [("hybrid", "2"), ("latent", "1"), ("nvfp4", "1")])
def test_a_saved_model_goes_on_from_its_cache_file(name, cache_version, tmp_path):
    shutil.unpack_archive(Path(__file__).with_name("newer_layers.zip"), tmp_path)
    cache = (tmp_path / f"{name}.cache").read_bytes()
    assert metadata_of(cache)["shardwise_cache"] == cache_version
    with sw.LLM(tmp_path / name, tp=1) as llm:
        assert llm.import_cache(cache) == IDS
        [out] = llm.generate([*IDS, 3, 1], max_tokens=1, logprobs=32)
    assert_close(as_table(out.logprobs)[0], load_file(tmp_path / "logits.safetensors")[name].log_softmax(-1))
