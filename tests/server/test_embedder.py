import contextlib
import json
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModel

import shardwise as sw
from shardwise.server.embedder import BATCH_TOKENS, Embedder, _batches, is_embedding_model
from shardwise.server.pooling import Pooling
from support import tokenizers
from support.models import assert_close, saved

pytestmark = pytest.mark.slow

TEXTS = ["Hi", "A longer TEXT than the others", "In between, é", "abc"]
MODES = ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
DENSE = {"linear.weight": torch.linspace(-1, 1, 12 * 192).sin().view(12, 192) / 9, "linear.bias": torch.ones(12) / 5}


def encoder(folder, family="bert"):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 4}
    config = AutoConfig.for_model(family, vocab_size=tokenizers.VOCABULARY, max_position_embeddings=64, **sizes)
    torch.manual_seed(0)
    model = AutoModel.from_config(config).eval().requires_grad_(False)
    for parameter in model.parameters():
        parameter.normal_(0, 0.3)
    tokenizers.byte_level().save_pretrained(saved(model, folder))
    return model


def write_pipeline(folder, modules, transformer=None, general=None):
    listed = [{"type": "sentence_transformers.models.Transformer", "path": ""}]
    for kind, settings in modules.items():
        listed.append({"type": f"sentence_transformers.models.{kind}", "path": kind})
        (folder / kind).mkdir()
        (folder / kind / "config.json").write_text(json.dumps(settings))
    files = {"modules": listed, "sentence_bert_config": transformer, "config_sentence_transformers": general}
    for name, contents in files.items():
        (folder / f"{name}.json").write_text(json.dumps(contents or {}))


def states_of(model, text):
    return model(torch.tensor([tokenizers.byte_level().encode(text)]))[0][0]


@pytest.fixture(scope="module")
def piped(tmp_path_factory):
    model = encoder(folder := tmp_path_factory.mktemp("encoder"))
    modules = {
        "Pooling": {"pooling_mode": MODES, "include_prompt": False},
        "Dense": {"in_features": 192, "out_features": 12, "activation_function": "torch.nn.modules.activation.Tanh"},
        "Normalize": {},
    }
    general = {"prompts": {"query": "q: "}, "default_prompt_name": "query"}
    write_pipeline(folder, modules, {"max_seq_length": 40, "do_lower_case": True}, general)
    save_file(DENSE, folder / "Dense" / "model.safetensors")
    with contextlib.closing(Embedder(str(folder), tp=2)) as embedder:
        yield embedder, model


def test_the_whole_pipeline_is_applied_in_any_batch_and_thread(piped):
    embedder, model = piped
    expected = []
    for text in TEXTS:
        states = states_of(model, "q: " + text.lower())[4:]
        weights = torch.arange(5, 5 + len(states))[:, None]
        means = [states.mean(0), states.sum(0) / len(states) ** 0.5, (states * weights).sum(0) / weights.sum()]
        pooled = torch.cat([states[0], states.amax(0), *means, states[-1]])
        expected.append((DENSE["linear.weight"] @ pooled + DENSE["linear.bias"]).tanh())
    with ThreadPoolExecutor(4) as threads:
        for vectors, tokens in threads.map(embedder.embed, [TEXTS] * 4):
            assert_close(torch.tensor(vectors), torch.nn.functional.normalize(torch.stack(expected)))
            assert tokens == sum(4 + len(text.encode()) for text in TEXTS)
    shortened = torch.tensor(embedder.embed(TEXTS, dimensions=5)[0])
    assert_close(shortened, torch.nn.functional.normalize(torch.stack(expected)[:, :5]))


@pytest.mark.parametrize(
    ("inputs", "dimensions", "message"),
    [
        ([], None, "at least one"),
        (["a", ""], None, "index 1 is empty"),
        ([[]], None, "is empty"),
        (["a" * 37], None, "has 41 tokens, but the model takes 40"),
        ([[5, tokenizers.VOCABULARY]], None, "outside the vocabulary"),
        ([[5, 6]], None, "check_embedding_ctx_length"),
        (["a"], 13, "dimensions must be an integer from 1 to 12"),
    ],
)
def test_bad_inputs_are_refused(piped, inputs, dimensions, message):
    with pytest.raises(ValueError, match=message):
        piped[0].embed(inputs, dimensions)


@pytest.mark.parametrize(("family", "context"), [("roberta", 62), ("fnet", 64)])  # FNet mixes padding in
def test_a_plain_encoder_is_mean_pooled_and_an_idle_death_shows(tmp_path, family, context):
    model = encoder(tmp_path, family)
    assert is_embedding_model(str(tmp_path), {})
    with contextlib.closing(Embedder(str(tmp_path), tp=1)) as embedder:
        assert embedder.max_context == context
        expected = torch.stack([states_of(model, text).mean(0) for text in TEXTS])
        assert_close(torch.tensor(embedder.embed(TEXTS)[0]), expected)
        assert embedder.embed([[0] + [5] * (context - 1)])[1] == context
        os.kill(embedder.ranks[0].pid, signal.SIGKILL)
        with pytest.raises(sw.RankFailed):
            for _ in range(1000):
                embedder.check_open()
                time.sleep(0.01)


def test_a_language_model_is_no_embedding_model(text_folder):
    assert not is_embedding_model(str(text_folder), {"tp": 2})


def test_the_older_switches_keep_their_order():
    settings = {"pooling_mode_lasttoken": True, "pooling_mode_max_tokens": False, "pooling_mode_cls_token": True}
    assert Pooling.from_settings(settings).modes == ("cls", "lasttoken")


@pytest.mark.parametrize(
    ("modules", "transformer", "options", "message"),
    [
        ({"CNN": {}, "Pooling": {}}, {}, {}, "Module 1 .* is CNN"),
        ({"Pooling": {"pooling_mode": "median"}}, {}, {}, "median"),
        ({"Pooling": {}}, {"transformer_task": "fill-mask"}, {}, "transformer_task"),
        ({"Pooling": {}, "Dense": {"in_features": 2, "out_features": 2}}, {}, {}, "neither model.safetensors"),
        ({"Pooling": {}}, {}, {"kv_cache_tokens": 9}, "kv_cache_tokens is for generating text"),
    ],
)
def test_what_is_not_applied_is_refused(tmp_path, modules, transformer, options, message):
    write_pipeline(tmp_path, modules, transformer)
    with pytest.raises(sw.ShardwiseError, match=message):
        Embedder(str(tmp_path), **options)


def test_a_given_tokenizer_that_is_missing_is_not_replaced_by_the_models(tmp_path):
    encoder(tmp_path)
    (empty := tmp_path / "empty").mkdir()
    with pytest.raises(sw.ShardwiseError, match="tokenizer must be"):
        Embedder(str(tmp_path), tp=1, tokenizer=str(empty))


def test_batches_stay_within_the_budget():
    lengths = [1 + index * 37 % 512 for index in range(2048)]
    batches = list(_batches(lengths, may_pad=True))
    assert sorted(index for batch in batches for index in batch) == list(range(2048))
    assert all(len(batch) * lengths[batch[0]] <= BATCH_TOKENS for batch in batches)


def test_a_cancelled_request_stops(piped):
    (cancelled := threading.Event()).set()
    with pytest.raises(sw.ShardwiseError, match="cancelled"):
        piped[0].embed(TEXTS, cancelled=cancelled)


def test_a_model_whose_pooling_is_unknown_offline_is_refused(tmp_path, monkeypatch):
    encoder(tmp_path)
    monkeypatch.setattr("shardwise.checkpoint.source.ModelSource.doubt", lambda *_: " The cache lacks modules.json.")
    with pytest.raises(sw.ShardwiseError, match=r"may have a pooling.*lacks modules"):
        Embedder(str(tmp_path))
