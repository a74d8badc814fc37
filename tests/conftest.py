import atexit
import contextlib
import functools
import gc
import os
import signal
import sys

import pytest
import torch

# Other tests would move to a GPU by default, and leave the cpu back end untested.
if not os.environ.get("TEST_ON_GPU"):
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
# Triton reads this when it is imported, which transformers may do.
os.environ.setdefault("TRITON_INTERPRET", "0" if torch.cuda.is_available() else "1")
os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # TRL reports each trainer that is made
os.environ["HF_UPDATE_DOWNLOAD_COUNTS"] = "0"  # and datasets each that is loaded

from huggingface_hub.constants import HF_HOME

import shardwise as sw
from shardwise.backends.xla import discovery
from shardwise.planning import devices
from support import tokenizers
from support.cores import all_cores, take_own_cores
from support.forking.client import fork_ranks, fresh_processes
from support.forking.server import running_servers
from support.models import saved, tiny

torch.set_num_threads(1)  # tiny models gain nothing from more, and the ranks need the cores
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job starts with it ignored


def pytest_configure(config):
    config.addinivalue_line("markers", "fresh_processes: start ranks as users do, not as forks (see support/forking)")


def pytest_collection_finish():
    take_own_cores()
    gc.freeze()  # or every full collection would walk through torch and transformers
    atexit.register(gc.unfreeze)  # or nanobind reports what was frozen as leaked


@pytest.fixture(scope="session", autouse=True)
def _fork_servers(_own_cache):  # a later change to HF_HOME would make every process start fresh
    if sys.platform != "linux" or torch.accelerator.is_available():  # a device's driver may not survive a fork
        yield
        return
    with running_servers() as variables:
        os.environ.update(variables)
        fork_ranks()
        yield


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    """Only downloaded models go to the user's."""
    os.environ.update(HF_HOME=HF_HOME, XDG_CACHE_HOME=str(tmp_path_factory.mktemp("cache")))
    os.environ["SHARDWISE_CACHE_GB"] = "0"  # the tests of that cache turn it on
    os.environ.pop("SHARDWISE_CACHE_DIR", None)
    os.environ.pop("JAX_COMPILATION_CACHE_DIR", None)


@pytest.fixture
def model_cache(tmp_path, monkeypatch):
    """Turns that cache on. It starts empty, in this folder."""
    monkeypatch.setenv("SHARDWISE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("SHARDWISE_CACHE_GB", "1")
    return tmp_path / "cache/models"


@pytest.fixture(scope="session", autouse=True)
def _quick_xla():
    """JAX is asked only once about each number of devices."""
    os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1"
    discovery.survey = functools.cache(discovery.survey)


@pytest.fixture(scope="session", autouse=True)
def _equal_shares():
    """Or the shards that tests expect would depend on this machine's cores. planning/test_topologies.py undoes it."""
    devices.balanced_shares = lambda *_: None


@pytest.fixture(autouse=True)
def _fresh_processes_if_marked(request):
    with fresh_processes() if request.node.get_closest_marker("fresh_processes") else contextlib.nullcontext():
        yield


@pytest.fixture(scope="session")
def llama():
    return tiny()


@pytest.fixture(scope="session")
def llama_folder(llama, tmp_path_factory):
    return saved(llama, tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def llm(llama_folder):
    """The tiny Llama on two fresh ranks, with no tokenizer. Tests must leave it usable."""
    with fresh_processes(), all_cores():
        running = sw.LLM(llama_folder, tp=2)
    with running:
        yield running


@pytest.fixture(scope="session")
def text_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("text")
    tokenizers.byte_level().save_pretrained(folder)
    return saved(tiny(vocab_size=tokenizers.VOCABULARY, bos_token_id=0, eos_token_id=1), folder)


@pytest.fixture(scope="session")
def text_llm(text_folder):
    with sw.LLM(text_folder, tp=2) as running:
        yield running


@pytest.fixture(scope="session")
def endless_folder(tmp_path_factory):
    """A model whose context takes far longer to fill than any test lasts."""
    return saved(tiny(max_position_embeddings=1_000_000), tmp_path_factory.mktemp("endless"))
