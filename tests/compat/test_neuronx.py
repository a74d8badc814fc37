"""Scripts in the manner of transformers-neuronx's guides, with only their imports changed."""

import copy
import gc
from unittest import mock

import psutil
import pytest
import torch
from transformers import AutoConfig, AutoTokenizer, StoppingCriteria, StoppingCriteriaList, TextIteratorStreamer

import shardwise as sw
from shardwise.compat import neuronx
from shardwise.compat.neuronx import (
    GQA,
    BlkSparseAttnConfig,
    ContinuousBatchingConfig,
    GenerationConfig,
    GPT2ForSamplingWithContextBroadcasting,
    HuggingFaceGenerationModelAdapter,
    Layout,
    LlamaForSampling,
    NeuronAutoModelForCausalLM,
    NeuronConfig,
    QuantizationConfig,
    SlidingWindowAttnConfig,
    SparseAttnConfig,
    save_pretrained_split,
)
from support import tokenizers
from support.foreign import save_as_neuronx
from support.models import PROMPT, assert_close, edit_json, greedy, logits_of, saved, tiny
from support.rounding import rounded, with_rounded_linears

SHORT = PROMPT[3:8]
WIDTH = len(PROMPT)
IDS = torch.tensor([PROMPT])
PADDED = torch.tensor([PROMPT, [0] * (WIDTH - len(SHORT)) + SHORT])
STARTS = torch.tensor([0, WIDTH - len(SHORT)], dtype=torch.int32)
MASK = (torch.arange(WIDTH) >= STARTS[:, None]).long()


def started(folder, **options):
    model = NeuronAutoModelForCausalLM.from_pretrained(folder, **options)
    model.to_neuron()
    return model


def next_logits(reference, *prompts):
    return torch.stack([logits_of(reference, prompt)[-1] for prompt in prompts])


def places_in_order(reference, ids, start=WIDTH):
    """For each new token, how many were likelier."""
    logits = logits_of(reference, ids.tolist())[start - 1 : -1]
    return (logits > logits.gather(1, ids[start:, None])).sum(1)


class Collector:
    def __init__(self):
        self.pieces, self.ends = [], 0

    def put(self, tokens):
        self.pieces.append(tokens)

    def end(self):
        self.ends += 1


class Never(StoppingCriteria):
    def __call__(self, input_ids, scores, **kwargs):
        return False


# Criteria are shown probabilities, so with one the caller chooses the tokens.
in_both_places = pytest.mark.parametrize("where", [{}, {"stopping_criteria_list": [Never()]}], ids=["ranks", "caller"])


@pytest.fixture(scope="module")
def reference():
    return tiny(vocab_size=tokenizers.VOCABULARY)


@pytest.fixture(scope="module")
def folder(reference, tmp_path_factory):
    folder = tmp_path_factory.mktemp("split")
    save_pretrained_split(reference, folder)
    tokenizer = tokenizers.byte_level()  # the ranks sample only ids that have a token
    tokenizer.add_tokens([f"<{each}>" for each in range(len(tokenizer), reference.config.vocab_size)])
    tokenizer.save_pretrained(folder)
    # The old tool never read this file, so none of it may show.
    settings = {
        "do_sample": True,
        "min_p": 0.99,
        "repetition_penalty": 5.0,
        "min_new_tokens": 30,
        "stop_strings": ["a"],
        "no_repeat_ngram_size": 1,
        "suppress_tokens": list(range(0, 100, 2)),
    }
    edit_json(folder / "generation_config.json", eos_token_id=greedy(reference, PROMPT, 1), **settings)
    return folder


@pytest.fixture(scope="module")
def model(folder):
    model = LlamaForSampling.from_pretrained(folder, batch_size=2, tp_degree=2, n_positions=96, amp="f32")
    model.to_neuron()
    return model


@in_both_places
def test_a_left_padded_batch(model, reference, where):
    with torch.inference_mode():
        out = model.sample(PADDED, sequence_length=WIDTH + 8, start_ids=STARTS, top_k=1, **where)
    assert torch.equal(out[:, :WIDTH], PADDED)
    assert out[:, WIDTH:].tolist() == [greedy(reference, PROMPT, 8), greedy(reference, SHORT, 8)]


@in_both_places
def test_samples_follow_torchs_seed_and_the_filters(model, reference, where):
    def sample(seed, **options):
        torch.manual_seed(seed)
        return model.sample(IDS.repeat(2, 1), sequence_length=WIDTH + 24, **options, **where)

    out = sample(0)
    assert torch.equal(out, sample(0)) and not torch.equal(out, sample(1)) and not torch.equal(out[0], out[1])
    assert 25 < max(places_in_order(reference, row).max() for row in out) < 50
    assert places_in_order(reference, sample(0, top_k=3)[0]).unique().tolist() == [0, 1, 2]
    assert not places_in_order(reference, sample(0, top_k=None, top_p=1e-4)[0]).any()
    assert not places_in_order(reference, sample(0, temperature=1e-5)[0]).any()


@in_both_places
def test_rows_that_end_are_filled_and_streamed(model, reference, where):
    first, second = greedy(reference, PROMPT, 6), greedy(reference, SHORT, 6)
    eos, streamer = [second[3], first[0]], Collector()
    expected = [first[:1] + [eos[0]] * 3, second[:4]]
    for each in (None, streamer):
        out = model.sample(PADDED, 64, start_ids=STARTS, top_k=1, eos_token_override=eos, streamer=each, **where)
        assert out[:, WIDTH:].tolist() == expected
    assert torch.stack(streamer.pieces).shape == (4, 2, 1) and streamer.ends == 1
    assert torch.cat(streamer.pieces, dim=1).tolist() == expected


@pytest.mark.parametrize("wrong", [{"temperature": 0}, {"do_sample": True}, {"start_ids": STARTS}])
def test_a_refused_sample_ends_its_streamer(model, wrong):
    streamer = Collector()
    with pytest.raises(sw.ShardwiseError):
        model.sample(IDS, 30, streamer=streamer, **wrong)
    assert streamer.ends == 1


def test_transformers_streamer_gets_the_new_text(model, folder, reference):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    ids, streamer = tokenizer("Hello, I'm a model,", return_tensors="pt").input_ids, TextIteratorStreamer(tokenizer)
    model.sample(ids, sequence_length=ids.shape[1] + 6, start_ids=None, top_k=1, streamer=streamer)
    assert "".join(streamer) == tokenizer.decode(greedy(reference, ids[0].tolist(), 6))


def test_stopping_criteria_and_repeated_ngrams(model, reference):
    class LongEnough(StoppingCriteria):
        def __call__(self, input_ids, scores, **kwargs):
            assert_close(scores.sum(1), torch.ones(1))
            return input_ids.shape[1] == WIDTH + 3

    out = model.sample(IDS, 64, top_k=1, stopping_criteria_list=StoppingCriteriaList([Never(), LongEnough()]))
    assert out[0].tolist() == PROMPT + greedy(reference, PROMPT, 3)
    expected = reference.generate(IDS, max_length=48, no_repeat_ngram_size=1)
    assert expected[0, WIDTH:].tolist() != greedy(reference, PROMPT, 48 - WIDTH)
    assert torch.equal(model.sample(IDS, 48, top_k=1, no_repeat_ngram_size=1), expected)


def test_a_loop_of_ones_own(model, reference):
    assert_close(model(PADDED, None, STARTS), next_logits(reference, PROMPT, SHORT))
    step = model(torch.tensor([[7], [9]]), torch.tensor([WIDTH], dtype=torch.int32), STARTS)
    assert_close(step, next_logits(reference, [*PROMPT, 7], [*SHORT, 9]))
    back = model(torch.tensor([[1, 2], [3, 4]]), torch.arange(WIDTH - 1, WIDTH + 1), STARTS)
    assert_close(back, next_logits(reference, [*PROMPT[:-1], 1, 2], [*SHORT[:-1], 3, 4]))


def test_sample_and_forward_go_on_from_each_other(model, reference):
    expected = greedy(reference, PROMPT, 4)
    model(IDS[:, :-1])
    out = model.sample(IDS[:, -1:], WIDTH + 4, torch.tensor([WIDTH - 1]), top_k=1)
    assert out.tolist() == [[PROMPT[-1], *expected]]
    assert_close(model(out[:, -1:], torch.tensor([WIDTH + 3])), next_logits(reference, PROMPT + expected))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: model(IDS[:, :1], torch.tensor([WIDTH + 1])), f"has only {WIDTH} tokens"),
        (lambda model: model(PADDED[:, :1], torch.tensor([WIDTH])), "sequence 1 has only 0"),
        (lambda model: model(IDS[:, :2], torch.tensor([0, 2])), "count up by one"),
        (lambda model: model(IDS, None, STARTS), r"start_ids .* \[rows\] = \[1\]"),
        (lambda model: model(IDS, None, torch.tensor([WIDTH])), "which ends at"),
        (lambda model: model(PROMPT), "input_ids must be a tensor"),
        (lambda model: model(IDS + 1000), "vocabulary"),
        (lambda model: model.sample(IDS, 97), "raise n_positions"),
        (lambda model: model.sample(IDS, 30, top_k=0), "top_k"),
        (lambda model: model.sample(IDS, 30, temprature=0.5), "Use 'temperature'"),
        (lambda model: model.update_generation_config(GenerationConfig()), "on_device_generation"),
    ],
)
def test_a_wrong_call_is_refused_and_changes_nothing(model, reference, call, message):
    model(PADDED)
    model(IDS)
    with pytest.raises(sw.ShardwiseError, match=message):
        call(model)
    assert_close(model(torch.tensor([[5]]), torch.tensor([WIDTH])), next_logits(reference, [*PROMPT, 5]))


@pytest.mark.parametrize("options", [{}, {"do_sample": True, "temperature": 0.7}, {"num_beams": 2}])
def test_the_generation_adapter(model, folder, reference, options):
    adapter = HuggingFaceGenerationModelAdapter(AutoConfig.from_pretrained(folder), model)
    adapter.reset_generation()
    outputs = []
    for each in (adapter, reference):
        torch.manual_seed(0)
        with torch.inference_mode():
            outputs.append(each.generate(input_ids=PADDED, attention_mask=MASK, max_length=WIDTH + 6, **options))
    assert torch.equal(*outputs)
    assert_close(adapter(IDS, None, return_dict=True).logits, next_logits(reference, PROMPT)[:, None])


def test_the_adapter_follows_its_config_until_its_generation_config_is_changed(model, folder, reference):
    adapter = HuggingFaceGenerationModelAdapter(AutoConfig.from_pretrained(folder), model)
    adapter.config.eos_token_id = greedy(reference, PROMPT, 1)[0]
    assert adapter.generate(IDS, max_new_tokens=3).shape[1] == WIDTH + 1
    adapter.generation_config.eos_token_id = None
    assert adapter.generate(IDS, max_new_tokens=3).shape[1] == WIDTH + 3


def test_generation_on_the_device(folder, reference, caplog):
    config = GenerationConfig(max_length=64, dynamic=True, per_batch_line=True, do_sample=True, top_k=[1, 1])
    model = started(folder, batch_size=2, n_positions=64, neuron_config=NeuronConfig(on_device_generation=config))
    ids, expected = IDS.repeat(2, 1), greedy(reference, PROMPT, 24)
    assert model.sample(ids, sequence_length=WIDTH + 24, top_k=10)[:, WIDTH:].tolist() == [expected] * 2
    assert "options of sample" in caplog.text
    assert model(ids).tolist() == [expected[:1]] * 2

    def places(**changes):
        vars(config).update(changes)
        model.update_generation_config(config)
        torch.manual_seed(0)
        return [places_in_order(reference, row).unique().tolist() for row in model.sample(ids, WIDTH + 24)]

    assert places(top_k=[1, 20], global_top_k=3) == [[0], [0, 1, 2]]
    assert places(temperature=None) == [[0], [0, 1, 2]]
    assert places(top_k=20, top_p=[1e-4, 1e-4], top_p_min_tokens=[2, 1]) == [[0, 1], [0]]
    model.update_generation_config(GenerationConfig(eos_token_id=expected[0]))
    assert model.sample(ids, 64)[:, WIDTH:].tolist() == [expected[:1]] * 2
    with pytest.raises(sw.ShardwiseError, match="Leave out on_device_generation"):
        HuggingFaceGenerationModelAdapter(model.config, model)


def test_continuous_batching(folder, reference):
    config = NeuronConfig(continuous_batching=ContinuousBatchingConfig(batch_size_for_shared_caches=3))
    model = started(folder, batch_size=3, n_positions=[32, 64], context_length_estimate=[32], neuron_config=config)
    padding = [0] * (WIDTH - len(SHORT))
    positions = torch.tensor([[*range(WIDTH)], [*range(len(SHORT)), *padding]])
    logits = model(torch.tensor([PROMPT, SHORT + padding]), cache_ids=positions, start_ids=torch.tensor([2, 0]))
    assert_close(logits, next_logits(reference, PROMPT, SHORT))

    logits = model(torch.tensor([[7], [9]]), torch.tensor([[len(SHORT)], [WIDTH]]), torch.tensor([0, 2]))
    assert_close(logits, next_logits(reference, [*SHORT, 7], [*PROMPT, 9]))

    model(torch.tensor([[4, 5, 6]]), torch.tensor([[0, 1, 2]]), torch.tensor([0]))  # takes a finished one's slot
    logits = model(torch.tensor([[1], [8]]), torch.tensor([[WIDTH + 1], [3]]), torch.tensor([[2], [0]]))
    assert_close(logits, next_logits(reference, [*PROMPT, 9, 1], [4, 5, 6, 8]))
    with pytest.raises(sw.ShardwiseError, match="a slot of its own"):
        model(PADDED, None, torch.tensor([1, 1]))
    out = model.sample(torch.tensor([SHORT + padding]), WIDTH + 2, cache_ids=positions[1:], top_k=1)
    assert out.tolist() == [SHORT + padding + greedy(reference, SHORT, 2)]


def test_int8_and_a_reload_at_another_degree(folder, reference, tmp_path, caplog):
    config = NeuronConfig(quant=QuantizationConfig(quant_dtype="s8", dequant_dtype="f32"))
    expected = with_rounded_linears(reference)
    table = expected.get_input_embeddings().weight
    table.data = rounded(table.data)
    first = started(folder, tp_degree=1, neuron_config=config)
    assert_close(first(IDS), next_logits(expected, PROMPT))
    first.save(tmp_path / "artifacts", sharded_weights=True)
    with pytest.raises(sw.ShardwiseError, match="own folder"):
        first.save(folder)
    assert_close(started(tmp_path / "artifacts", tp_degree=2)(IDS), next_logits(expected, PROMPT))

    # Programs that were saved for one checkpoint served any other of its shape.
    tuned = tiny(seed=1, vocab_size=tokenizers.VOCABULARY)
    again = LlamaForSampling.from_pretrained(saved(tuned, tmp_path / "tuned"), tp_degree=3)
    again.load(tmp_path / "artifacts")
    again.to_neuron()
    assert_close(again(IDS), next_logits(tuned, PROMPT))
    assert "the weights are those given to from_pretrained" in caplog.text
    with pytest.raises(sw.ShardwiseError, match="does not exist"):
        again.load(tmp_path / "missing")


def test_a_split_save_replaces_no_files_of_others(llama, tmp_path):
    (tmp_path / "config.json").write_text("mine")
    with pytest.raises(sw.ShardwiseError, match="not overwritten"):
        save_pretrained_split(llama, tmp_path)
    assert (tmp_path / "config.json").read_text() == "mine"


@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("bloom", "BloomForSampling"),
        ("gptj", "GPTJForSampling"),
        ("gpt_neox", "GPTNeoXForSampling"),
        ("opt", "OPTForSampling"),
        ("mistral", "MistralForSampling"),
        ("mixtral", "MixtralForSampling"),
    ],
)
def test_each_family_treats_the_end_as_it_did(family, name, tmp_path):
    reference = tiny(family)
    reference.config.eos_token_id = eos = greedy(reference, SHORT, 1)[0]
    save_pretrained_split(reference, tmp_path)
    model = started(tmp_path, tp_degree=1)
    assert type(model) is getattr(neuronx, name)
    ending = {"eos_token_id": eos} if family in ("mistral", "mixtral") else {"suppress_tokens": [eos]}
    expected = reference.generate(PADDED, attention_mask=MASK, max_length=WIDTH + 4, pad_token_id=eos, **ending)
    assert torch.equal(model.sample(PADDED, WIDTH + 4, STARTS, 1), expected)


def test_gpt2_fills_its_batch_from_an_old_split_folder(tmp_path):
    reference = tiny("gpt2", eos_token_id=3)
    folder = save_as_neuronx(reference, tmp_path)
    model = GPT2ForSamplingWithContextBroadcasting.from_pretrained(folder, prompt_batch_size=2, batch_size=4)
    model.to_neuron()
    out, scores = model.sample(PADDED, sequence_length=WIDTH + 5, start_ids=STARTS, output_scores=True)
    assert torch.equal(out[:, :WIDTH], PADDED[[0, 0, 1, 1]]) and out.shape == (4, WIDTH + 5) and len(scores) == 5
    expected = next_logits(reference, PROMPT, PROMPT, SHORT, SHORT)
    expected[:, 3] = -torch.inf
    assert_close(scores[0], expected)


@pytest.mark.parametrize(
    ("sparse", "sees"),
    [
        (SparseAttnConfig("window", True, SlidingWindowAttnConfig(4)), lambda token, key: token - key <= 4),
        (
            SparseAttnConfig("blk_sparse", True, BlkSparseAttnConfig(2, num_global_blks=1, num_local_blks=5)),
            lambda token, key: (token // 2 - key // 2 <= 2) | (key < 2),
        ),
    ],
)
def test_sparse_attention_with_all_logits(llama, llama_folder, sparse, sees):
    model = started(llama_folder, tp_degree=1, neuron_config=NeuronConfig(sparse_attn=sparse, output_all_logits=True))
    token, key = torch.arange(WIDTH)[:, None], torch.arange(WIDTH)
    mask = torch.where(sees(token, key) & (key <= token), 0, -torch.inf)[None, None]
    logits = model(PADDED, None, STARTS)
    with torch.no_grad():
        assert_close(logits[:1], llama(IDS, attention_mask=mask).logits)
    assert not logits[1, : STARTS[1]].any()
    assert_close(logits[1, STARTS[1] :], logits_of(llama, SHORT))


def test_tuning_gives_one_notice_and_the_ranks_end_with_the_model(llama, llama_folder, caplog):
    config = NeuronConfig(
        group_query_attention=GQA.REPLICATED_HEADS, attention_layout=Layout.BSH, cast_logits_dtype="bfloat16"
    )
    model = LlamaForSampling.from_pretrained(llama_folder, amp="bf16", unroll=1, neuron_config=config, devices="cpu")
    with pytest.raises(sw.ShardwiseError, match="to_neuron"):
        model(IDS)
    model.to_neuron()
    [message] = [record.message for record in caplog.records if record.name == "shardwise"]
    assert message.endswith("unroll, attention_layout, group_query_attention.")
    assert_close(model(IDS), next_logits(copy.deepcopy(llama).bfloat16(), PROMPT), 0.05)
    pids = [rank.pid for rank in model.running.llm.ranks]
    del model
    gc.collect()
    assert len(pids) == 2 and not any(map(psutil.pid_exists, pids))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tp_degre": 2}, "Use 'tp_degree'"),
        ({"amp": "f16-u8-f32"}, "QuantizationConfig"),
        ({"amp": "float16"}, "'f32', 'f16', 'bf16'"),
        ({"n_positions": [128, 0]}, "n_positions"),
        ({"prefixed_length": 8}, "whole prompts"),
        ({"neuron_config": {"fuse_qkv": True}}, "must be a NeuronConfig"),
        ({"neuron_config": NeuronConfig(log_softmax_scores=True)}, "log_softmax_scores"),
        ({"neuron_config": NeuronConfig(group_query_attention="heads")}, "shard-over-heads"),
        ({"neuron_config": NeuronConfig(quant=QuantizationConfig(quantize_attn=False))}, "quantize_attn"),
        ({"neuron_config": NeuronConfig(on_device_generation=GenerationConfig(deterministic=True))}, "manual_seed"),
        ({"neuron_config": NeuronConfig(sparse_attn=SparseAttnConfig("custom"))}, "Custom masks"),
    ],
)
def test_options_that_cannot_be_honoured_are_refused(llama_folder, options, message):
    with pytest.raises(sw.ShardwiseError, match=message):
        LlamaForSampling.from_pretrained(llama_folder, **options)


def test_other_settings_and_models_are_refused(llama_folder, tmp_path):
    with pytest.raises(sw.ShardwiseError, match="Use 'fuse_qkv'"):
        NeuronConfig(fused_qkv=True)
    with pytest.raises(sw.ShardwiseError, match="is a llama model"):
        neuronx.OPTForSampling.from_pretrained(llama_folder)
    AutoConfig.for_model("qwen2").save_pretrained(tmp_path)
    with pytest.raises(sw.ShardwiseError, match=r"sw\.LLM"):
        NeuronAutoModelForCausalLM.from_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("sizes", "buckets"),
    [
        ({"n_positions": 64, "context_length_estimate": 0}, {"batch": [1]}),
        (
            {"n_positions": [64, 32], "context_length_estimate": 16, "batch_size": [1, 4]},
            {"context": [32, 64], "prompt": [16], "batch": [1, 4]},
        ),
    ],
)
def test_sizes_become_buckets_on_xla_devices(llama_folder, sizes, buckets, caplog):
    model = LlamaForSampling.from_pretrained(llama_folder, devices="xla", **sizes)
    with mock.patch("shardwise.compat.neuronx.model.LLM") as llm:  # compiling takes many seconds
        model.to_neuron()
    given = llm.call_args.kwargs
    assert (given["devices"], given["max_context"], given["buckets"], given["warmup"]) == ("xla", 64, buckets, True)
    assert not caplog.text
