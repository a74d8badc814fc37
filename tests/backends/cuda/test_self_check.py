"""The trials pass on right kernels for any model, and fail on each wrong one."""

import numpy as np
import pytest
import torch

from shardwise.backends.cuda import matrices, tiles
from shardwise.backends.cuda.adapters import Adapters
from shardwise.backends.cuda.operations import CudaOperations
from shardwise.backends.cuda.sampler import DeviceSampler
from shardwise.backends.cuda.self_check import comparison
from shardwise.backends.cuda.self_check.cases import cases_of_decoder, cases_of_matrices, distinct
from shardwise.backends.cuda.self_check.recording_backend import RecordingBackend
from shardwise.backends.interface import Activation, Capacity, Projection
from shardwise.backends.worker import MatrixUse
from shardwise.config import Options
from shardwise.distributed.collectives.communicator import Alone
from shardwise.engine.model_shard import load_shards
from shardwise.frontend.engine_launcher import _lay_out_checkpoint
from shardwise.host import Host
from shardwise.planning.model_config import ModelConfig
from shardwise.tensors.dtypes import MODEL_DTYPES
from support.adapters import trained
from support.backends import held
from support.cuda import DEVICE, gpu_of, on_ranks
from support.eagle import Eagle, Eagle3
from support.gpu_faults import FEW_STEPS
from support.models import SIZES, saved, tiny
from support.quantized import KINDS, random_matrix

pytestmark = [pytest.mark.slow, pytest.mark.gpu]
LAYOUTS = {
    "float32": {},
    "bfloat16": {"dtype": "bfloat16"},
    "float16_int4_fp8": {"dtype": "float16", "quantize": "int4", "kv_dtype": "fp8"},
    "bfloat16_by_position": {"dtype": "bfloat16", "quantize": "int8", "kv_dtype": "int8", "cache_split": "positions"},
}


@pytest.fixture(autouse=True)
def _few_steps(monkeypatch):
    if DEVICE == "cpu":
        monkeypatch.setattr(comparison, "_STEPS", FEW_STEPS)


def shard_of(folder, tp=1, **options):
    return shards_of(folder, tp, **options)[0]


def shards_of(folder, tp=1, **options):
    """The last rank's, of the model and of any draft."""
    config = ModelConfig(folder, Options(**on_ranks(tp), **options), Host())
    layout = _lay_out_checkpoint(config)
    job = layout.job(layout.fit_cache(config.free_memory).capacity)
    return load_shards(job, tp - 1, lambda *model: RecordingBackend(gpu_of(), Alone(), *model), lambda _: None)


def cases_of(shard):
    return distinct(cases_of_decoder(shard.forward), shard.backend)


def fault_of(shard, *builders, in_graphs=False):
    cases = [each for each in cases_of(shard).values() if not builders or each.build.__name__ in builders]
    return comparison.Comparison(shard.backend, cases, shard.vocab_ranges, shard.rank).first_fault(in_graphs)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("family", SIZES)
@pytest.mark.sweep("^mixtral-bfloat16$")
def test_right_kernels_pass(family, layout, tmp_path):
    tp = 3 if "cache_split" in LAYOUTS[layout] else 1
    assert fault_of(shard_of(saved(tiny(family), tmp_path), tp, **LAYOUTS[layout]), in_graphs=DEVICE != "cpu") is None


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", MODEL_DTYPES)
@pytest.mark.exhaustive
def test_right_kernels_pass_in_each_format(kind, dtype):
    def matrix(outputs, inputs, has_bias=dtype == "float16"):
        bias = random.random(outputs, np.float32) if has_bias else None
        return held(backend, random_matrix(random, kind, outputs, inputs + 45)[0], (range(45, 45 + inputs),), bias)

    random = np.random.default_rng([KINDS.index(kind), MODEL_DTYPES.index(dtype)])
    backend = RecordingBackend(gpu_of(processors=1), Alone(), dtype, Capacity(1, 1, 1))
    table, gated = matrix(40, 83), Projection(matrix(9, 83), matrix(9, 83), Activation("silu"))
    stack = MatrixUse("stack", [matrix(9, 83, False) for _ in range(3)], False)
    cases = [*cases_of_decoder(lambda ops: ops.linear(ops.embed(table, 0), gated)), *cases_of_matrices([stack])]
    assert comparison.Comparison(backend, cases, (), 0).first_fault(False) is None


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("mixtral", {"shares": [1, 1e-4]}),
        ("qwen3_next", {"shares": [1, 1e-4]}),
        ("deepseek_v32", {"shares": [1, 1e-4]}),
        ("nemotron_h", {"shares": [1, 1e-4]}),
        ("glm4_moe", {"expert_parallel": True}),
        ("llama", {"attention": {"window": 3, "global_tokens": 1}}),
    ],
)
@pytest.mark.exhaustive
def test_right_kernels_pass_in_odd_layouts(family, options, tmp_path):
    assert fault_of(shard_of(saved(tiny(family), tmp_path), 2, **options)) is None


@pytest.mark.parametrize("head", [Eagle, Eagle3])
@pytest.mark.exhaustive
def test_right_kernels_pass_where_a_draft_shares_matrices(head, tmp_path):
    model = tiny(num_hidden_layers=8)
    shards = shards_of(saved(model, tmp_path / "model"), draft=head(model).save(tmp_path / "head"))
    assert list(map(fault_of, shards)) == [None, None]


@pytest.mark.parametrize("factor", [1e-5, 3e3, torch.nan])
@pytest.mark.exhaustive
def test_odd_weights_are_no_fault_of_the_kernels(factor, tmp_path):
    model = tiny("mixtral")
    for parameter in model.parameters():
        parameter.data *= factor
    assert fault_of(shard_of(saved(model, tmp_path), dtype="float16")) is None


@pytest.mark.parametrize(
    ("family", "operation", "builder", "named"),
    [
        ("llama", "embed", "embedding", "the bfloat16 embedding"),
        ("llama", "linear", "linear", "bfloat16 weights"),
        ("llama", "norm", "norm", "norm"),
        ("llama", "attend", "attention", "attention"),
        ("mixtral", "experts", "experts", "the bfloat16 experts"),
        ("deepseek_v3", "attend_latent", "latent_attention", "latent attention"),
        ("qwen3_next", "convolve", "convolution", "the convolution"),
        ("qwen3_next", "recur", "recurrence", "the recurrence"),
        ("qwen3_next", "group_norm", "group_norm", "a group norm"),
        ("qwen3_next", "multiply", "gating", "a gate"),
    ],
)
@pytest.mark.sweep("-embed-")
def test_an_operation_that_is_wrong_for_one_token_fails(family, operation, builder, named, tmp_path, monkeypatch):
    def wrong(*arguments):
        out = right(*arguments)
        return out.roll(1, 1) if len(out) == 1 else out

    shard, right = shard_of(saved(tiny(family), tmp_path), dtype="bfloat16"), getattr(CudaOperations, operation)
    monkeypatch.setattr(CudaOperations, operation, wrong)
    assert fault_of(shard, builder).partition(named)[2].endswith("in a step of 1 token.")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.exhaustive
def test_adapters_are_checked(dtype, tmp_path, monkeypatch):
    model = tiny(num_hidden_layers=1, intermediate_size=320)
    folder = saved(model, tmp_path / "model")
    trained(model, tmp_path / "a", r=4, target_modules=["embed_tokens", "k_proj", "gate_proj"])
    trained(model, tmp_path / "b", r=20, target_modules=["q_proj", "v_proj", "up_proj"], use_dora=True)
    shard = shard_of(folder, dtype=dtype, adapters={name: tmp_path / name for name in "ab"})
    assert fault_of(shard, "adapted_linear", "adapted_embedding", in_graphs=True) is None
    for method, named in [("change_rows", "an embedding"), ("change_product", "a product")]:
        monkeypatch.setattr(Adapters, method, lambda *_: None)
        assert f"{named} with adapters" in fault_of(shard, f"adapted_{'linear' if 'product' in named else 'embedding'}")


@pytest.mark.exhaustive
def test_products_that_share_a_launch_are_checked(tmp_path, monkeypatch):
    shard = shard_of(saved(tiny(), tmp_path), dtype="bfloat16", quantize="int4")
    assert fault_of(shard, "linears") is None
    right = matrices.project
    monkeypatch.setattr(matrices, "project", lambda gpu, x, first, beside=(): right(gpu, x, first, beside[::-1]))
    assert "weights side by side was off by" in fault_of(shard, "linears")


def test_a_wrong_sampler_fails(llama_folder, monkeypatch):
    monkeypatch.setattr(DeviceSampler, "__call__", lambda self, *_: self.sampled.fill_(3))
    assert fault_of(shard_of(llama_folder), "embedding") == "Greedy sampling missed the best token."


def test_the_last_rows_of_a_large_matrix_count():
    def fault():
        return comparison.Comparison(backend, cases, (), 0).first_fault(False)

    values = np.random.default_rng(0).standard_normal((1000, 32), np.float32)
    backend = RecordingBackend(gpu_of(processors=1), Alone(), "float32", Capacity(1, 1, 1))
    matrix = backend.matrix(values.shape, [values], None)
    cases = list(cases_of_decoder(lambda ops: ops.linear(ops.given(32), Projection(matrix))))
    assert fault() is None
    values[-1] *= -1
    backend.read_rows = lambda _, rows: values[rows.start : rows.stop]
    assert "1000 x 32 float32 weights was off by" in fault()


@pytest.mark.exhaustive
def test_each_tile_of_a_quantized_product_is_tried(monkeypatch):
    def noted(*arguments):
        tried.add((tile := for_tokens(*arguments)).tokens)
        return tile

    monkeypatch.undo()  # for all the steps
    backend = RecordingBackend(gpu_of(processors=1), Alone(), "bfloat16", Capacity(1, 1, 1))
    matrix = held(backend, random_matrix(np.random.default_rng(0), "int8", 8, 32)[0], (range(32),), None)
    cases = list(cases_of_decoder(lambda ops: ops.linear(ops.given(32), Projection(matrix))))
    tried, for_tokens = set(), tiles.for_tokens
    monkeypatch.setattr(tiles, "for_tokens", noted)
    assert comparison.Comparison(backend, cases, (), 0).first_fault(False) is None
    assert tried == set(tiles._QUANTIZED)


def test_more_layers_and_other_values_need_no_more_trials(llama_folder, tmp_path):
    deeper = saved(tiny(num_hidden_layers=5), tmp_path)
    assert list(cases_of(shard_of(deeper))) == list(cases_of(shard_of(llama_folder)))
    assert list(cases_of(shard_of(deeper, kv_dtype="int8"))) != list(cases_of(shard_of(llama_folder)))
