"""The scheduler against a pretend hybrid model. Its state is all the tokens so far, and so is each cached position."""

import random
from dataclasses import replace

import pytest

from shardwise.backends.cache_spec import CacheGroups, Reach
from shardwise.backends.interface import NO_STATE, Capacity
from shardwise.engine.scheduler import Scheduler
from shardwise.engine.speculative.checks import checks_of, chunks_to_run
from shardwise.errors import ShardwiseError
from shardwise.protocol.draft_tree import SpeculativeConfig, chain_length, read_shape
from shardwise.protocol.messages import Request, SamplingMetadata, Update

AMPLE = Capacity(512, 64, 999, state_slots=32)
TREE = {0: [1, 2], 1: [3, 4], 2: [5], 3: [6]}
TEXT = random.Random(0).choices(range(100, 200), k=2000)


def next_token(tokens):
    return hash(tuple(tokens)) % 11


def continued(request):
    tokens = list(request.prompt)
    for _ in range(request.sampling.max_tokens):
        tokens.append(next_token(tokens))
        if tokens[-1] in request.sampling.stop_ids:
            break
    return tokens


class PretendRanks:
    def __init__(self, capacity, mode="plain", seed=0):
        self.capacity, self.mode, self.generator = capacity, mode, random.Random(seed)
        self.stages = 3 if "stages" in mode else 1
        shape = read_shape(TREE if "tree" in mode else 4, "model")
        speculation = SpeculativeConfig("model", shape, 0, 0) if "tree" in mode or "chain" in mode else None
        self.scheduler = Scheduler(capacity, speculation=speculation, stages=self.stages)
        self.pages, self.slots, self.tokens, self.requests, self.finished, self.failing = {}, {}, {}, {}, {}, set()
        self.in_flight, self.sampled, self.computed, self.cancelled = [], [], 0, set()
        self.cancelling = 0.0

    def add(self, prompt, call=None, max_tokens=1, **fields):
        sampling = fields.pop("sampling", SamplingMetadata(max_tokens=max_tokens))
        self.requests[len(self.requests)] = request = Request(len(self.requests), prompt, sampling, **fields)
        self.scheduler.add([request], call)
        return request

    def cost_of(self, *prompts, **fields):
        """How many tokens are computed for these, as one call."""
        before = self.computed
        for prompt in prompts:
            self.add(prompt, call=-1, **fields)
        self.drain()
        return self.computed - before

    def drain(self):
        for _ in range(20_000):
            if not self.scheduler.has_work:
                return
            self.step()
        raise AssertionError("the scheduler makes no progress")

    def step(self):
        step = self.scheduler.schedule()
        self.in_flight += [self.run(step)] if step.chunks else []
        while self.mode == "ahead" and step.chunks and self.generator.random() < 0.9:
            if self.generator.random() < self.cancelling:  # while its step runs
                self.cancelled.add(victim := self.generator.choice(step.chunks).request)
                self.scheduler.remove(victim)
            are_sampled = all(self.requests[each.id].wants == "tokens" for each in self.in_flight[0])
            if not (step := are_sampled and self.scheduler.schedule_ahead(step)):
                break
            self.in_flight.append(self.run(step))
            self.advance(self.in_flight.pop(0))
        if len(self.in_flight) == self.stages or not step or not step.chunks:
            self.advance(self.in_flight.pop(0) if self.in_flight else [])

    def advance(self, results):
        for update in self.scheduler.advance(results):
            self.finished.setdefault(update.id, Update(update.id)).extend(update)
            if update.answers and update.id not in self.cancelled:
                self.transfer(self.requests[update.id], *update.answers[0])

    def transfer(self, request, tables, slot):
        """As the caller does for a cache file."""
        size, tokens = self.capacity.block_tokens, tuple(request.prompt)
        if request.wants == "cache":
            assert self.slots[slot] == tokens
        else:
            self.slots[slot] = tokens[:-1]
            for group, table in enumerate(tables):
                self.pages |= {(table[p // size], p % size): (group, tokens[: p + 1]) for p in range(len(tokens) - 1)}
        self.scheduler.remove(request.id, is_filled=request.wants == "room")

    def run(self, step):
        size = self.capacity.block_tokens
        assert not {each.id for results in self.in_flight for each in results} & {*step.closed} or not step.is_ahead
        self.tokens |= {request.id: list(request.prompt) for request in step.opened}
        drafts = {key: self.filled(draft, self.tokens[key]) for key, draft in step.drafts.items()}
        chunks = chunks_to_run(step.chunks, checks_of(drafts), None)
        for source, target in (pair for chunk in chunks for pair in chunk.copies):
            self.pages |= {(target, place): self.pages.get((source, place)) for place in range(size)}
        for chunk in chunks:
            written = {segment.target for segment in chunk.segments}
            assert written <= set(range(self.capacity.state_slots))
            assert not any(written & {*s[1:]} for other in chunks if other is not chunk for s in other.segments)
        states = [self.recur(chunk) for chunk in chunks]
        results, self.sampled = [], []
        for chunk, own in zip(step.chunks, states, strict=True):
            tokens, end = self.tokens[chunk.request], chunk.start + len(chunk.tokens)
            tokens += [-1] * (end - len(tokens))  # it ran ahead of an error
            assert own[len(chunk.tokens) - 1] == tuple(tokens[:end])
            for group, (table, reach) in enumerate(zip(chunk.tables, self.capacity.groups.reaches, strict=True)):
                for p in range(max(0, chunk.start + 1 - reach.last) if reach else 0, end):
                    assert self.pages[table[p // size], p % size] == (group, tuple(tokens[: p + 1]))
            results.append(update := Update(chunk.request))
            if end == len(tokens) and self.requests[chunk.request].wants == "tokens":
                self.sample(update, drafts.get(chunk.request, ()), own[len(chunk.tokens) :])
            self.sampled += [None] * (chunk.outputs - 1) + (update.token_ids or [-1])[: chunk.outputs]
        return results

    def filled(self, draft, tokens):
        """The first child of each node has a token that is often right."""
        texts, nodes, misses = {-1: [*tokens, next_token(tokens)]}, [], {}
        for index, node in enumerate(draft):
            before = [*tokens] if node.parent < 0 else texts[node.parent]
            miss = misses.setdefault(node.parent, self.generator.choice([0, 0, 0, -1, 1]))
            texts[index] = [*before, (next_token(before) + node.choice + miss) % 11]
            nodes.append(node._replace(token=texts[index][-1]))
        return tuple(nodes)

    def recur(self, chunk):
        """The state after each token."""
        tokens = [self.sampled[-1 - each] if each < 0 else each for each in chunk.tokens]
        size, states, self.computed = self.capacity.block_tokens, [], self.computed + len(tokens)
        for count, source, target in chunk.segments:
            assert count > 0
            state = () if source == NO_STATE else self.slots[source]
            for token in tokens[len(states) :][:count]:
                states.append(state := (*state, token))
            self.slots[target] = state
        for p, state in zip(range(chunk.start, chunk.start + len(tokens)), states, strict=True):
            self.pages |= {(table[p // size], p % size): (group, state) for group, table in enumerate(chunk.tables)}
        return states

    def sample(self, update, draft, states):
        tokens, node = self.tokens[update.id], -1
        update.drafted = len(draft)
        if update.id in self.failing and len(tokens) > len(self.requests[update.id].prompt) + 2:
            update.error = ShardwiseError("no usable logits")
            return
        while True:
            tokens.append(next_token(tokens))
            update.token_ids.append(tokens[-1])
            node = next((i for i, each in enumerate(draft) if (each.parent, each.token) == (node, tokens[-1])), None)
            if node is None:
                break
            assert states[node] == tuple(tokens)
            update.path.append(node)
            if tokens[-1] in self.requests[update.id].sampling.stop_ids:
                break
        update.in_cache = sum(each < chain_length(draft) for each in update.path)


@pytest.mark.parametrize("mode", ["plain", "ahead", "stages", "chain", "tree", "tree in stages"])
@pytest.mark.parametrize("seed", range(12))
def test_every_request_has_its_own_state_whatever_happens_to_the_others(seed, mode):
    generator = random.Random(seed)
    choose, groups = generator.choice, CacheGroups((None, Reach(0, 9)) if seed % 3 == 0 else (None,))
    capacity = Capacity(choose([7, 20, 200]), choose([4, 64]), 0, spread=1 + seed % 5 // 4, groups=groups)
    blocks = len(groups) * (-(-100 // capacity.block_tokens) + choose([0, 6, 99]))
    capacity = replace(capacity, cache_blocks=blocks, state_slots=choose([2, 5, 12, 50]))
    ranks, texts, calls = PretendRanks(capacity, mode, seed), [generator.choices(range(3), k=40)], choose([1, 3, 30])
    ranks.cancelling = 0.02
    for _ in range(40):
        text = choose(texts[-4:])  # a next turn, a fork, or the same prompt again
        prompt = text[: choose([75, 75, len(text) - 1, generator.randint(1, 75)]) or 1][:75] + choose(
            [[], [1], [2, 0, 1]]
        )
        stop_ids, scored = frozenset(choose([[], [0]])), choose([None] * 5 + [0])
        sampling = SamplingMetadata(choose([1, 1, 5, 20]), stop_ids=stop_ids, prompt_logprobs=scored)
        wants = choose(["tokens"] * 8 + ["cache", "room"])
        sampling = sampling if wants == "tokens" else SamplingMetadata()
        request = ranks.add(
            prompt, generator.randrange(calls), sampling=sampling, wants=wants, is_continued=generator.random() < 0.3
        )
        texts += [prompt, continued(request)]
        ranks.failing |= {request.id} if generator.random() < 0.1 else set()
        ranks.scheduler.pause(generator.randrange(calls), generator.random() < 0.2)
        for _ in range(choose([0, 1, 3, 12])):
            ranks.step()
        if generator.random() < 0.2:
            ranks.cancelled.add(victim := choose(list(ranks.requests)[-5:]))
            ranks.scheduler.remove(victim)
    ranks.drain()
    for call in range(calls):
        ranks.scheduler.pause(call, False)
    ranks.drain()
    for request in ranks.requests.values():
        if request.id not in ranks.cancelled | ranks.failing:
            assert request.prompt + ranks.finished[request.id].token_ids == continued(request)
    assert (ranks.scheduler.cache.free, ranks.scheduler.cache.states.free) == (blocks, capacity.state_slots)


@pytest.mark.parametrize("mode", ["plain", "ahead", "chain"])
def test_a_next_turn_computes_only_what_is_new(mode):
    ranks = PretendRanks(AMPLE, mode)
    ranks.cost_of(TEXT[:301], max_tokens=20)
    assert ranks.cost_of([*continued(ranks.requests[0]), 7, 8]) <= 3
    assert ranks.cost_of([*TEXT[:301], 50, 51]) == 2


@pytest.mark.parametrize("length", [295, 296, 304, 311])
def test_a_template_may_rewrite_the_end_of_the_last_prompt(length):
    ranks = PretendRanks(AMPLE)
    ranks.cost_of(TEXT[:length], max_tokens=5)
    assert ranks.cost_of([*TEXT[: length - 8], 1]) <= 16


def test_samples_and_prompts_of_one_call_compute_what_they_share_once():
    assert PretendRanks(AMPLE).cost_of(*[TEXT[:600]] * 40) <= 600 + 39 * 24
    assert PretendRanks(AMPLE).cost_of(*(TEXT[:592] + [each] * 50 for each in range(40))) == 592 + 40 * 50


def test_a_system_prompt_gets_a_snapshot_the_second_time():
    ranks = PretendRanks(AMPLE)
    assert [ranks.cost_of(TEXT[:160] + [each] * 50) for each in range(3)] == [210, 210, 50]


def test_rounds_compute_one_token_each_and_leave_other_snapshots_alone():
    ranks, beams = PretendRanks(replace(AMPLE, state_slots=12)), [TEXT[:50]]
    ranks.cost_of(TEXT[100:200])
    ranks.cost_of(*beams, is_continued=True)
    for _ in range(40):
        beams = [[*beams[0], 1], [*beams[0], 2], [*beams[-1], 3]]
        assert ranks.cost_of(*beams, is_continued=True) == 3
    assert ranks.cost_of(TEXT[100:201]) == 1


def test_a_rejected_draft_is_not_computed_again():
    ranks = PretendRanks(AMPLE, "chain")
    cost, update = ranks.cost_of(TEXT[:10], max_tokens=60), ranks.finished[0]
    assert update.drafted > 20
    assert cost < 10 + 50 + update.drafted


@pytest.mark.parametrize("is_paused", [False, True])
def test_a_small_call_gets_a_slot_from_a_large_one(is_paused):
    ranks = PretendRanks(replace(AMPLE, state_slots=4))
    for token in range(9):
        ranks.add([token], call=0, max_tokens=500)
    for _ in range(3):
        ranks.step()
    ranks.scheduler.pause(0, is_paused)
    small = ranks.add([50], call=1, max_tokens=2)
    for _ in range(4):
        ranks.step()
    assert len(ranks.finished[small.id].token_ids) == 2


def test_a_snapshot_is_passed_over_once_the_window_before_it_is_gone():
    ranks = PretendRanks(replace(AMPLE, step_tokens=16, cache_blocks=20, groups=CacheGroups((None, Reach(0, 9)))))
    ranks.cost_of(TEXT[:40], TEXT[:200])
    assert ranks.cost_of(TEXT[:201]) == 1
    assert ranks.cost_of([*TEXT[:180], 1]) == 181


def test_another_question_about_a_long_text_computes_little_of_it_again():
    ranks = PretendRanks(AMPLE)
    ranks.cost_of(TEXT[:900] + [1] * 50, max_tokens=5)
    assert ranks.cost_of(TEXT[:900] + [2] * 50) < 300


@pytest.mark.parametrize(("mode", "slots", "users"), [("chain", 5, 1), ("plain", 14, 4)])
def test_chats_keep_the_snapshots_that_they_need_where_slots_are_few(mode, slots, users):
    """The template rewrites the end of each prompt, and drops the reply."""
    ranks = PretendRanks(replace(AMPLE, state_slots=slots), mode)
    for length in range(100, 250, 50):
        costs = [ranks.cost_of([user, *TEXT[:length], 1, 2], max_tokens=6) for user in range(users)]
        assert length == 100 or max(costs) < 110
    assert any(each.drafted for each in ranks.finished.values()) == (mode == "chain")
