"""A handle is called like its model."""

import copy
import gc
import json
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from transformers import AutoTokenizer, LogitsProcessorList, StoppingCriteriaList, TextIteratorStreamer

import shardwise as sw
from support import custom, zoo
from support.matching import assert_same_calls, assert_same_output
from support.models import PROMPT, assert_close, tiny
from support.processes import all_end

pytestmark = pytest.mark.slow

IDS = torch.tensor([PROMPT])


@pytest.fixture(scope="module")
def whole(text_folder):
    return transformers.AutoModelForCausalLM.from_pretrained(text_folder).requires_grad_(False)


@pytest.fixture(scope="module")
def handle(text_folder):
    with sw.load(text_folder, tp=2) as running:
        yield running


@pytest.fixture(autouse=True)
def usable_afterwards(request):
    yield
    if "handle" in request.fixturenames:
        assert_same_output(request.getfixturevalue("handle")(IDS), request.getfixturevalue("whole")(IDS))


def test_outputs_hidden_states_and_generate(handle, whole):
    assert_same_calls(handle, whole, zoo.inputs_for("text"))
    assert_same_output(handle(IDS, labels=IDS, return_dict=False), whole(IDS, labels=IDS, return_dict=False))
    output = handle(IDS)
    assert not output.logits.requires_grad
    assert output.logits is output["logits"]


def test_what_it_tells_about_itself(handle, whole):
    assert handle.config.hidden_size == 64
    assert [rank.weight_bytes for rank in handle.ranks] == handle.plan.bytes_per_rank
    assert max(handle.plan.bytes_per_rank) < 0.51 * 4 * whole.num_parameters() == 0.51 * 4 * handle.num_parameters()


def test_large_tensors_both_ways(handle, whole):
    vectors = torch.randn(64, 300, 4).permute(2, 1, 0)
    assert_same_output(handle(inputs_embeds=vectors), whole(inputs_embeds=vectors))


@pytest.mark.parametrize("options", [{"do_sample": True, "top_k": 20}, {"num_beams": 3, "num_return_sequences": 2}])
def test_seeded_samples_and_beams(options, handle, whole):
    def twice(model):
        torch.manual_seed(3)
        return [model.generate(IDS, max_new_tokens=12, **options).tolist() for _ in range(2)]

    assert twice(handle) == twice(whole)


def test_a_cache_is_a_reference(handle, whole):
    cache = handle(IDS[:, :9]).past_key_values
    assert_close(handle(IDS[:, 9:], past_key_values=cache).logits, whole(IDS).logits[:, 9:])
    with pytest.raises(sw.ShardwiseError, match="cannot be copied"):
        copy.deepcopy(cache)
    with pytest.raises(sw.ShardwiseError, match="earlier call of this model"):
        handle(IDS[:, 9:], past_key_values=whole(IDS[:, :9]).past_key_values)


def test_a_streamer_in_another_thread(handle, whole, text_folder):
    tokenizer = AutoTokenizer.from_pretrained(text_folder)
    streamer = TextIteratorStreamer(tokenizer, timeout=60)
    threading.Thread(target=handle.generate, args=[IDS], kwargs={"streamer": streamer, "max_new_tokens": 9}).start()
    assert "".join(streamer) == tokenizer.decode(whole.generate(IDS, max_new_tokens=9)[0])


def test_callbacks_run_in_the_caller(handle, whole):
    def run(model):
        seen = []

        def favour(ids, scores):
            seen.append((os.getpid(), ids.shape[1]))
            return scores.index_fill(1, torch.tensor(len(seen)), 99) if len(seen) > 1 else scores

        criteria = StoppingCriteriaList([lambda ids, scores: ids[:, -1] == 4])
        ids = model.generate(IDS, logits_processor=LogitsProcessorList([favour]), stopping_criteria=criteria)
        return ids.tolist(), seen

    assert run(handle) == run(whole)


@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt])
def test_a_callback_that_raises(error, handle, whole):
    def fail(ids, scores):
        raise error

    with pytest.raises(error):
        handle.generate(IDS, logits_processor=LogitsProcessorList([fail]))


def test_ctrl_c_ends_a_long_call(handle, whole):
    threading.Timer(0.5, os.kill, [os.getpid(), signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        handle.generate(IDS, min_new_tokens=10**6, max_new_tokens=10**6)


def test_a_pipeline(handle, whole, text_folder):
    def run(model):
        pipeline = transformers.pipeline("text-generation", model, tokenizer=AutoTokenizer.from_pretrained(text_folder))
        return pipeline("Hello", max_new_tokens=8, do_sample=False)

    assert run(handle) == run(whole)


def test_changed_settings_reach_the_ranks(handle, whole):
    handle.generation_config.max_new_tokens = 3
    assert handle.generate(IDS).shape[1] == len(PROMPT) + 3
    handle.generation_config.max_new_tokens = None


def test_its_parts(handle, whole):
    assert_same_output(handle.model(IDS), whole.model(IDS))
    assert_close(handle.get_input_embeddings()(IDS), whole.get_input_embeddings()(IDS))
    assert_close(handle.model.norm.weight, whole.model.norm.weight)


def test_threads_take_turns(handle, whole):
    prompts = [IDS[:, :length] for length in range(1, 13)]
    with ThreadPoolExecutor(4) as pool:
        for ids, output in zip(prompts, pool.map(handle, prompts), strict=True):
            assert_same_output(output, whole(ids))


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda model: model(IDS, output_attentions=True), "output_attentions"),
        (lambda model: model.generate(IDS, output_attentions=True, return_dict_in_generate=True), "output_attentions"),
        (lambda model: model(torch.tensor([[10**6]])), "1000000 is outside"),
        (lambda model: model(), "raised ValueError"),
        (lambda model: model(threading.Lock()), "cannot be sent"),
        (lambda model: model.model.layers[0].mlp.up_proj(torch.randn(1, 64)), "part of a split region"),
        (lambda model: model.model.layers[:1][0].mlp.down_proj(torch.randn(1, 48)), "part of a split region"),
        (lambda model: model.lm_head.weight, "is split"),
        (lambda model: model.to("cpu"), "needs the module itself"),
        (lambda model: model.state_dict(), "needs the module itself"),
        (lambda model: model.train(), "needs the module itself"),
        (lambda model: setattr(model, "vocab_size", 1), "would not reach"),
    ],
)
def test_refusals(use, message, handle, whole):
    with pytest.raises(sw.ShardwiseError, match=message):
        use(handle)


def test_capture(handle, whole):
    names = ["model.layers.1.self_attn.k_proj", "model.layers.0.mlp.up_proj", "model.layers.1.mlp", "lm_head"]
    names.append("model.layers.0.mlp.act_fn")
    expected = {}
    hooks = [
        whole.get_submodule(name).register_forward_hook(lambda *call, name=name: expected.update({name: call[2]}))
        for name in names
    ]
    states = whole(IDS, output_hidden_states=True).hidden_states
    for hook in hooks:
        hook.remove()
    assert_close(sw.debug.capture(handle, IDS, names=names), expected)
    layers = sw.debug.capture(handle, input_ids=IDS)
    assert list(layers) == ["model.layers.0", "model.layers.1"]
    assert_close(layers["model.layers.0"], states[1])
    with pytest.raises(sw.ShardwiseError, match="nothing named 'layers"):
        sw.debug.capture(handle, IDS, names="layers.*")


@pytest.mark.fresh_processes
@pytest.mark.exhaustive
def test_a_module_in_memory_with_an_edited_plan():
    model, inputs = zoo.build("clip", causal=False).bfloat16(), zoo.inputs_for("text image")
    document = json.loads(sw.plan(model, tp=3).to_json())
    del document["regions"]["text_model.encoder.layers.0.mlp.fc2"]
    handle = sw.parallelize(model, plan=document, dtype="float32")
    assert len(handle.ranks) == 3
    assert 0.8 < handle.plan.sharded_fraction < 1
    assert_same_calls(handle, model.float(), inputs)
    assert_same_output(*(each.get_image_features(inputs["pixel_values"]) for each in (handle, model)))
    pids = [rank.pid for rank in handle.ranks]
    del handle
    gc.collect()
    assert all_end(pids)


@torch.no_grad()
def test_state_settings_and_methods_of_an_own_module():
    model, x = zoo.rerandomised(custom.Stateful()), torch.randn(2, 5, 48)
    with sw.parallelize(model, tp=2) as handle:
        assert handle.plan.sharded_fraction == 1
        assert_close(handle(x), model(x))
        handle.config.divisor = model.config.divisor = 4.0
        assert_close(handle(x), model(x))
        assert handle.calls == 2
        assert_close(handle.encode(x), model.encode(x))
        with pytest.raises(sw.ShardwiseError, match=r"lambda model: model\.soften"):
            handle.soften(x)
        assert sw.debug.capture(handle, x)["between"].shape == (2, 5, 100)


def test_a_wrong_plan_is_refused():
    model = tiny()
    document = json.loads(sw.plan(model, tp=2).to_json())
    document["regions"]["model.layers.0.mlp.down_proj"]["weights"]["model.layers.0.mlp.up_proj.weight"]["style"] = "row"
    with pytest.raises(ValueError, match=r"up_proj\.weight row-parallel"):
        sw.parallelize(model, plan=document)


def test_an_unprobed_leak_is_caught_and_so_is_a_dead_rank():
    x = torch.randn(2, 5, 48)
    with sw.parallelize(custom.Leaky(), tp=2) as handle:
        with pytest.raises(sw.ShardwiseError, match="among example_inputs"):
            handle(x, mean=True)
        os.kill(handle.ranks[1].pid, signal.SIGKILL)
        with pytest.raises(sw.RankFailed, match=r"Rank 1 .*SIGKILL"):
            handle(x)
