import pickle

import numpy as np
import pytest

import shardwise as sw
from shardwise.frontend.llm import engine_of
from shardwise.protocol.logit_bias import LogitBias


@pytest.mark.parametrize("count", [3, 90])
def test_each_rank_adds_its_own_part(count):
    biases = {token: -np.inf if token == 41 else token / 7 for token in range(40, 40 + count)}
    for vocab_range in (range(42), range(42, 200), range(200, 300)):
        scores = np.ones(len(vocab_range))
        LogitBias.of(biases).add_to(scores, vocab_range)
        assert scores.tolist() == [1 + biases.get(token, 0) for token in vocab_range]


def test_all_prompts_share_one_copy_in_each_process(llm, monkeypatch):
    sent, send = [], engine_of(llm).client.pool.send
    monkeypatch.setattr(
        engine_of(llm).client.pool, "send", lambda rank, message: (sent.append(message), send(rank, message))
    )
    params = [sw.SamplingParams(logit_bias=dict.fromkeys(range(101), 1.0), stop_token_ids=range(50))] * 200
    llm.generate([[1]] * 200, params, max_tokens=1)
    samplings = [each.sampling for each in sent[0].requests]
    assert len({(id(each.logit_bias), id(each.stop_ids)) for each in samplings}) == 1
    assert len({each.seed for each in samplings}) == 200
    first, later = (pickle.loads(pickle.dumps(each)) for each in samplings[:2])  # as a rank gets them, steps apart
    assert first.logit_bias is later.logit_bias
