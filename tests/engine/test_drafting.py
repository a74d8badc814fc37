"""The scheduler, the executor and the drafters around a pretend model, whose cache holds each slot's whole prefix."""

import random

import numpy as np
import pytest

import shardwise as sw
from shardwise.backends.cache_spec import CacheGroups, Reach
from shardwise.backends.interface import FREED, Capacity
from shardwise.backends.model_runner import Logits, ModelRunner
from shardwise.distributed.collectives.subgroups import Single
from shardwise.engine.executor import Executor
from shardwise.engine.sampled_model import SampledModel
from shardwise.engine.scheduler import Scheduler
from shardwise.engine.speculative.drafters import EagleDrafter, ModelDrafter
from shardwise.engine.speculative.speculator import Room, Speculator
from shardwise.protocol.draft_tree import SpeculativeConfig, read_shape
from shardwise.protocol.messages import Embedded, Request, SamplingMetadata, Update

VOCABULARY, TREE = range(5), {0: [1, 2], 1: [3, 4], 2: [5], 3: [6], 5: [7]}


def next_token(tokens):
    """Mostly a function of the last two, so that n-grams are often right."""
    return hash(tuple(tokens[-2:] if hash(tuple(tokens)) % 4 else tokens)) % 5


class Pretend(ModelRunner):
    """A draft's `misses` are the prefixes after which the right token is only its second choice."""

    def __init__(self, capacity, misses=lambda tokens: False, features=None):
        self.capacity, self.misses, self.features = capacity, misses, features
        self.cache, self.computed, self.steps, self.is_head = {}, 0, 0, False

    def run(self, chunks, capturing=False, picks=()):
        assert 0 < sum(len(chunk.tokens) for chunk in chunks) <= self.capacity.step_tokens
        assert sum(chunk.outputs for chunk in chunks) <= self.capacity.step_outputs
        assert len(chunks) <= self.capacity.step_outputs + 1  # the cuda backend's tables hold no more
        assert all(chunk.vectors is None or len(chunk.vectors) == len(chunk.tokens) for chunk in chunks)
        for source, target in (pair for chunk in chunks for pair in chunk.copies):
            self.cache |= {(target, i): self.cache.get((source, i)) for i in range(16)}
        logits, shared = [], []
        for chunk in chunks:
            texts = self.texts_of(chunk)
            shared += texts
            for text in texts[len(texts) - chunk.outputs :]:
                logits.append(
                    np.eye(5)[next_token(text)] + 2 * self.misses(text) * np.eye(5)[(next_token(text) + 1) % 5]
                )
        self.computed, self.steps = self.computed + len(shared), self.steps + 1
        states = [] if self.features is None else [np.array([[self.number(text)] for text in shared], np.float32)]
        return Logits(np.array(logits, np.float32).reshape(-1, 5), states)

    def number(self, text):
        self.features.append(text)
        return len(self.features) - 1

    def texts_of(self, chunk):
        if self.is_head:
            texts = [
                (*self.features[int(row[0])], token) for row, token in zip(chunk.vectors, chunk.tokens, strict=True)
            ]
            assert [len(text) - 2 for text in texts] == chunk.positions()
            return texts
        [texts] = {tuple(self.attend(chunk, group)) for group in range(len(self.capacity.groups))}
        return texts

    def attend(self, chunk, group):
        table, reach = chunk.tables[group], self.capacity.groups.reaches[group]
        slots = [(table[p // 16], p % 16) for p in range(chunk.start + len(chunk.tokens))]
        before = self.cache[slots[chunk.start - 1]][1] if chunk.start else ()
        for p in range(chunk.start):
            if not reach or p < reach.first or p > chunk.start - reach.last:
                assert self.cache[slots[p]] == (group, before[: p + 1])
        texts, first = [], len(chunk.tokens) - len(chunk.parents)
        for index, token in enumerate(chunk.tokens):
            parent = index - 1 if index < first else first + chunk.parents[index - first]
            texts.append((*(texts[parent] if parent >= 0 else before), token))
        assert FREED not in table[chunk.start // 16 :]
        self.cache |= zip(slots[chunk.start :], [(group, text) for text in texts], strict=True)
        return texts


class Engine:
    def __init__(self, capacity, kind=None, shape=4, misses=lambda tokens: False, token_cost=0.02):
        speculation = kind and SpeculativeConfig(kind, read_shape(shape, kind), 0.1 * (kind != "ngram"), token_cost)
        self.model = Pretend(capacity, features=[] if kind == "eagle" else None)
        self.draft = Pretend(capacity, misses=misses, features=self.model.features)
        self.draft.is_head = kind == "eagle"
        kind_of_drafter = {"model": ModelDrafter, "eagle": EagleDrafter}.get(kind)
        self.drafter = kind_of_drafter and kind_of_drafter(SampledModel(self.draft, Single(), VOCABULARY), capacity)
        self.scheduler = Scheduler(capacity, None, speculation)
        self.executor = Executor(SampledModel(self.model, Single(), VOCABULARY), Single(), None, self.drafter)
        self.results = {}

    def step(self):
        for update in self.scheduler.advance(self.executor.execute(self.scheduler.schedule())):
            self.results.setdefault(update.id, Update(update.id)).extend(update)

    def run(self, requests):
        self.scheduler.add(requests)
        while self.scheduler.has_work:
            self.step()
        return [self.results[each.id] for each in requests]


def expected_for(request):
    tokens = list(request.prompt)
    while len(tokens) < len(request.prompt) + request.sampling.max_tokens:
        tokens.append(next_token(tokens))
        if tokens[-1] in request.sampling.stop_ids:
            break
    return tokens[len(request.prompt) :]


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize(
    ("kind", "others"),
    [*((kind, ()) for kind in (None, "ngram", "model", "eagle")), (None, (None,)), ("ngram", (Reach(0, 5), None))],
)
def test_every_token_reads_its_own_prefix(kind, others, seed):
    generator = random.Random(seed)
    reach = (
        Reach(generator.choice([0, 3]), generator.choice([2, 16, 21])) if seed % 2 and kind in (None, "ngram") else None
    )
    groups = CacheGroups((reach, *others))
    blocks = generator.choice([reach.least_blocks(16) if reach else 6, 9, 40])
    if others:  # a text may go on from several earlier ones
        blocks = groups.blocks_held(320 if reach else 96, 16) + generator.choice([0, 3, 80])
    capacity = Capacity(generator.choice([20, 64]), generator.choice([3, 20]), blocks, groups=groups)
    engine = Engine(capacity, kind, generator.choice([4, TREE]), lambda tokens: hash(tokens) % 3 == 0)
    stem, requests = generator.choices(VOCABULARY, k=150 if reach else 50), {}
    for index in range(16):
        prompt = stem[: generator.randint(0, len(stem))] + generator.choices(VOCABULARY, k=generator.randint(1, 2))
        sampling = SamplingMetadata(generator.randint(1, 40), stop_ids=frozenset({generator.choice([4, 99, 99])}))
        embedded = Embedded(1 + index, len(prompt), np.zeros((len(prompt), 1))) if index % 4 == 3 else None
        requests[index] = Request(index, prompt, sampling, 0, index % 2, embedded=embedded, is_continued=index % 3 == 0)
        engine.scheduler.add([requests[index]])
        engine.step()
        if generator.random() < 0.2:
            engine.scheduler.remove(requests.pop(generator.choice(list(requests))).id)
        if requests and (last := requests[max(requests)]).is_continued and last.id in engine.results:
            stem = last.prompt + engine.results[last.id].token_ids if reach else stem
    engine.run([])
    assert {index: engine.results[index].token_ids for index in requests} == {
        index: expected_for(request) for index, request in requests.items()
    }
    assert bool(kind) == (sum(each.accepted for each in engine.results.values()) > 0)
    assert engine.scheduler.cache.free == blocks


@pytest.mark.parametrize("kind", ["model", "eagle"])
def test_a_perfect_draft_is_always_accepted_and_reads_each_token_once(kind):
    engine = Engine(Capacity(64, 20, 40), kind)
    [result] = engine.run([Request(0, [1] * 100, SamplingMetadata(101))])
    assert (result.drafted, result.accepted, engine.model.steps) == (80, 80, 2 + 20)
    assert engine.draft.computed <= (
        200 if kind == "model" else 260
    )  # a head reads its draft tokens again, with true features


def test_a_head_reads_a_prompt_that_is_only_cached_for_later():
    engine = Engine(Capacity(64, 20, 40), "eagle")
    engine.run([Request(0, [1] * 100, SamplingMetadata(1))])
    assert engine.draft.computed >= 96


def test_a_draft_whose_logits_are_not_finite_is_given_up():
    engine, request = (
        Engine(Capacity(64, 20, 40), "model", misses=lambda tokens: np.nan),
        Request(0, [1], SamplingMetadata(300)),
    )
    [result] = engine.run([request])
    assert (result.token_ids, result.drafted) == (expected_for(request), 0)
    assert engine.draft.steps < 50


def test_a_stream_has_all_the_tokens_before_an_error():
    engine, request = Engine(Capacity(64, 20, 40), "model"), Request(0, [1], SamplingMetadata(20), incremental=True)
    engine.model.misses = lambda tokens: np.nan if len(tokens) == 4 else 0
    engine.scheduler.add([request])
    engine.step()
    *pieces, last = engine.scheduler.advance(engine.executor.execute(engine.scheduler.schedule()))
    assert [each.token_ids for each in pieces] == [[token] for token in expected_for(request)[1:3]]
    assert last.error
    assert not last.token_ids


def test_a_tree_catches_second_choices():
    accepted = [
        Engine(Capacity(64, 20, 40), "model", shape, misses=lambda tokens: hash(tokens) % 3 == 0)
        .run([Request(0, [1], SamplingMetadata(200))])[0]
        .accepted
        for shape in (3, TREE)
    ]
    assert accepted[1] > accepted[0] > 100


def test_drafts_shrink_to_none_with_the_acceptance_rate_and_the_batch():
    engine = Engine(Capacity(64, 20, 40), "model", misses=lambda tokens: True)
    [result] = engine.run([Request(0, [1], SamplingMetadata(500))])
    assert result.accepted == 0 < result.drafted < 70
    drafted = []
    for count in (1, 8, 60):
        engine = Engine(Capacity(512, 128, 400), "model", misses=lambda tokens: hash(tokens) % 4 == 0, token_cost=0.08)
        drafted.append(
            sum(
                each.drafted
                for each in engine.run(
                    [Request(i, [i % 5, i // 5 % 5, i // 25], SamplingMetadata(40)) for i in range(count)]
                )
            )
            / count
        )
    assert drafted[0] > drafted[1] > 10 * drafted[2]


def test_a_draft_that_has_paid_is_soon_tried_again():
    speculator = Speculator(SpeculativeConfig("model", read_shape(1, "model"), 0.15, 0.01))
    drafted = []
    for is_right in [False] * 1100 + [True] * 4000 + [False] * 300:
        drafted.append(bool(speculator.plan({0: Room([1, 2], 9)}, 1, 9)))
        if drafted[-1]:
            speculator.learn(0, [0] * is_right)
    given_up = drafted.index(False, -300)
    assert any(drafted[given_up : given_up + 50])


def test_a_smaller_batch_is_judged_anew():
    speculator = Speculator(SpeculativeConfig("model", read_shape(1, "model"), 0.7, 0.01))
    assert not speculator.plan({index: Room([1, 2], 9) for index in range(50)}, 50, 50)
    assert speculator.can_sit_out(50)
    assert not speculator.can_sit_out(1)
    assert speculator.plan({0: Room([1, 2], 9)}, 1, 50)


def test_a_continued_request_computes_only_its_new_token():
    engine, prompt = Engine(Capacity(64, 20, 40)), [1] * 14
    engine.run([Request(0, prompt, SamplingMetadata(1), is_continued=True)])
    for length in range(1, 30):
        beams = [
            Request(3 * length + i, [*prompt, *[2] * (length - 1), i], SamplingMetadata(1), is_continued=True)
            for i in range(3)
        ]
        assert [each.token_ids for each in engine.run(beams)] == list(map(expected_for, beams))
    assert engine.model.computed == 14 + 3 * 29


@pytest.mark.parametrize(
    "tree",
    [
        *({}, {0: [1], 1: [0]}, {0: [1, 1]}, {0: [1], 2: [3]}, {0: [1], 2: [3], 3: [2]}, {0: 1}, {0: range(1, 65)}),
        *({0: {1: [2]}}, {0: "12"}, {0: [1.5]}, {0: [1], "0": [2]}),
    ],
)
def test_what_is_no_tree(tree):
    with pytest.raises(sw.ShardwiseError, match="draft_tokens"):
        read_shape(tree, "model")
