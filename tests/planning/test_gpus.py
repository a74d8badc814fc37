"""Choosing among GPUs, against a stand-in for the driver."""

import subprocess
import sys

import pytest
import torch

import shardwise as sw
from shardwise.backends.cuda import discovery
from shardwise.backends.cuda.discovery import triton_obstacle
from shardwise.backends.registry import choose_platform
from shardwise.cli import doctor
from shardwise.config import Options
from shardwise.host import Host
from shardwise.planning.devices import AvailableDevices
from shardwise.planning.layout import ModelWeights
from shardwise.planning.model_config import ModelConfig
from support.fake_gpus import GB, build_driver, plug_in
from support.models import PROMPT, assert_close, dealt, logits_of, saved, tiny

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    return build_driver(tmp_path_factory.mktemp("driver"))


@pytest.fixture
def gpus(monkeypatch, driver):
    return lambda *present, **versions: plug_in(monkeypatch, driver, *present, **versions)


def indices(**options):
    choices = AvailableDevices.find(Options(**options), Host()).choices
    return ["".join(device.removeprefix("cuda:") for device in devices) for devices in choices]


def layout_of(folder, dtype="float32", **options):
    model_config = ModelConfig(folder, Options(backend="reference", **options), Host())
    weights = ModelWeights(model_config.spec, model_config.available.runnable(dtype), None)
    return model_config.lay_out(weights), model_config


def test_the_emptiest_of_the_newest_gpus_come_first(gpus, caplog):
    gpus((90, 20 * GB), (75, 79 * GB), (90, 77 * GB), (86, 78 * GB), (90, 0))
    assert indices() == indices(devices="cuda") == ["2", "23", "230"]
    assert indices(tp=4) == ["2301"]
    assert indices(devices=["cuda", "cuda:00", "cuda:1"]) == ["001"]
    assert indices(backend="cpu", tp=1) == indices(devices="cpu", tp=1) == ["cpu"]
    assert not caplog.text


def test_more_ranks_than_gpus(gpus, caplog):
    gpus((90, GB))
    assert indices(tp=2) == ["00"]
    assert "2 ranks share cuda:0 (Card 0, sm_90)" in caplog.text
    with pytest.raises(ValueError, match=r"needs 2 of them, and there are 1.*list it for each"):
        indices(devices="cuda", tp=2)
    with pytest.raises(ValueError, match=r"no device 'cuda:1'.* are cuda:0\."):
        indices(devices=["cuda:0", "cuda:1"])


@pytest.mark.parametrize(
    ("present", "version", "reason", "is_noticed"),
    [
        ([], 13000, "NO_DEVICE", False),
        ([(90, GB)], 12080, "driver for CUDA 13", True),
        ([(70, GB)], 13000, "sm_70.*CUDA 12.6", True),
    ],
)
def test_gpus_that_cannot_be_used(gpus, caplog, present, version, reason, is_noticed):
    gpus(*present, version=version)
    assert indices(tp=1) == ["cpu"]
    assert ("No GPU is used" in caplog.text) == is_noticed
    with pytest.raises(ValueError, match=reason):
        indices(devices="cuda")


def test_a_gpu_that_is_too_new_for_pytorch(gpus, caplog):
    gpus((120, GB), (86, GB), torch_cuda=(12, 6))
    assert indices() == ["1"]
    gpus((120, GB), torch_cuda=(12, 6))
    assert indices(tp=1) == ["cpu"]
    assert "sm_120) needs a build of PyTorch for CUDA 12.8 or later" in caplog.text


def test_only_the_named_gpus_get_a_context(gpus):
    gpus((90, GB), (90, 2 * GB))
    assert [gpu.free for gpu in discovery.survey(["cuda:1"]).gpus] == [0, 2 * GB]


def test_finding_the_devices_imports_no_torch(tmp_path):
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch/__init__.py").write_text("raise SystemExit('imported')")
    (tmp_path / "torch/version.py").write_text("debug = False\ncuda: Optional[str] = '13.0'\nhip = None")
    code = (
        "from shardwise.backends.cuda import discovery\nfrom shardwise.planning.devices import *\n"
        "print(discovery.torch_cuda_version(), AvailableDevices.find(Options(tp=1), Host()).choices)"
    )
    hidden = {"CUDA_VISIBLE_DEVICES": ""}
    shown = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=hidden, capture_output=True, text=True)
    assert (shown.stdout, shown.stderr) == ("(13, 0) [['cpu']]\n", "")


def test_the_backend_follows_what_the_gpus_can_run(gpus, monkeypatch, caplog):
    def backend(**given):
        caplog.clear()
        available = AvailableDevices.find(options := Options(**given), Host())
        available.check_kernels(options)
        return choose_platform(available.options_on(available.choices[0], options).backend, available.choices[0]).name

    gpus((80, GB))
    assert (backend(), caplog.text) == ("cuda", "")
    gpus((75, GB))
    assert backend() == "cuda"
    assert "no tensor cores" in caplog.text
    gpus((70, GB), torch_cuda=(12, 6))
    assert backend() == "reference"
    assert "sm_75 or later" in caplog.text
    gpus((90, GB))
    monkeypatch.setattr(discovery, "triton_obstacle", triton_obstacle)
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("PATH", "")
    assert backend() == "reference"
    assert "Triton" in caplog.text
    with pytest.raises(sw.ShardwiseError, match="cannot run: Triton"):
        backend(backend="cuda")


def test_gpu_options_are_refused_on_cpus(llama_folder, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    for options in ({"backend": "cuda"}, {"all_reduce": "nccl"}):
        with pytest.raises(ValueError, match="GPU for every rank, and cannot run on cpu"):
            sw.LLM(llama_folder, devices="cpu", **options)
    with pytest.raises(ValueError, match="all_reduce must be one of"):
        sw.load(llama_folder, all_reduce="fast")


def test_a_gpu_without_bfloat16_runs_float16(gpus, llama_folder, caplog):
    gpus((75, GB), (90, GB))
    assert layout_of(llama_folder, "bfloat16")[0].dtype == "bfloat16"
    assert layout_of(llama_folder, "float32", tp=2)[0].dtype == "float32"
    assert not caplog.text
    assert layout_of(llama_folder, "bfloat16", tp=2)[0].dtype == "float16"
    assert caplog.text.count("sm_75) has no bfloat16") == 1


def test_unequal_gpus_get_unequal_shares(gpus, tmp_path):
    folder = saved(tiny(num_attention_heads=8, num_key_value_heads=4), tmp_path)
    gpus((90, 30 * GB), (90, 10 * GB))
    layout, _ = layout_of(folder, tp=2)
    assert (dealt(layout.plan, "heads")[0], dealt(layout.plan, "inner")[0]) == ([6, 2], [72, 24])
    assert layout.footprints[0].cache_per_token == 3 * layout.footprints[1].cache_per_token
    first, second = sw.plan(folder, tp=2).bytes_per_rank
    assert first > 2 * second
    assert dealt(layout_of(folder, shares=[1, 1])[0].plan, "heads")[0][0] == 4
    gpus((90, 30 * GB), (90, 27 * GB))
    assert dealt(layout_of(folder, tp=2)[0].plan, "inner")[0][0] == 48


def test_the_fewest_gpus_that_fit(gpus, llama_folder):
    forty_gb = {"config_overrides": {"vocab_size": 80_000, "hidden_size": 65_536, "head_dim": 16}}
    for free, ranks in [(70, 1), (35, 2), (22, 3)]:
        gpus(*[(90, free * GB)] * 4)
        assert len(layout_of(llama_folder, **forty_gb)[0].devices) == ranks
    gpus((90, 20 * GB), (90, 10 * GB))
    with pytest.raises(sw.ShardwiseError, match=r"Not enough memory.*20,000,000,000 bytes"):
        sw.LLM(llama_folder, backend="reference", **forty_gb)
    with pytest.raises(sw.ShardwiseError, match=r"Not enough memory.*20,000,000,000 bytes"):
        sw.load(llama_folder, **forty_gb)


LLAMA_1B = {"vocab_size": 128_256, "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16} | {
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "tie_word_embeddings": True,
    "max_position_embeddings": 131_072,
}


def fitted(folder, **options):
    model_config = ModelConfig(folder, Options(config_overrides=LLAMA_1B, **options), Host())
    return model_config.lay_out(ModelWeights(model_config.spec, "bfloat16", None)).fit_cache(model_config.free_memory)


def test_steps_shrink_on_a_small_gpu(gpus, llama_folder):
    def step_and_context(free, **options):
        gpus((86, free * GB))
        size = fitted(llama_folder, **options)
        return size.capacity.step_tokens, size.capacity.step_outputs, size.context

    assert step_and_context(24) == (2048, 256, 131_072)
    assert step_and_context(8)[:2] == (2048, 256)  # smaller steps would add little context
    *step, context = step_and_context(3.6)  # of a card with 4 GB, for 2.5 GB of weights
    assert step == [256, 32]
    assert context > 4096
    assert step_and_context(3.4, backend="reference")[:2] == (256, 32)
    assert step_and_context(4.4, max_context=8192) == (1024, 128, 8192)
    with pytest.raises(sw.ShardwiseError, match=r"needs 3\.0 GB"):
        step_and_context(3)


def test_an_integrated_gpu_has_the_hosts_memory(gpus, llama_folder, monkeypatch):
    gpus((121, GB))  # the driver counts cached files as used
    monkeypatch.setattr(Host, "free_memory", lambda _: (100 * GB, "this machine"))
    assert fitted(llama_folder).tokens == fitted(llama_folder).context == 131_072
    monkeypatch.setattr(Host, "free_memory", lambda _: (4 * GB, "this container's memory limit"))
    with pytest.raises(sw.ShardwiseError, match=r"cuda:0, which shares the host's memory, leaves 2\.0 GB"):
        fitted(llama_folder)


def test_auto_takes_the_cpus_if_the_gpus_are_too_small(gpus, llama, llama_folder, caplog):
    gpus((90, GB / 10))
    with sw.LLM(llama_folder) as llm:
        assert {rank.device for rank in llm.ranks} == {"cpu"}
        assert_close(llm.logits(PROMPT), logits_of(llama, PROMPT))
    with sw.parallelize(net := torch.nn.Linear(4, 4)) as handle:
        assert_close(handle(torch.ones(4)), net(torch.ones(4)).detach())
    assert caplog.text.count("does not fit on the GPUs, so the CPUs are tried") == 2
    for asked in ({"devices": "cuda"}, {"backend": "cuda"}, {"memory_fraction": 0.5}):
        with pytest.raises(sw.ShardwiseError, match=r"Not enough memory.*The GPU cuda:0.*more devices\.$"):
            sw.LLM(llama_folder, **asked)
    gpus((90, 0))
    assert indices(tp=1) == ["cpu"]
    assert "each is full" in caplog.text


def test_doctor_lists_gpus_and_all_reduce(gpus, monkeypatch):
    gpus((90, 70 * GB), (90, 0), (75, GB))
    monkeypatch.setattr(doctor, "launch", lambda _, ranks, devices: [("host", ranks * 1e-5)])
    monkeypatch.setattr("importlib.metadata.version", lambda name: "1.0")
    report = "\n".join(" | ".join(finding[:3]) for finding in doctor.examine(Host()))
    assert "GPU | cuda:0 (Card 0, sm_90), 70.0 GB of 80.0 GB free | \n" in report
    assert "sm_75), 1.0 GB of 80.0 GB free | Models run in float16" in report
    assert "none between cuda:0 and cuda:2, cuda:1 and cuda:2" in report
    assert "All-reduce | host memory: 16 KiB in 20 µs, outside a CUDA graph | NCCL failed" in report
