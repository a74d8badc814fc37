import json

import pytest
import torch
from transformers import AutoModelForSequenceClassification

from support.pooling import encoder, pair_tokenizer
from support.serving import serving, serving_with, statuses_of_fuzzed_requests

pytestmark = pytest.mark.slow

DOCUMENTS = ["Hi", "Another text", "long " * 50]
RERANK = {"query": "Why?", "documents": DOCUMENTS}


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("reranker"), pair_tokenizer()
    model = encoder(folder, "bert", AutoModelForSequenceClassification, tokenizer, num_labels=1)
    pairs = (tokenizer("Why?", each, truncation=True, max_length=64, return_tensors="pt") for each in DOCUMENTS)
    with serving(folder, "--tp", "1") as server:
        yield server, torch.cat([model(**each).logits[0].sigmoid() for each in pairs])


def post(server, path, body):
    status, text = server.fetch(path, body)
    assert status == 200, text
    return json.loads(text)


def test_rerank_in_the_shape_of_cohere_and_jina(reranker):
    server, scores = reranker
    reply = post(server, "/v1/rerank", RERANK | {"documents": [{"text": "Hi"}, *DOCUMENTS[1:]], "top_n": 2})
    best = scores.topk(2)
    assert [each["index"] for each in reply["results"]] == best.indices.tolist()
    assert [each["relevance_score"] for each in reply["results"]] == pytest.approx(best.values.tolist(), abs=1e-5)
    assert all(each["document"] == {"text": DOCUMENTS[each["index"]]} for each in reply["results"])
    assert reply["usage"] == {"prompt_tokens": 9 + 19 + 64, "total_tokens": 92, "truncated_inputs": 1}
    assert [list(each) for each in post(server, "/v2/rerank", RERANK)["results"]] == [
        ["index", "relevance_score", "truncated"]
    ] * 3


def test_score_and_classify_in_the_shape_of_vllm(reranker):
    server, scores = reranker
    expected = pytest.approx(scores.tolist(), abs=1e-5)
    for body in ({"queries": "Why?", "documents": DOCUMENTS}, {"text_1": ["Why?"] * 3, "text_2": DOCUMENTS}):
        assert [each["score"] for each in post(server, "/score", body)["data"]] == expected
    reply = post(server, "/classify", {"input": [["Why?", each] for each in DOCUMENTS], "truncate_prompt_tokens": -1})
    assert [each["probs"][0] for each in reply["data"]] == expected
    assert {(each["label"], each["num_classes"]) for each in reply["data"]} == {("LABEL_0", 1)}


@pytest.mark.parametrize(
    ("path", "body", "named"),
    [
        ("rerank", RERANK | {"query": ""}, "query"),
        ("rerank", RERANK | {"documents": [{"image": "a"}]}, "documents"),
        ("rerank", RERANK | {"documents": ["a"] * 2049}, "documents"),
        ("rerank", RERANK | {"documents": ["\ud800"]}, "tokenizer can read"),
        ("rerank", RERANK | {"truncate": False}, "index 2 has more than the 64 tokens"),
        ("rerank", RERANK | {"truncate_prompt_tokens": 0}, "truncate_prompt_tokens"),
        ("rerank", RERANK | {"prompt_name": "query"}, "prompt_name"),
        ("score", {"queries": "a", "text_1": "b", "documents": "c"}, "text_1"),
        ("classify", {"input": DOCUMENTS}, "truncate"),
        ("embeddings", {"input": "a"}, "embeddings"),
    ],
)
def test_bad_requests_name_the_fault(reranker, path, body, named):
    status, text = reranker[0].fetch(f"/v1/{path}", body)
    assert (status, named in text) == (400, True), text


@pytest.mark.exhaustive
def test_a_reranker_does_not_answer_in_a_classifiers_place(tmp_path):
    for name, labels in {"reranker": 1, "classifier": 2}.items():
        encoder(tmp_path / name, "bert", AutoModelForSequenceClassification, pair_tokenizer(), num_labels=labels)
    with serving_with(tmp_path / "reranker", named := str(tmp_path / "classifier"), "--tp", "1") as server:
        status, text = server.fetch("/classify", {"input": "Hi"})
        assert (status, named in text) == (400, True)
        assert post(server, "/classify", {"input": "Hi", "model": named})["data"][0]["num_classes"] == 2


def test_the_routes_need_the_key(reranker):
    paths = ["/rerank", "/v1/rerank", "/v2/rerank", "/score", "/classify"]
    assert {reranker[0].fetch(path, RERANK, key="wrong")[0] for path in paths} == {401}


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("path", "sound"), [("rerank", RERANK), ("score", {"queries": "a", "documents": "b"}), ("classify", {"input": "a"})]
)
def test_no_request_is_a_server_error(reranker, path, sound):
    assert {200, 400} <= statuses_of_fuzzed_requests(reranker[0], f"/v1/{path}", sound) <= {200, 400, 404}
