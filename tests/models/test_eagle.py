from functools import partial

import pytest
import torch

import shardwise as sw
from shardwise.backends.interface import Capacity
from shardwise.backends.reference.backend import ReferenceBackend
from shardwise.distributed.collectives.communicator import Alone
from shardwise.distributed.collectives.subgroups import Single
from support.draft_heads import layout_of, run_head
from support.eagle import Eagle, Eagle3, fitted
from support.models import PROMPT, assert_close, greedy, saved, tiny
from support.xla import on_xla

pytestmark = pytest.mark.slow

TAPS = "eagle_aux_hidden_state_layer_ids"
TREE = {0: [1, 2], 1: [3, 4], 2: [5], 3: [6]}


@pytest.fixture(scope="module")
def model():
    return tiny(num_hidden_layers=8).requires_grad_(False)


@pytest.fixture(scope="module")
def folder(model, tmp_path_factory):
    return saved(model, tmp_path_factory.mktemp("deep"))


def as_speculators(head, folder):
    layer = dict(head.settings)
    head.settings = {name: layer.pop(name) for name in ("draft_vocab_size", "norm_before_residual")}

    def renamed(tensors):
        return {name.replace("midlayer", "layers.0"): each for name, each in tensors.items()}

    head.save(folder, edit=renamed, transformer_layer_config=layer, **{TAPS: [0, 3, 8]})
    head.settings |= layer


LAYOUTS = {
    "first": (Eagle, lambda head, folder: head.save(folder, "pytorch_model.bin")),
    "two layers": (partial(Eagle, layers=2, bias=False, qkv_bias=True, has_embedding=False), Eagle.save),
    "third": (
        partial(Eagle3, words=[*range(3, 30, 2), 31]),
        lambda head, folder: head.save(folder, "pytorch_model.bin"),
    ),
    "specforge": (
        partial(Eagle3, words=[90, 2, 50, 51, 7], hidden=48, has_embedding=True, taps=(1, 4, 7)),
        partial(Eagle3.save, architectures=["LlamaForCausalLMEagle3"], eagle_config={TAPS: [0, 3, 6]}),
    ),
    "speculators": (partial(Eagle3, taps=(0, 3, 8), norm_before_residual=True), as_speculators),
}


@pytest.mark.parametrize(("backend", "tp"), [("cpu", 1), ("reference", 3)])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_heads_give_the_features_and_logits_of_plain_pytorch(model, folder, tmp_path, layout, backend, tp):
    make, save = LAYOUTS[layout]
    save(head := make(model), tmp_path)
    own, logits, features, guessed = run_head(folder, tmp_path, tp, backend)
    expected = head.features(PROMPT)
    expected_next, expected_logits = head(expected[:-1], PROMPT[1:])
    assert_close(torch.cat(own, 1), model(torch.tensor([PROMPT])).logits[0, -1:])
    assert_close(torch.cat(logits, 1), expected_logits[-6:])
    for rank in range(tp):
        assert_close(features[rank], expected)
        assert_close(guessed[rank], expected_next)


@pytest.fixture(scope="module")
def continuation(model):
    return greedy(model, PROMPT, 24)


@pytest.fixture(scope="module")
def heads(model, continuation, tmp_path_factory):
    words = sorted({*continuation, *range(0, 101, 3)})
    return {
        kind: fitted(head, PROMPT + continuation, len(PROMPT) - 1, steps=40).save(tmp_path_factory.mktemp(kind))
        for kind, head in {"first": Eagle(model), "third": Eagle3(model, words)}.items()
    }


@pytest.mark.parametrize(
    ("kind", "draft_tokens", "options"),
    [
        ("first", 3, {"tp": 1}),
        ("first", TREE, {"tp": 2, "backend": "reference"}),
        ("first", 3, {"tp": 3}),
        ("third", TREE, {"tp": 1}),
        ("third", 3, {"tp": 2}),
        ("third", TREE, {"tp": 3}),
    ],
)
def test_draft_tokens_are_accepted_in_depth_and_change_no_output(
    model, folder, heads, continuation, kind, draft_tokens, options
):
    with sw.LLM(folder, draft=heads[kind], draft_tokens=draft_tokens, **options) as llm:
        [known] = llm.generate(PROMPT, max_tokens=24, temperature=0)
        others = llm.generate([PROMPT[3:], [5]], max_tokens=6, temperature=0)
        weights = [rank.weight_bytes for rank in llm.ranks]
    assert known.token_ids == continuation
    assert known.accepted > 14  # draft tokens of depth one could give at most every second token
    assert [each.token_ids for each in others] == [greedy(model, each, 6) for each in (PROMPT[3:], [5])]
    assert weights == [each.weights for each in layout_of(folder, heads[kind], **options).footprints]


@pytest.mark.parametrize(("kind", "draft_tokens", "tp"), [("first", 3, 2), ("third", TREE, 3)])
@pytest.mark.exhaustive
def test_draft_tokens_are_accepted_on_xla_devices(model, folder, heads, continuation, kind, draft_tokens, tp):
    with sw.LLM(folder, draft=heads[kind], draft_tokens=draft_tokens, **on_xla(tp)) as llm:
        [known] = llm.generate(PROMPT, max_tokens=24, temperature=0)
    assert known.token_ids == continuation
    assert known.accepted > 14


def test_a_head_is_quantized_with_the_model(folder, heads):
    with sw.LLM(folder, tp=2, draft=heads["third"], draft_tokens=2, quantize="int8", kv_dtype="int8") as llm:
        assert llm.generate(PROMPT, max_tokens=8, temperature=0)[0].accepted
    assert (
        "model.layers.0.self_attn.q_proj.weight"
        in layout_of(folder, heads["third"], quantize="int8").draft.quant_formats
    )


def test_copies_of_the_models_tables_take_no_memory(model, folder, tmp_path):
    head = Eagle(model)
    own = layout_of(folder, head.save(tmp_path / "own"))
    head.embed_tokens.weight.copy_(model.get_input_embeddings().weight)
    copied = layout_of(folder, head.save(tmp_path / "copied"))
    assert own.footprints[0].weights - copied.footprints[0].weights == head.embed_tokens.weight.nbytes
    assert len({each.job(Capacity(1, 1, 1)).speculation.draft_cost for each in (own, copied)}) == 1


@pytest.mark.parametrize("make", [partial(Eagle, bias=False, has_embedding=False), partial(Eagle3, words=[4, 9, 70])])
def test_a_heads_size_follows_from_its_config(model, folder, tmp_path, make):
    real = layout_of(folder, make(model).save(tmp_path))
    (tmp_path / "model.safetensors").unlink()
    assert layout_of(folder, tmp_path, random_weights=True).footprints == real.footprints


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"hidden_size": 32}, "width 32 with 101 tokens, but this one has the width 64"),
        ({"vocab_size": 120}, "120 tokens, but this one has .* 101 tokens"),
        ({TAPS: [2, 4, 9]}, r"layers \[2, 4, 9\], which a model of 8 layers"),
        ({TAPS: [2, 4]}, r"fc.weight .* has the shape \[64, 192\]"),
        ({"eagle_config": {"use_aux_hidden_state": False}}, "sets use_aux_hidden_state to False"),
        ({"edit": lambda t: t | {"fc_norm.0.weight": torch.ones(64)}}, "holds model.fc_norm.0.weight"),
        ({"edit": lambda t: {k: v for k, v in t.items() if k != "lm_head.weight"}}, "lacks lm_head.weight"),
        ({"edit": lambda t: {k: v for k, v in t.items() if k != "d2t"}}, "no d2t of 3 integers"),
        ({"edit": lambda t: t | {"d2t": t["d2t"] + 40}}, "3 different ids below 101"),
        ({"edit": lambda t: t | {"d2t": t["d2t"] + 1}}, "name different tokens"),
    ],
)
def test_a_head_that_does_not_fit_is_refused(model, folder, tmp_path, changes, message):
    with pytest.raises(sw.ShardwiseError, match=f"The draft .* cannot be used.*{message}"):
        layout_of(folder, Eagle3(model, [4, 9, 70]).save(tmp_path, **changes))


def test_a_rank_may_have_none_of_a_heads_tokens(folder, model, continuation, tmp_path):
    with sw.LLM(folder, tp=2, draft=Eagle3(model, [1, 2, 3]).save(tmp_path), draft_tokens=TREE) as llm:
        [out] = llm.generate(PROMPT, max_tokens=6, temperature=0)
    assert out.drafted
    assert out.token_ids == continuation[:6]


def test_a_head_runs_on_the_cuda_backend(llama, llama_folder, tmp_path):
    """On few tokens, since the interpreter is slow."""
    pytest.importorskip("triton")
    from support.cuda import on_ranks

    expected = greedy(llama, PROMPT[:2], 4)
    head = fitted(Eagle3(llama, sorted({*expected}), taps=(0, 1, 2)), PROMPT[:2] + expected, 1, steps=20)
    with sw.LLM(llama_folder, draft=head.save(tmp_path, **{TAPS: [0, 1, 2]}), draft_tokens=2, **on_ranks(1)) as llm:
        [out] = llm.generate(PROMPT[:2], max_tokens=4, temperature=0)
    assert (out.token_ids, out.drafted, out.accepted) == (expected, 2, 2)


@pytest.mark.parametrize("backend", ["reference", "cuda"])
def test_slots_that_a_head_never_wrote_hold_zeros(folder, model, tmp_path, backend):
    """It reads them where the model reuses a prefix, and one NaN there would end its draft tokens."""
    capacity = layout_of(folder, Eagle(model).save(tmp_path)).job(Capacity(16, 1, 1)).draft.capacity
    torch.use_deterministic_algorithms(True)  # which fills new memory with NaN
    try:
        if backend == "cuda":
            pytest.importorskip("triton")
            from shardwise.backends.cuda.backend import CudaBackend
            from support.cuda import gpu_of

            cache = CudaBackend(gpu_of(), Alone(), "float32", capacity).cache(1, 8, "int8")
        else:
            cache = ReferenceBackend("cpu", "float32", capacity, Single(), 1).cache(1, 8, "int8")
    finally:
        torch.use_deterministic_algorithms(False)
    assert not any(each.any() for each in (cache.items, cache.scales))
