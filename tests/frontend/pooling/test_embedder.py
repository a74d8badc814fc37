import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

import shardwise as sw
from shardwise.config import Options
from shardwise.frontend.convert import convert_model
from shardwise.frontend.pooling.call_options import CallOptions
from shardwise.frontend.pooling.embedder import Embedder
from shardwise.frontend.pooling.layers import Pooling
from shardwise.frontend.pooling.runner import batches
from shardwise.frontend.pooling.sentence_files import read_pipeline
from shardwise.frontend.tasks import task_of
from shardwise.planning.sources import adapted_source
from support import tokenizers
from support.models import assert_close
from support.pooling import encoder, write_pipeline

pytestmark = pytest.mark.slow

TEXTS = ["Hi", "A longer TEXT than the others", "In between, é", "abc"]
MODES = ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
DENSE = {"linear.weight": torch.linspace(-1, 1, 12 * 192).sin().view(12, 192) / 9, "linear.bias": torch.ones(12) / 5}


def states_of(model, text):
    return model(torch.tensor([tokenizers.byte_level().encode(text)]))[0][0]


def vectors_of(results):
    return torch.tensor([each.embedding for each in results])


@pytest.fixture(scope="module")
def piped(tmp_path_factory):
    model = encoder(folder := tmp_path_factory.mktemp("encoder"))
    modules = {
        "Pooling": {"pooling_mode": MODES, "include_prompt": False},
        "Dense": {"in_features": 192, "out_features": 12, "activation_function": "torch.nn.modules.activation.Tanh"},
        "Normalize": {},
    }
    general = {"prompts": {"query": "q: ", "document": "", "passage": "p: "}, "default_prompt_name": "query"}
    write_pipeline(folder, modules, {"max_seq_length": 40, "document_length": 30, "do_lower_case": True}, general)
    save_file(DENSE, folder / "Dense" / "model.safetensors")
    with sw.LLM(folder, tp=2) as embedder:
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
        for results in threads.map(embedder.embed, [TEXTS] * 4):
            assert_close(vectors_of(results), torch.nn.functional.normalize(torch.stack(expected)))
            assert [len(each.prompt_token_ids) for each in results] == [4 + len(text.encode()) for text in TEXTS]
    shortened = vectors_of(embedder.embed(TEXTS, dimensions=5))
    assert_close(shortened, torch.nn.functional.normalize(torch.stack(expected)[:, :5]))


@pytest.mark.parametrize(
    ("options", "read"),
    [
        ({}, "q: " + "a" * 36),
        ({"input_type": "search_document"}, "p: " + "a" * 26),
        ({"prompt_name": "document"}, "a" * 39),
        ({"instruction": "z", "truncate_prompt_tokens": 5}, "zaaa"),
        ({"truncate_prompt_tokens": -1}, "q: " + "a" * 36),
    ],
)
def test_prompts_are_chosen_and_a_long_text_says_that_it_was_cut(piped, options, read):
    embedder = piped[0]
    long, short = embedder.embed(["a" * 100_000, "a"], **options)
    assert (long.truncated, short.truncated) == (True, False)
    assert long.prompt_token_ids == embedder.tokenizer.encode(read)


def test_an_embedder_scores_by_similarity_with_each_sides_prompt(piped):
    embedder = piped[0]
    query, documents = embedder.embed("Hi", prompt_name="query"), embedder.embed(TEXTS, input_type="document")
    expected = vectors_of(documents) @ vectors_of(query)[0]
    assert_close(torch.tensor([each.score for each in embedder.score("Hi", TEXTS)]), expected)
    assert [each.index for each in embedder.rerank("Hi", TEXTS, 2)] == expected.topk(2).indices.tolist()
    assert embedder.rerank("Hi", []) == embedder.embed([]) == []


@pytest.mark.parametrize(
    ("inputs", "options", "message"),
    [
        (["a", ""], {}, "index 1 is empty"),
        ([[]], {}, "is empty"),
        ([None], {}, "must be a string or a list of ids"),
        (["a" * 37], {"truncate": False}, "more than the 40 tokens"),
        ([[0] * 41], {"truncate": False}, "more than the 40 tokens"),
        ([[5, tokenizers.VOCABULARY]], {}, "outside the vocabulary"),
        ([[5, 6]], {}, "check_embedding_ctx_length"),
        (["a"], {"dimensions": 13}, "dimensions must be an integer from 1 to 12"),
        (["a"], {"prompt_name": "title"}, "Its prompts are 'query'"),
        (["a"], {"input_type": "image"}, "input_type must be one of"),
        (["a"], {"truncate_prompt_tokens": 1}, "leaves no room"),
        (["a"], {"truncate_prompt_tokens": 4}, "no tokens after the model's prompt"),
        (["a"], {"max_tokens": 1}, "Unknown option"),
    ],
)
def test_bad_inputs_are_refused(piped, inputs, options, message):
    with pytest.raises(ValueError, match=message):
        piped[0].embed(inputs, **options)


def test_a_model_does_only_its_own_task(piped, text_llm):
    with pytest.raises(ValueError, match='task is "embed"'):
        piped[0].generate("Hi")
    with pytest.raises(ValueError, match="cannot classify"):
        piped[0].classify("Hi")
    with pytest.raises(ValueError, match='task="embed"'):
        text_llm.embed("Hi")


@pytest.mark.exhaustive
@pytest.mark.parametrize("saved_as", ["no files", "text", "message"])
def test_a_qwen3_embedder_reads_its_last_token(tmp_path, saved_as):
    model = encoder(tmp_path, "qwen3", AutoModelForCausalLM, num_key_value_heads=2, head_dim=8).model
    call = {"method": "forward", "method_output_name": "last_hidden_state"}
    if saved_as != "no files":  # as sentence-transformers 6 writes them
        settings = {"transformer_task": "feature-extraction", "module_output_name": "token_embeddings"}
        settings["modality_config"] = {"text": call} | {saved_as: call | {"format": "flat"}}
        write_pipeline(tmp_path, {"Pooling": {"pooling_mode": "lasttoken"}}, settings)
    expected = [states_of(model, "[user]" * (saved_as == "message") + text)[-1] for text in TEXTS]
    with sw.LLM(tmp_path, tp=2, task="embed" if saved_as == "no files" else "auto") as embedder:
        assert_close(vectors_of(embedder.embed(TEXTS)), torch.stack(expected))


@pytest.mark.parametrize(("family", "context"), [("roberta", 62), ("fnet", 64)])  # FNet mixes padding in
def test_a_plain_encoder_is_mean_pooled_and_an_idle_death_shows(tmp_path, family, context):
    model = encoder(tmp_path, family)
    with sw.LLM(tmp_path, tp=1) as embedder:
        assert embedder.max_context == context
        expected = torch.stack([states_of(model, text).mean(0) for text in TEXTS])
        assert_close(vectors_of(embedder.embed(TEXTS)), expected)
        assert embedder.embed([0] + [5] * 99 + [1])[0].prompt_token_ids == [0] + [5] * (context - 2) + [1]
        os.kill(embedder.ranks[0].pid, signal.SIGKILL)
        with pytest.raises(sw.RankFailed):
            for _ in range(1000):
                embedder._model.check_open()
                time.sleep(0.01)


@pytest.mark.parametrize("family", ["bert", pytest.param("qwen3", marks=pytest.mark.exhaustive)])
def test_a_converted_or_saved_embedder_keeps_its_pooling(tmp_path, family):
    settings = {"kind": AutoModelForCausalLM, "num_key_value_heads": 2, "head_dim": 8} if family == "qwen3" else {}
    encoder(source := tmp_path / "source", family, **settings)
    modules = {"Pooling": {"pooling_mode": "cls"}, "Dense": {"in_features": 32, "out_features": 4, "bias": False}}
    write_pipeline(source, modules, {"max_seq_length": 40}, {"prompts": {"query": "q: "}})
    save_file({"linear.weight": torch.randn(4, 32)}, source / "Dense" / "model.safetensors")
    convert_model(str(source), str(tmp_path / "converted"), None, Options())
    with sw.load(source, tp=1) as model:
        model.save(tmp_path / "saved")
    with sw.load(source, tp=1, model_class="AutoModelForSequenceClassification") as model:
        model.save(tmp_path / "classifier")
    trained = tmp_path / "trained"  # twice, since a save replaces the one before
    sw.launch(lambda: [sw.train.save_pretrained(sw.load(source, mesh=sw.Mesh()), trained) for _ in range(2)], ranks=1)
    original = read_pipeline(adapted_source(source, Options()))
    for name in ("converted", "saved", "trained"):
        folder = adapted_source(tmp_path / name, Options())
        assert task_of(folder, Options()) == "embed"
        copied = read_pipeline(folder)
        assert (copied.pooling.modes, copied.max_tokens, copied.prompts) == (("cls",), 40, {"query": "q: "})
        assert_close(copied.head.state_dict(), original.head.state_dict(), 0)
    assert task_of(adapted_source(tmp_path / "classifier", Options()), Options()) == "classify"


def test_a_language_model_is_no_embedding_model(text_folder):
    assert task_of(adapted_source(text_folder, Options()), Options()) == "generate"


def test_the_older_switches_keep_their_order():
    settings = {"pooling_mode_lasttoken": True, "pooling_mode_max_tokens": False, "pooling_mode_cls_token": True}
    assert Pooling.from_settings(settings).modes == ("cls", "lasttoken")


@pytest.mark.parametrize(
    ("modules", "transformer", "options", "message"),
    [
        ({"CNN": {}, "Pooling": {}}, {}, {}, "Module 1 .* is CNN"),
        ({"Pooling": {"pooling_mode": "median"}}, {}, {}, "median"),
        ({"Pooling": {}}, {"transformer_task": "fill-mask"}, {}, "transformer_task"),
        ({"Pooling": {}}, {"modality_config": {"text": {"method": "get_text_features"}}}, {}, "get_text_features"),
        ({"Pooling": {}}, {"processing_kwargs": {"text": {"max_length": 9}}}, {}, "max_length"),
        ({"Pooling": {}, "Normalize": {"module_input_name": "token_embeddings"}}, {}, {}, "module_input_name"),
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
    found = list(batches(lengths, may_pad=True, tokens=4096))
    assert sorted(index for batch in found for index in batch) == list(range(2048))
    assert all(len(batch) * lengths[batch[0]] <= 4096 for batch in found)


def test_a_cancelled_request_stops(piped):
    (cancelled := threading.Event()).set()
    with pytest.raises(sw.ShardwiseError, match="cancelled"):
        piped[0]._model.embed(TEXTS, CallOptions(cancelled=cancelled))


def test_a_long_instruction_is_not_copied_for_all_inputs_at_once_nor_after_a_cancel(piped, monkeypatch):
    embedder, cancelled, rows = piped[0]._model, threading.Event(), []
    plain = embedder._reader._plain

    def reading(chunk, how):
        rows.extend(chunk)
        cancelled.set()
        return plain(chunk, how)

    monkeypatch.setattr(embedder._reader, "_plain", reading)
    with pytest.raises(sw.ShardwiseError, match="cancelled"):
        embedder.embed(TEXTS, CallOptions(instruction="a" * 2**19, cancelled=cancelled))
    assert rows == [(TEXTS[0],)]


def test_a_model_whose_pooling_is_unknown_offline_is_refused(tmp_path, monkeypatch):
    encoder(tmp_path)
    monkeypatch.setattr("shardwise.checkpoint.source.ModelSource.doubt", lambda *_: " The cache lacks modules.json.")
    with pytest.raises(sw.ShardwiseError, match=r"may have a pooling.*lacks modules"):
        Embedder(str(tmp_path))
