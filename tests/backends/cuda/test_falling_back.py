"""Each fault ends in right answers and one notice, through real ranks."""

import os
import re

import pytest
import torch

import shardwise as sw
from shardwise.backends.cuda.platform import CudaPlatform
from shardwise.backends.cuda.self_check import verdicts
from shardwise.frontend.engine_client import EngineClient
from shardwise.frontend.llm import engine_of
from support import gpu_faults
from support.fake_gpus import GB, build_driver, plug_in
from support.models import PROMPT, as_table, assert_close, logits_of, saved, tiny
from support.processes import run_in_ranks

pytestmark = [pytest.mark.slow, pytest.mark.gpu]
NO_KERNELS, NO_GRAPHS = "kernels failed their check.* PyTorch's operations", "graphs failed their check.* without them"


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    model = tiny(num_hidden_layers=1, num_attention_heads=2)
    return model, saved(model, tmp_path_factory.mktemp("small"))


@pytest.fixture
def inject(monkeypatch, tmp_path):
    """It gives a function that takes what has happened on the ranks since it was last called."""

    def events():
        return path.read_text().splitlines() if (path := tmp_path / "events").exists() else []

    def take_events():
        happened = events()
        (tmp_path / "events").write_text("")
        return happened

    def timeout(client, replica):
        return 1 if events()[-1:] in (["hangs"], ["compiles"]) and client.pool.shared_state.checking.any() else 300

    def inject(*faults):
        run_in_ranks(monkeypatch, tmp_path, gpu_faults.hook(tmp_path, *faults))
        return take_events

    if not torch.cuda.is_available():
        plug_in(monkeypatch, build_driver(tmp_path), (90, 8 * GB), (90, 8 * GB))
    monkeypatch.setenv("SHARDWISE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(EngineClient, "timeout", timeout)
    return inject


def notices(caplog):
    found = [message for message in caplog.messages if "check" in message]
    caplog.clear()
    return found


def doctor():
    return " ".join(
        " ".join(each[1:3]) for each in CudaPlatform().examine(lambda _: ("",)) if each[0] == "Kernel check"
    )


def backend_of_right_answers(small, tp=1, **options):
    (model, folder), prompt = small, PROMPT[:3]
    with sw.LLM(folder, tp=tp, kv_cache_tokens=256, **options) as llm:
        [out] = llm.generate(prompt, max_tokens=5, temperature=0, logprobs=101)
        assert all(rank.device.startswith("cuda") for rank in llm.ranks)
        backend = engine_of(llm).info.backend
    expected = logits_of(model, prompt + out.token_ids)[2:-1]
    assert out.token_ids == expected.argmax(-1).tolist()
    assert_close(as_table(out.logprobs), expected.log_softmax(-1), 1e-3)
    return backend


@pytest.mark.parametrize(
    ("fault", "backend", "cause"),
    [
        ("wrong kernel", "reference", "product with .* float32 weights was off by .* in a step of 1 token"),
        ("failed compile", "reference", "Rank 0 raised (Compilation|Interpreter)Error"),
        ("hanging kernel", "reference", "Rank 0 is stuck"),
        ("crash", "reference", "SIGABRT"),
        ("bad replay", "cuda", "was off by"),
        ("bad replay of the model", "cuda", "replayed step of the model was off by"),
        ("failed capture", "cuda", "CUDA error: .*captur"),
        ("hanging replay", "cuda", "Rank 0 is stuck"),
    ],
)
@pytest.mark.exhaustive
def test_a_fault(fault, backend, cause, small, inject, caplog):
    inject(fault)
    assert backend_of_right_answers(small) == backend
    [notice] = notices(caplog)
    assert re.search(f"{NO_GRAPHS if backend == 'cuda' else NO_KERNELS}.*{cause}", notice)


@pytest.mark.parametrize(("fault", "backend"), [("wrong kernel", "reference"), ("hanging replay", "cuda")])
@pytest.mark.exhaustive
def test_all_ranks_fall_back_with_one(fault, backend, small, inject, caplog):
    inject(fault)
    assert backend_of_right_answers(small, tp=2) == backend
    assert len(notices(caplog)) == 1


@pytest.mark.parametrize(
    ("fault", "backend"), [("wrong kernel", "reference"), ("bad replay of the model", "cuda"), ("", "cuda")]
)
@pytest.mark.exhaustive
def test_a_model_on_its_own_code(fault, backend, small, inject, caplog):
    take_events = inject(fault)
    assert backend_of_right_answers(small, model_impl="transformers") == backend
    assert len(notices(caplog)) == bool(fault)
    assert "checks" in take_events()


@pytest.mark.exhaustive
def test_a_quantized_module(inject, caplog):
    torch.manual_seed(0)
    net, x = torch.nn.Sequential(torch.nn.Linear(64, 32), torch.nn.Linear(32, 4)), torch.randn(1, 64)
    inject("wrong kernel")
    with sw.parallelize(net, tp=1, quantize="int8") as handle:
        assert_close(handle(x), net(x).detach(), 2e-2)
    [notice] = notices(caplog)
    assert re.search(f"{NO_KERNELS}.*int8", notice)


@pytest.mark.exhaustive
def test_a_pass_is_remembered_even_if_compiling_was_slow(small, inject, caplog):
    take_events = inject("slow compile")
    assert "none yet" in doctor()
    for checks in (1, 0):
        assert backend_of_right_answers(small) == "cuda"
        assert take_events().count("checks") == checks
    assert not notices(caplog)
    assert "passed, with float32 weights" in doctor()


@pytest.mark.parametrize(("fault", "is_checked_again"), [("wrong kernel", False), ("failed compile", True)])
@pytest.mark.exhaustive
def test_only_a_wrong_result_is_remembered_for_good(fault, is_checked_again, small, inject, caplog):
    take_events = inject(fault)
    for checks in (1, 0, is_checked_again):
        assert backend_of_right_answers(small) == "reference"
        assert take_events().count("starts with the kernels") == checks
        [notice] = notices(caplog)
        assert re.search(NO_KERNELS, doctor())
        if not checks:
            os.utime(re.search(r"See (\S+),", notice)[1], (0, 0))


@pytest.mark.exhaustive
def test_a_lack_of_memory_is_no_fault(small, inject, caplog):
    inject("no memory")
    with pytest.raises(sw.ShardwiseError, match="ran out of GPU memory"):
        backend_of_right_answers(small)
    assert not notices(caplog)
    assert "none yet" in doctor()


@pytest.mark.exhaustive
def test_a_named_backend_is_not_replaced(small, inject):
    inject("wrong kernel")
    with pytest.raises(sw.ShardwiseError, match=r'backend="cuda" cannot run.*was off by'):
        backend_of_right_answers(small, backend="cuda")


def test_a_verdict_holds_only_for_its_card_and_software(monkeypatch, tmp_path):
    monkeypatch.setenv("SHARDWISE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(verdicts, "_software", lambda: "1")
    ours, others, verdict = verdicts.Verdicts(["A 580"]), verdicts.Verdicts(["A 590"]), verdicts.Verdict("int8")
    path = ours.write("key", verdict)
    assert (ours.read("key"), ours.listed()) == (verdict, [(path, verdict)])
    assert (ours.read("another key"), others.read("key"), others.listed()) == (None, None, [])
    monkeypatch.setattr(verdicts, "_software", lambda: "2")
    assert (ours.read("key"), ours.listed()) == (None, [])
    ours.write("key", verdict).write_text('{"cards": 1')
    assert ours.read("key") is None
    monkeypatch.setenv("SHARDWISE_CACHE_DIR", str(path))  # no folder can be made there
    assert (ours.write("key", verdict), ours.listed()) == (None, [])
