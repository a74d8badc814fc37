"""OpenAI's embeddings, Cohere's and Jina's rerank, and vLLM's score and classify."""

import base64
import threading
import time
import uuid
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from fastapi import APIRouter, Request, Response

from shardwise.frontend.pooling.call_options import CallOptions
from shardwise.frontend.pooling.classifier import Classifier
from shardwise.frontend.pooling.embedder import Embedder
from shardwise.frontend.pooling.model import PoolingModel, best_first
from shardwise.frontend.pooling.outputs import PoolingOutput
from shardwise.server.api_error import ApiError
from shardwise.server.bodies import JsonRoute, large_json
from shardwise.server.lease import Lease, fleet_of, lease_model
from shardwise.server.pooling_schemas import (
    ClassifyRequest,
    EmbeddingRequest,
    PoolingRequest,
    RerankRequest,
    ScoreRequest,
)
from shardwise.server.schemas import listed

router = APIRouter(route_class=JsonRoute)
Answer = tuple[Sequence[PoolingOutput], dict[str, Any]]  # all that the model computed, and the reply's own fields


@router.post("/v1/embeddings")
async def embeddings(body: EmbeddingRequest, http: Request) -> Response:
    lease = await lease_model(http, body.model, Embedder, "embeddings", len(inputs := listed(body.input)))

    def answer(options: CallOptions) -> Answer:
        results, written = lease.model.embed(inputs, options), list if body.encoding_format == "float" else _as_base64
        data = [_item(each, object="embedding", embedding=written(each.embedding)) for each in results]
        return results, {"object": "list", "data": data}

    return await _respond(http, lease, body, "embd", answer)


@router.post("/v1/rerank")
@router.post("/v2/rerank", include_in_schema=False)
@router.post("/rerank", include_in_schema=False)
async def rerank(body: RerankRequest, http: Request) -> Response:
    lease = await _lease_scorer(http, body.model, len(texts := body.texts))

    def answer(options: CallOptions) -> Answer:
        scores = lease.model.score(body.query, texts, options)
        # Cohere's second version returns no documents, and the others do unless they are told not to.
        returns = "/v2/" not in http.scope["path"] if body.return_documents is None else body.return_documents
        results = [
            _item(each, relevance_score=each.score, **({"document": {"text": texts[each.index]}} if returns else {}))
            for each in best_first(scores)[: body.top_n or None]
        ]
        return scores, {"results": results, "meta": {"tokens": {"input_tokens": _count_tokens(scores)}}}

    return await _respond(http, lease, body, "rerank", answer)


@router.post("/v1/score")
@router.post("/score", include_in_schema=False)
async def score(body: ScoreRequest, http: Request) -> Response:
    documents = [body.documents] if isinstance(body.documents, str) else body.documents
    lease = await _lease_scorer(http, body.model, len(documents))

    def answer(options: CallOptions) -> Answer:
        results = lease.model.score(body.queries, documents, options)
        return results, {"object": "list", "data": [_item(each, object="score", score=each.score) for each in results]}

    return await _respond(http, lease, body, "score", answer)


@router.post("/v1/classify")
@router.post("/classify", include_in_schema=False)
async def classify(body: ClassifyRequest, http: Request) -> Response:
    await _has_default_classifier(http, body.model)
    lease = await lease_model(http, body.model, Classifier, "classes", len(inputs := listed(body.input)))

    def answer(options: CallOptions) -> Answer:
        results = lease.model.classify(inputs, options)
        data = [_item(each, label=each.label, probs=each.probs, num_classes=len(each.probs)) for each in results]
        return results, {"object": "list", "data": data}

    return await _respond(http, lease, body, "classify", answer)


async def _lease_scorer(http: Request, name: str | None, documents: int) -> Lease[Any]:
    """Without a name, a cross-encoder goes before an embedder."""
    kind: Any = Classifier if await _has_default_classifier(http, name) else PoolingModel
    return await lease_model(http, name, kind, "scores", documents)


async def _has_default_classifier(http: Request, name: str | None) -> bool:
    """Refuses to choose among several. A reranker is a classifier too, and either would answer in the other's place."""
    await (fleet := fleet_of(http)).kinds_known.wait()
    names = [repr(each.name) for each in fleet.services if each.kind is Classifier and name is None]
    if len(names) > 1:
        raise ApiError(400, f"Set model to one of {', '.join(names)}.", "model")
    return bool(names)


async def _respond(
    http: Request, lease: Lease[Any], body: PoolingRequest, kind: str, answer: Callable[[CallOptions], Answer]
) -> Response:
    cancelled = threading.Event()  # a thread outlives its task
    http.state.cleanup.callback(cancelled.set)

    def work() -> Response:
        results, fields = answer(body.call_options(cancelled))
        lease.metrics.prompt_tokens.inc(tokens := _count_tokens(results))
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        usage["truncated_inputs"] = sum(each.truncated for each in results)
        head = {"id": f"{kind}-{uuid.uuid4().hex}", "created": int(time.time()), "model": lease.name}
        return large_json(head | fields | {"usage": usage})

    return await lease.in_own_thread(work)


def _item(result: PoolingOutput, **fields: Any) -> dict[str, Any]:
    return {"index": result.index, **fields, "truncated": result.truncated}


def _count_tokens(results: Sequence[PoolingOutput]) -> int:
    return sum(len(each.prompt_token_ids) for each in results)


def _as_base64(vector: list[float]) -> str:
    return base64.b64encode(np.array(vector, "<f4").tobytes()).decode()
