"""Buckets, compiling ahead, the cache on disk, and what the programs are made of."""

import random
import re

import jax
import numpy as np
import pytest
import torch

import shardwise as sw
from shardwise.backends.interface import Capacity, Chunk
from shardwise.backends.reference.activations import FUNCTIONS
from shardwise.backends.xla import activations, discovery
from shardwise.backends.xla.batch import runs_of
from shardwise.backends.xla.settings import MOST_GATHERED, MOST_SCORES, Buckets
from support.models import PROMPT, edit_json, greedy, saved, tiny
from support.xla import assert_listed_operations, on_xla

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def warmed(tmp_path_factory):
    """JAX stores whatever it compiles, so its folder shows every compilation."""
    folder, model = tmp_path_factory.mktemp("warmed"), tiny("mixtral", num_hidden_layers=1)
    buckets = {"context": [32, 80], "prompt": [8, 32], "batch": [1, 6]}
    options = on_xla(2, **buckets) | {"max_context": 80, "dump_programs": folder / "text", "warmup": True, "timeout": 1}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JAX_COMPILATION_CACHE_DIR", str(folder / "cache"))
        llm = sw.LLM(saved(model, folder / "model"), **options)
    with llm:
        yield llm, model, folder, options


def files_of(folder):
    return {path.name: path.stat().st_mtime_ns for path in folder.iterdir()}


@pytest.mark.exhaustive
def test_200_requests_of_mixed_lengths_compile_nothing_after_warm_up(warmed):
    llm, model, folder, _ = warmed
    before, generator = (files_of(folder / "cache"), files_of(folder / "text")), random.Random(0)
    assert len(before[0]) >= len(before[1]) == 15
    prompts = [generator.choices(range(101), k=generator.randint(1, 70)) for _ in range(200)]
    others = [{}, {"temperature": 1.0}, {"temperature": 1.0, "top_p": 0.5}, {"min_tokens": 1}, {"prompt_logprobs": 1}]
    params = [sw.SamplingParams(max_tokens=generator.randint(1, 10), **others[index % 5]) for index in range(200)]
    outs = llm.generate(prompts, params)
    llm.generate(PROMPT, num_beams=2, max_tokens=3)
    assert (files_of(folder / "cache"), files_of(folder / "text")) == before
    for prompt, out in list(zip(prompts, outs, strict=True))[::20]:
        assert out.token_ids == greedy(model, prompt, len(out.token_ids))


def test_a_second_start_finds_every_program_on_disk(warmed, monkeypatch):
    _, model, folder, options = warmed
    before = files_of(folder / "cache")
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", str(folder / "cache"))
    with sw.LLM(folder / "model", **options | {"dump_programs": None}) as llm:
        assert llm.generate(PROMPT, max_tokens=4)[0].token_ids == greedy(model, PROMPT, 4)
    assert files_of(folder / "cache") == before


def test_programs_have_static_shapes_the_listed_operations_and_donated_caches(warmed):
    texts = {path.stem: path.read_text() for path in (warmed[2] / "text").iterdir()}
    assert "stablehlo.all_reduce" in texts["decode-1-context-32"]
    assert_listed_operations(*texts.values())
    assert re.search(
        r"%arg0: tensor<[0-9x]+x16x16xf32> \{[^%]*(aliasing_output|buffer_donor)", texts["decode-1-context-32"]
    )


def test_every_activation():
    assert activations.FUNCTIONS.keys() == FUNCTIONS.keys() - {"clamped_swiglu"}  # gpt-oss's, which XLA declines
    x, parameters = (
        torch.linspace(-12, 12, 97),
        {"xielu": (0.3, 0.1, 0.5, -1e-6), "soft_cap": (3.0,), "leaky_relu": (0.2,)},
    )
    for name, function in activations.FUNCTIONS.items():
        given = parameters.get(name, ())
        ours = jax.jit(function, static_argnums=range(1, 1 + len(given))).lower(x.numpy(), *given)
        np.testing.assert_allclose(ours.compile()(x.numpy()), FUNCTIONS[name](x, *given), 1e-5, 1e-5, err_msg=name)
        assert_listed_operations(ours.as_text())


@pytest.mark.parametrize("seed", range(20))
def test_any_step_runs_each_token_once_in_order_and_in_shapes_that_warm_up_compiles(seed):
    generator = random.Random(seed)
    context = generator.choice([2, 50, 1000, 200_000])
    capacity = Capacity(512, 128, 20_000, context=context)
    sizes = {
        name: generator.sample(range(1, 700), 2) for name in ("context", "prompt", "batch") if generator.random() < 0.5
    }
    buckets, chunks = Buckets(sizes, capacity), []
    for _ in range(12):
        start = generator.randrange(context)
        count = min(context - start, generator.choice([1, 1, 5, 200]))
        chunks.append(Chunk([7] * count, start, [list(range(context // 16 + 1))], generator.choice([0, 1, count])))
    runs = list(runs_of(chunks, buckets, capacity))
    positions = [position for run in runs for position in run.table[run.shape[0] * run.shape[1] :][: run.tokens]]
    assert positions == [position for chunk in chunks for position in chunk.positions()]
    assert [row for run in runs for row in run.outputs if row >= 0] == list(range(sum(c.outputs for c in chunks)))
    for sequences, tokens, size in (run.shape for run in runs):
        assert size in buckets.contexts
        assert (sequences, tokens) in [(n, 1) for n in buckets.batches(size)] + [(1, n) for n in buckets.prompts(size)]
        assert sequences * size <= max(MOST_GATHERED, size) and tokens * size <= MOST_SCORES


def test_default_buckets_are_powers_of_two_up_to_the_limits():
    buckets = Buckets({}, Capacity(512, 128, 4096, context=1000))
    assert (buckets.contexts, buckets.prompts(128)) == ([128, 256, 512, 1008], [16, 32, 64, 128])
    assert buckets.batches(1008) == [1, 2, 4, 8, 16, 32, 64]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pp": 2}, "pp cannot be used here: one process"),
        ({"dp": 2, "threads": 1}, "dp and threads cannot"),
        ({"expert_parallel": True}, "expert_parallel cannot"),
        ({"cache_split": "positions"}, "positions"),
        ({"backend": "cpu"}, 'backend="cpu" cannot run on xla:0'),
        ({"devices": "cpu", "backend": "xla"}, 'backend="xla" cannot run on cpu'),
        ({"devices": ["xla:0", "xla:0"]}, "each XLA device once"),
        ({"devices": ["xla:0", "cpu"]}, "each XLA device once"),
        ({"devices": "xla:1", "tp": 2}, "2 ranks cannot share xla:1"),
        ({"devices": "cpu", "buckets": {"batch": [1]}}, 'buckets cannot be used here: only devices="xla"'),
        ({"buckets": [128]}, "dict of lists"),
        ({"buckets": {"contexts": [128]}}, "context"),
        ({"buckets": {"batch": [0]}}, "Each batch bucket"),
        ({"dump_programs": __file__}, "dump_programs cannot be"),
    ],
)
def test_what_xla_cannot_do_is_refused(options, message, llama_folder):
    with pytest.raises(sw.ShardwiseError, match=message):
        sw.LLM(llama_folder, **{"devices": "xla"} | options)


def test_other_families_and_training_are_refused(tmp_path):
    edit_json(saved(tiny(), tmp_path) / "config.json", model_type="olmo")
    with pytest.raises(sw.ShardwiseError, match="needs an optimized model family: olmo"):
        sw.LLM(tmp_path, devices="xla")
    with pytest.raises(sw.ShardwiseError, match="Training"):
        sw.launch(print, ranks=2, devices="xla")


def test_the_users_count_of_host_devices_holds(llama_folder, monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", "--xla_force_host_platform_device_count=2")
    monkeypatch.setattr(discovery, "survey", discovery.survey.__wrapped__)
    with pytest.raises(sw.ShardwiseError, match="needs 3 XLA devices, and JAX has 2"):
        sw.LLM(llama_folder, devices="xla", tp=3)
    with sw.LLM(llama_folder, devices="xla") as llm:
        assert len(llm.ranks) == 2
