"""Models on the hub, and the cache when the hub fails."""

import shutil
import threading

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

import shardwise as sw
from shardwise.checkpoint.catalog import read_catalog
from shardwise.checkpoint.gguf.variants import choose_file
from shardwise.checkpoint.source import ModelSource
from support.adapters import trained
from support.gguf_files import converted, write
from support.hub import running_hub
from support.models import PROMPT, assert_close, assert_matches, edit_json, logits_of, saved, tiny

pytestmark = pytest.mark.slow

GATED, DOWN, LIMITED = (401, "GatedRepo"), (503, None), (429, None)


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with running_hub(monkeypatch, tmp_path / "cache") as running:
        yield running


def logits_from(name, **options):
    with sw.LLM(name, tp=1, **options) as llm:
        return llm.logits(PROMPT)


def test_what_transformers_cached_opens_without_retries_when_the_hub_fails(hub, text_folder):
    hub.repos["owner/model"] = text_folder
    model, tokenizer = (each.from_pretrained("owner/model") for each in (AutoModelForCausalLM, AutoTokenizer))
    for hub.failure in (GATED, DOWN, LIMITED):
        hub.requests.clear()
        with sw.LLM("owner/model", tp=1) as llm:
            assert_close(llm.logits(PROMPT), logits_of(model, PROMPT))
            assert llm.tokenizer.chat_template == tokenizer.chat_template
        assert len(hub.requests) == 1
    hub.failure = DOWN
    with sw.load("owner/model", tp=1) as handle:
        assert_close(logits_of(handle, PROMPT), logits_of(model, PROMPT))
    assert len(hub.requests) <= 3


@pytest.mark.parametrize("failure", [LIMITED, DOWN])
def test_listings_that_fail_while_files_come_are_not_retried(hub, text_folder, failure):
    hub.repos["owner/model"] = text_folder
    ModelSource("owner/model").read_config({})  # as `shardwise plan` leaves the cache
    hub.api_failure, source = failure, ModelSource("owner/model")
    assert source.read_tokenizer().chat_template == AutoTokenizer.from_pretrained(text_folder).chat_template
    assert "tokenizer.json" in source.find_all(["*.json"])
    assert sum(path.startswith("/api/") for _, path in hub.requests) == 1


@pytest.mark.parametrize(("failure", "cause"), [(LIMITED, "rate limit"), (GATED, "gated"), (None, "no such repo")])
def test_without_a_cache_the_cause_is_named(hub, failure, cause):
    hub.failure = failure
    with pytest.raises(sw.ShardwiseError, match=cause):
        ModelSource("owner/model").read_config({})
    assert len(hub.requests) <= 2


def test_a_partly_cached_model_names_the_cause_too(hub, llama_folder):
    hub.repos["owner/model"] = llama_folder
    config, hub.failure = ModelSource("owner/model").read_config({}), LIMITED
    with pytest.raises(sw.ShardwiseError, match=r"rate limit.*cache lacks model\.safetensors"):
        read_catalog(ModelSource("owner/model"), config)


def test_a_mirrors_bare_404_is_only_about_that_file(hub, llama_folder):
    hub.repos["owner/model"], hub.is_mirror = llama_folder, True
    config = ModelSource("owner/model").read_config({})
    assert "lm_head.weight" in read_catalog(source := ModelSource("owner/model"), config)
    assert not source.doubt("shardwise.json")


def test_a_new_commit_is_fetched_and_an_old_one_is_asked_about_once(hub, llama_folder, tmp_path):
    folder = hub.repos["owner/model"] = shutil.copytree(llama_folder, tmp_path / "repo")
    for hub.commit, epsilon in [("a" * 40, 0.5), ("b" * 40, 0.25), ("b" * 40, 0.25)]:
        edit_json(folder / "config.json", rms_norm_eps=epsilon)
        hub.requests.clear()
        config = (source := ModelSource("owner/model")).read_config({})
        assert config.rms_norm_eps == epsilon
        assert {each.path.parent.name for each in read_catalog(source, config).values()} == {hub.commit}
    assert len(hub.requests) == 1


def test_a_subfolder_whose_shards_come_together(hub, text_folder, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(text_folder)
    folder = saved(model, tmp_path / "repo/runs/last", max_shard_size="150KB")
    AutoTokenizer.from_pretrained(text_folder).save_pretrained(folder)
    hub.repos["owner/model"], meeting = tmp_path / "repo", threading.Barrier(len(list(folder.glob("model-*"))))
    assert meeting.parties > 2
    hub.before_download = lambda path: "model-" in path and meeting.wait(timeout=60)
    with pytest.raises(sw.ShardwiseError, match="such as owner/model/runs/last"):
        sw.LLM("owner/model")
    with sw.LLM("owner/model", subfolder="runs/last", tp=2) as llm:
        assert_matches(llm, model, new_tokens=2)
        assert llm.tokenizer.chat_template
    with sw.load("owner/model/runs/last", tp=1) as handle:
        handle.save(tmp_path / "saved")
    assert AutoTokenizer.from_pretrained(tmp_path / "saved").chat_template
    hub.failure = DOWN
    assert ModelSource("owner/model/runs/last").read_tokenizer().chat_template


def test_an_adapter_on_the_hub_brings_its_base(hub, llama, llama_folder, tmp_path):
    expected = trained(llama, tmp_path / "adapter")
    edit_json(tmp_path / "adapter/adapter_config.json", base_model_name_or_path="owner/base", revision="v1")
    hub.repos |= {"owner/base": llama_folder, "owner/adapter": tmp_path / "adapter"}
    for hub.failure in (None, DOWN):
        assert_close(logits_from("owner/adapter", revision="v2"), logits_of(expected, PROMPT))
    revisions = {tuple(address.split("/")[2:5:2]) for _, address in hub.requests if "/resolve/" in address}
    assert revisions == {("adapter", "v2"), ("base", "v1")}


def test_a_gguf_file_by_its_quantization(hub, tmp_path):
    (folder := tmp_path / "repo/Q4_K_M").mkdir(parents=True)
    metadata, tensors, model = converted(tiny())
    write(folder / "tiny-Q4_K_M.gguf", metadata, tensors, split_max_tensors=8)
    (folder.parent / "tiny-Q8_0.gguf").touch()
    hub.repos["owner/model"] = folder.parent
    for hub.failure, name in [(None, "owner/model:q4_k_m"), (None, "owner/model"), (DOWN, "hf.co/owner/model:Q4_K_M")]:
        assert_close(logits_from(name), logits_of(model, PROMPT))
    assert not [address for _, address in hub.requests if "Q8_0" in address]
    assert ModelSource(ModelSource.resolve(f"{folder.parent}:Q4_K_M")).read_config({}).vocab_size == 101


FILES = ["m-BF16.gguf", "m.f16.gguf", "mmproj-F16.gguf", "m-Q4_K_M.gguf", "m-UD-Q4_K_M.gguf", "m-Q4_K_S.gguf"]
FILES += ["m-UD-Q4_K_XL.gguf", "m-IQ4_XS.gguf", "a-Q8_0.gguf", "b-Q8_0.gguf", "README.md"]


@pytest.mark.parametrize(
    ("tag", "chosen"),
    [("F16", "m.f16.gguf"), ("latest", "m-Q4_K_M.gguf"), ("UD-Q4_K_M", FILES[4]), ("Q4_K_XL", "m-UD-Q4_K_XL.gguf")],
)
def test_a_tag_names_one_file(tag, chosen):
    assert choose_file(FILES, tag, "owner/model") == chosen


@pytest.mark.parametrize(("tag", "cause"), [("Q8_0", "several"), ("Q4_K", "no GGUF"), ("Q4_XS", "no GGUF")])
def test_a_tag_is_never_guessed_at(tag, cause):
    with pytest.raises(sw.ShardwiseError, match=f"{cause}.*a-Q8_0.gguf"):
        choose_file(FILES, tag, "owner/model")
