"""Hosts that download only what their ranks hold. Each is an agent in this process, with a cache of its own."""

import threading
from dataclasses import replace

import numpy as np
import pytest
from huggingface_hub import scan_cache_dir, try_to_load_from_cache
from safetensors.numpy import load_file

import shardwise as sw
from shardwise.checkpoint import partial_file
from shardwise.checkpoint.catalog import read_catalog
from shardwise.checkpoint.digests import PARTS_FOLDER
from shardwise.checkpoint.needed_ranges import fetch
from shardwise.checkpoint.source import ModelSource
from shardwise.distributed.host_agent import Agent, AgentClient
from shardwise.frontend.cluster import hosts, torchrun_hosts
from shardwise.frontend.cluster.host_checkpoint import read_copies
from shardwise.frontend.model_identity import Snapshot
from shardwise.tensors.sources import whole
from support import zoo
from support.gguf_files import converted, write
from support.hub import Hub, running_hub
from support.models import assert_matches, saved, tiny
from support.published import publish

pytestmark = pytest.mark.slow

NAME, TABLE = "owner/model", "model.layers.1.mlp.up_proj.weight"
SIZES = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 4}
STAGES, SHARDS = {"tp": 1, "pp": 2}, {"tp": 2, "shares": [1, 1]}


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with running_hub(monkeypatch, tmp_path / "cache") as running:
        yield running


@pytest.fixture(scope="module")
def model():
    model = tiny(**SIZES)
    for weight in model.parameters():
        weight.data *= 0.4 if weight.ndim == 2 else 1  # so that rounding errors are as in narrower models
    return model


@pytest.fixture(scope="module")
def folder(model, tmp_path_factory):
    return saved(model, tmp_path_factory.mktemp("model"))


class _Node(AgentClient):
    def __init__(self, cache):
        super().__init__(Agent("127.0.0.1").introduction(), 60)
        self.cache = cache

    def start(self, function, *arguments):
        if function is read_copies:
            name, options, *others = arguments
            arguments = name, replace(options, cache_dir=self.cache), *others
        return super().start(function, *arguments)


@pytest.fixture
def caches(monkeypatch, tmp_path):
    """Of two hosts. The caller has a third."""
    caches = [tmp_path / "first", tmp_path / "second"]

    def open_cluster(name, options):
        nodes = list(map(_Node, caches))
        assignments = {node: hosts.Assignment(range(i, i + 1), name) for i, node in enumerate(nodes)}
        return hosts.Cluster(assignments, "cpu", lambda: [node.leave() for node in nodes])

    monkeypatch.setattr(torchrun_hosts, "open_cluster", open_cluster)
    monkeypatch.setattr(partial_file, "_READ_AHEAD", 0)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")  # for the ranks, so that one which lacks a range fails
    return caches


def share(cache, folder):
    held = sum(path.stat().st_size for path in cache.rglob("*") if path.is_file() and not path.is_symlink())
    return held / sum(path.stat().st_size for path in folder.iterdir())


def check(model, name=NAME, **options):
    with sw.LLM(name, cluster="torchrun", **options) as llm:
        assert_matches(llm, model)


def tensor_in_parts(**options):
    return read_catalog(ModelSource(NAME, in_parts=True, **options), None)[TABLE]


def assert_is_whole(tensor, folder):
    assert np.array_equal(tensor.read(whole(tensor.shape)), load_file(folder / "model.safetensors")[TABLE])


@pytest.mark.parametrize(("layout", "most"), [(STAGES, 0.53), pytest.param(SHARDS, 0.72, marks=pytest.mark.exhaustive)])
def test_each_host_downloads_its_part_once(hub, caches, model, folder, tmp_path, layout, most):
    hub.repos[NAME] = folder
    check(model, **layout)
    assert all(0.47 < share(cache, folder) < most for cache in caches)
    assert hub.sent < 2 * most * (folder / "model.safetensors").stat().st_size
    assert {revision for name, revision in hub.revisions if name == "model.safetensors"} == {hub.commit}
    for cache in caches:
        assert try_to_load_from_cache(NAME, "model.safetensors", cache, hub.commit) is None
        assert not scan_cache_dir(cache).warnings
    hub.revisions.clear()
    identity = Snapshot(NAME, {"cluster": "torchrun"}).identity()  # as the server takes it
    assert identity["weights"] == Snapshot(folder, {}).identity()["weights"]
    check(model, **layout)
    assert not hub.revisions


@pytest.mark.exhaustive
@pytest.mark.parametrize("layout", [STAGES, SHARDS], ids=["stages", "shards"])
@pytest.mark.parametrize("kind", ["shards", "gguf", "awq", "fp8", "experts", "own code", "saved"])
def test_every_kind_of_checkpoint(hub, caches, model, folder, tmp_path, kind, layout):
    hub.repos[NAME], name = (repo := tmp_path / "repo"), NAME
    if kind == "gguf":
        repo.mkdir()
        metadata, tensors, model = converted(model)
        write(repo / "tiny-F32.gguf", metadata, tensors, split_max_tensors=30)
        name += ":F32"
    elif kind in ("awq", "fp8"):
        settings = (
            {"bits": 4, "group_size": 32, "version": "GEMM"} if kind == "awq" else {"weight_block_size": [32, 32]}
        )
        model = publish(model, repo, {"quant_method": kind} | settings)
    elif kind == "saved":
        with sw.LLM(folder, tp=1) as llm:
            llm.save(repo)
    else:
        model = {"shards": lambda: model, "experts": lambda: tiny("qwen3_moe")}.get(kind, lambda: zoo.build("olmo2"))()
        saved(model, repo, max_shard_size="3MB", save_original_format=False)
    check(model, name, **layout)
    assert all(any(cache.rglob(PARTS_FOLDER)) for cache in caches)
    if kind in ("shards", "gguf", "saved") or (kind in ("awq", "fp8") and layout is STAGES):
        assert all(share(cache, repo) < 0.75 for cache in caches)
    hub.failure = 503, None
    check(model, name, **layout)


@pytest.mark.exhaustive
def test_a_branch_that_moves_during_the_start_changes_nothing(hub, caches, model, folder, tmp_path):
    hub.repos[NAME], first = folder, hub.commit
    start_reading = hosts.Cluster.start_reading

    def after_a_push(cluster, options):
        hub.commit = "b" * 40
        start_reading(cluster, options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(hosts.Cluster, "start_reading", after_a_push)
        check(model, **STAGES)
    assert {revision for name, revision in hub.revisions if name == "model.safetensors"} == {first}


@pytest.mark.exhaustive
def test_a_host_that_has_the_whole_file_uses_it(hub, caches, model, folder):
    hub.repos[NAME] = folder
    ModelSource(NAME, cache_dir=caches[0]).find("model.safetensors")
    check(model, **STAGES)
    assert not any(caches[0].rglob(PARTS_FOLDER)) and share(caches[1], folder) < 0.53


def test_a_whole_file_is_still_used_after_a_commit_that_leaves_it_alone(hub, folder, tmp_path):
    hub.repos[NAME] = folder
    ModelSource(NAME).find("model.safetensors")
    hub.commit, hub.sent = "b" * 40, 0
    assert_is_whole(tensor_in_parts(), folder)
    assert hub.sent < 10_000
    assert try_to_load_from_cache(NAME, "model.safetensors", tmp_path / "cache")  # as other programs do offline


def test_a_read_downloads_what_was_not_foreseen(hub, folder, monkeypatch):
    monkeypatch.setattr(partial_file, "_PART_BYTES", 100_003)  # so that rows lie across parts
    hub.repos[NAME] = folder
    fetch([(tensor := tensor_in_parts(), (range(100, 200), range(700, 800)))])
    before, expected = hub.sent, load_file(folder / "model.safetensors")[TABLE]
    assert before < expected.nbytes / 4
    assert np.array_equal(tensor.read([(range(700, 800),), (range(3, 250),)]), expected[700:800, 3:250])
    assert hub.sent == before
    assert_is_whole(tensor, folder)


def test_a_broken_download_or_a_damaged_part_is_never_read(hub, folder, tmp_path):
    hub.repos[NAME] = folder
    tensor, hub.breaks_off = tensor_in_parts(), lambda part: True
    kept = set((tmp_path / "cache").rglob("*"))
    with pytest.raises(sw.ShardwiseError, match="the download failed"):
        fetch([(tensor, None)])
    assert set((tmp_path / "cache").rglob("*")) == kept
    once = iter([True])
    hub.breaks_off = lambda part: next(once, False)
    assert_is_whole(tensor, folder)
    [part] = set((tmp_path / "cache").rglob("*")) - kept
    part.write_bytes(bytes(1000))
    with pytest.raises(sw.ShardwiseError, match="cut short"):
        assert_is_whole(tensor, folder)
    assert_is_whole(tensor_in_parts(), folder)


def test_a_mirror_without_ranges_sends_the_whole_file(hub, folder):
    hub.repos[NAME], hub.has_ranges = folder, False
    assert_is_whole(tensor := tensor_in_parts(), folder)
    assert tensor.remote is None


def test_the_token_does_not_follow_a_redirect(hub, folder):
    with Hub() as hub.storage:
        threading.Thread(target=hub.storage.serve_forever, args=(0.01,), daemon=True).start()
        hub.repos[NAME] = hub.storage.repos[NAME] = folder
        assert_is_whole(tensor_in_parts(token="hf_secret"), folder)
        hub.storage.shutdown()
    assert hub.tokens == {"Bearer hf_secret"} and hub.storage.tokens == {None}
