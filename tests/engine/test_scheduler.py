"""The scheduler against a pretend model, whose cache holds each position's whole prefix."""

import pickle
import random
from collections import Counter
from dataclasses import replace

import pytest

from shardwise.backends.cache_spec import CacheGroups, Reach
from shardwise.backends.interface import FREED, Capacity
from shardwise.engine.scheduler import Scheduler
from shardwise.protocol.messages import Request, SamplingMetadata, Update


def next_token(tokens):
    return hash(tuple(tokens)) % 23


class PretendRanks:
    def __init__(self, capacity, steps_ahead=0, stages=1):
        self.capacity, self.scheduler, self.steps_ahead = capacity, Scheduler(capacity, stages=stages), steps_ahead
        self.stages, self.in_flight, self.sizes, self.chunks = stages, [], [], []
        self.cache, self.tokens, self.finished, self.computed, self.sampled, self.ran_ahead = {}, {}, {}, 0, [], 0

    def step(self):
        step = self.scheduler.schedule()
        if self.stages > 1:
            self.in_flight += [self.run(step)] if step.chunks else []
            if len(self.in_flight) == self.stages or (self.in_flight and not step.chunks):
                self.advance(self.in_flight.pop(0))
            return
        if not step.chunks:
            return
        results = self.run(step)
        for left in range(self.steps_ahead, -1, -1):
            is_awaited = any(each.prompt_logprobs for each in results)
            step = self.scheduler.schedule_ahead(step) if left and not is_awaited else None
            later = step and self.run(step)
            self.advance(results)
            if not step:
                break
            results, self.ran_ahead = later, self.ran_ahead + 1

    def advance(self, results):
        for update in self.scheduler.advance(results):
            self.finished.setdefault(update.id, Update(update.id)).extend(update)

    def run(self, step):
        size = self.capacity.block_tokens
        self.sizes.append(len(step.chunks))
        self.chunks = step.chunks
        assert pickle.loads(pickle.dumps(step.chunks)) == step.chunks  # as the other ranks get them
        assert 0 < sum(len(chunk.tokens) for chunk in step.chunks) <= self.capacity.step_tokens
        assert sum(chunk.outputs for chunk in step.chunks) <= self.capacity.step_outputs
        assert len(step.chunks) <= self.capacity.step_outputs + 1
        for request_id in step.closed:
            del self.tokens[request_id]
        self.tokens |= {request.id: list(request.prompt) for request in step.opened}
        work = [
            (chunk, chunk.request, self.tokens[chunk.request], chunk.start + len(chunk.tokens)) for chunk in step.chunks
        ]
        for source, target in (pair for chunk in step.chunks for pair in chunk.copies):
            self.cache |= {(target, slot): self.cache.get((source, slot)) for slot in range(size)}
        for chunk, _, tokens, end in work:
            assert [self.sampled[-1 - each] if each < 0 else each for each in chunk.tokens] == tokens[chunk.start : end]
            self.computed += len(chunk.tokens)
            for group, table in enumerate(chunk.tables):
                assert FREED not in table[chunk.start // size :]
                self.cache |= {(table[p // size], p % size): (group, tokens[: p + 1]) for p in range(chunk.start, end)}
        results, self.sampled = [], []
        for chunk, request_id, tokens, end in work:
            for group, (table, reach) in enumerate(zip(chunk.tables, self.capacity.groups.reaches, strict=True)):
                seen = (p for p in range(end) if not reach or p < reach.first or p > chunk.start - reach.last)
                assert all(self.cache[table[p // size], p % size] == (group, tokens[: p + 1]) for p in seen)
            scored = [{position: 0} for position in range(end - chunk.outputs, end) if position < len(tokens) - 1]
            new = [next_token(tokens)] if end == len(tokens) and chunk.outputs else []
            tokens += new
            self.sampled += [None] * len(scored) + new
            results.append(Update(request_id, new, prompt_logprobs=scored))
        return results

    def drain(self):
        while self.scheduler.has_work:
            self.step()


@pytest.mark.parametrize(("steps_ahead", "stages"), [(0, 1), (7, 1), (0, 2), (0, 5)])
@pytest.mark.parametrize(
    ("seed", "reaches"),
    [
        *((seed, (None,)) for seed in range(30)),
        *((seed, (Reach(0, 9), Reach(0, 9), None)) for seed in range(10)),
        *((seed, (Reach(2, 1), Reach(0, 33))) for seed in range(10, 16)),
    ],
)
def test_every_request_reads_its_own_prefix_and_ends_whole(seed, steps_ahead, stages, reaches):
    generator = random.Random(seed)
    capacity = Capacity(generator.choice([3, 20, 64]), generator.choice([1, 4, 64]), generator.choice([6, 9, 40]))
    capacity = replace(capacity, cache_blocks=capacity.cache_blocks // 3, spread=3) if seed % 3 == 0 else capacity
    if any(reaches):  # from just enough for the longest text, to room for many
        groups = CacheGroups(reaches)
        blocks = groups.blocks_held(95, capacity.block_tokens) + generator.choice([0, 2, 9, 100])
        capacity = replace(capacity, cache_blocks=blocks, groups=groups)
    ranks, stem, requests = PretendRanks(capacity, steps_ahead, stages), generator.choices(range(3), k=50), {}
    calls = generator.choice([1, 3, 100])
    for request_id in range(25):
        prompt = stem[: generator.randint(0, 50)] + generator.choices(range(3), k=generator.randint(1, 5))
        sampling = SamplingMetadata(
            max_tokens=generator.randint(1, 40), prompt_logprobs=generator.choice([None, None, 0])
        )
        requests[request_id] = Request(request_id, prompt, replace(sampling, stop_ids=frozenset({seed % 2 * 99})))
        if any(reaches) and generator.random() < 0.5:
            requests[request_id] = replace(requests[request_id], is_continued=True)
        ranks.scheduler.add([requests[request_id]], call=generator.randrange(calls))
        ranks.scheduler.pause(generator.randrange(calls), generator.random() < 0.4)
        ranks.step()
        if generator.random() < 0.2:
            ranks.scheduler.remove(requests.pop(generator.choice(list(requests))).id)
    ranks.drain()
    for call in range(calls):
        ranks.scheduler.pause(call, False)
    ranks.drain()
    for request in requests.values():
        tokens, update = list(request.prompt), ranks.finished[request.id]
        for _ in range(request.sampling.max_tokens):
            tokens.append(next_token(tokens))
            if tokens[-1] in request.sampling.stop_ids:
                break
        assert request.prompt + update.token_ids == tokens
        scored = range(len(request.prompt) - 1 if request.sampling.prompt_logprobs == 0 else 0)
        assert update.prompt_logprobs == [{position: 0} for position in scored]
    assert ranks.scheduler.cache.free == capacity.cache_blocks


@pytest.mark.parametrize("stages", [2, 4])
def test_stages_get_equal_parts_of_the_requests(stages):
    ranks = PretendRanks(Capacity(512, 64, 99), stages=stages)
    ranks.scheduler.add([Request(i, [i] * 5, SamplingMetadata(max_tokens=10)) for i in range(16)])
    for _ in range(stages):
        ranks.step()
    assert len(ranks.in_flight) == stages - 1
    ranks.drain()
    assert ranks.sizes == [16 // stages] * (10 * stages)


def test_the_chunks_of_one_prompt_follow_each_other_through_the_stages():
    ranks = PretendRanks(Capacity(32, 8, 99), stages=3)
    ranks.scheduler.add([Request(0, list(range(200)), SamplingMetadata(max_tokens=1))])
    ranks.step()
    ranks.step()
    assert (len(ranks.in_flight), ranks.computed) == (2, 64)


def test_room_is_reported_even_if_all_else_is_cancelled():
    scheduler = Scheduler(Capacity(32, 8, 9), stages=3)
    scheduler.add(
        [Request(0, [1], SamplingMetadata(max_tokens=9)), Request(1, [2, 3], SamplingMetadata(), wants="room")]
    )
    scheduler.schedule()
    scheduler.schedule()
    scheduler.remove(0)
    assert scheduler.has_work
    assert [update.id for update in scheduler.advance([])] == [1]
    assert not scheduler.has_work


def test_a_prefix_is_computed_once():
    ranks, prompt = PretendRanks(Capacity(512, 8, 40)), list(range(100))
    ranks.scheduler.add([Request(i, prompt, SamplingMetadata(max_tokens=1)) for i in range(3)])
    ranks.drain()
    ranks.scheduler.add([Request(3, [*prompt[:70], 0], SamplingMetadata(max_tokens=1))])
    ranks.drain()
    assert ranks.computed == 100 + 4 + 4 + 7


def like_gemma(cache_tokens, **options):
    """Five groups with a window of 32 to one without."""
    groups = CacheGroups((*[Reach(0, 32)] * 5, None))
    return PretendRanks(Capacity(64, 16, 6 * cache_tokens // 16, groups=groups), **options)


def cost_of(ranks, prompt, max_tokens=1, **options):
    """The tokens that were computed, and the text."""
    request_id, before = len(ranks.finished), ranks.computed
    ranks.scheduler.add([Request(request_id, prompt, SamplingMetadata(max_tokens=max_tokens), **options)])
    ranks.drain()
    return ranks.computed - before, prompt + ranks.finished[request_id].token_ids


def test_windows_leave_short_sequences_the_whole_cache():
    ranks = like_gemma(256)
    add_call(ranks, 0, 16, prompt_tokens=3, max_tokens=13)
    ranks.drain()
    assert ranks.sizes == [16] * 13


@pytest.mark.parametrize("steps_ahead", [0, 7])
def test_a_chat_that_is_longer_than_the_cache_goes_on_from_its_last_turn(steps_ahead):
    ranks = like_gemma(160, steps_ahead=steps_ahead)
    computed, text = cost_of(ranks, list(range(500)), 29)
    assert computed == 528
    cost_of(ranks, [7] * 10)
    assert cost_of(ranks, [*text, 1, 2, 3])[0] == 4


def test_a_hit_ends_where_the_windows_blocks_are_still_there():
    ranks = like_gemma(160)
    _, text = cost_of(ranks, list(range(500)))
    assert cost_of(ranks, [*text[:480], 1])[0] == 1
    assert cost_of(ranks, [*text[:100], 1])[0] == 101


def test_a_system_prompt_outlasts_the_text_after_it():
    ranks, system = like_gemma(320), list(range(100, 164))
    cost_of(ranks, [*system, *[1] * 250])
    cost_of(ranks, [2] * 250)
    assert cost_of(ranks, [*system, 3])[0] == 1


def test_copies_of_partial_blocks_survive_a_full_cache():
    ranks, text = like_gemma(16), [1]
    for _ in range(14):
        computed, text = cost_of(ranks, text, is_continued=True)
        assert computed == 1


def test_decoding_runs_ahead_and_its_blocks_are_reused():
    ranks = PretendRanks(Capacity(512, 8, 40), steps_ahead=99)
    ranks.scheduler.add(
        [Request(0, [1], SamplingMetadata(max_tokens=40)), Request(1, [2], SamplingMetadata(max_tokens=5))]
    )
    ranks.drain()
    assert (ranks.ran_ahead, ranks.computed) == (39, 45)
    ranks.scheduler.add([Request(2, [1, *ranks.finished[0].token_ids], SamplingMetadata(max_tokens=1))])
    ranks.drain()
    assert ranks.computed == 45 + 41 - 32


def test_running_ahead_never_delays_a_request_that_fits():
    ranks = PretendRanks(Capacity(512, 2, 40), steps_ahead=99)
    ranks.scheduler.add([Request(i, [i], SamplingMetadata(max_tokens=count)) for i, count in enumerate([50, 3, 3])])
    ranks.step()
    assert (ranks.sizes, ranks.ran_ahead) == ([2] * 6 + [1] * 44, 49)


def test_prompts_join_steps_that_run_ahead():
    ranks = PretendRanks(Capacity(20, 4, 60), steps_ahead=999)
    ranks.scheduler.add([Request(i, [i] * 7 * i, SamplingMetadata(max_tokens=3 + i)) for i in range(1, 12)])
    ranks.step()
    assert [len(ranks.finished[i].token_ids) for i in range(1, 12)] == list(range(4, 15))
    assert ranks.ran_ahead == len(ranks.sizes) - 1


def add_call(ranks, call, count, prompt_tokens=1, max_tokens=1000):
    """A request's id tells its call."""
    ids = range(1000 * call, 1000 * call + count)
    ranks.scheduler.add([Request(i, [i] * prompt_tokens, SamplingMetadata(max_tokens=max_tokens)) for i in ids], call)


def tokens_by_call(ranks):
    """Of the next step."""
    ranks.step()
    return Counter(chunk.request // 1000 for chunk in ranks.chunks for _ in chunk.tokens)


@pytest.mark.parametrize(
    ("sizes", "expected"),
    [
        ([128], [128]),
        ([128, 1], [4, 1]),
        ([128, 128], [64, 64]),
        ([500, 20], [20, 20]),
        ([128, 128, 1], [4, 4, 1]),
        ([128, *[1] * 30], [30, *[1] * 30]),
    ],
)
def test_a_call_that_fills_the_batch_makes_way_for_later_ones(sizes, expected):
    ranks = PretendRanks(Capacity(512, 128, 2000))
    for call, size in enumerate(sizes):
        add_call(ranks, call, size)
        ranks.step()
    assert tokens_by_call(ranks) == dict(enumerate(expected))


def test_a_calls_sequences_take_turns():
    ranks = PretendRanks(Capacity(512, 128, 200))
    add_call(ranks, 0, 12)
    ranks.step()
    add_call(ranks, 1, 1)
    for _ in range(6):
        ranks.step()
    assert [len(ranks.tokens[i]) for i in range(12)] == [4] * 12 and len(ranks.tokens[1000]) == 7


def test_a_long_prompt_runs_in_short_chunks_only_while_another_call_decodes():
    ranks = PretendRanks(Capacity(64, 16, 200))
    add_call(ranks, 0, 1, prompt_tokens=400)
    assert tokens_by_call(ranks) == {0: 64}
    add_call(ranks, 1, 1, prompt_tokens=20, max_tokens=3)
    assert [tokens_by_call(ranks) for _ in range(4)] == [{0: 32, 1: 20}, {0: 8, 1: 1}, {0: 8, 1: 1}, {0: 8}]
    add_call(ranks, 2, 1, prompt_tokens=20, max_tokens=1)  # the same client's next request
    assert tokens_by_call(ranks) == {0: 8, 2: 20}
    assert [tokens_by_call(ranks)[0] for _ in range(15)] == [8] * 14 + [64]


def test_a_prompts_late_tokens_count_for_more():
    ranks = PretendRanks(Capacity(1016, 16, 200))
    add_call(ranks, 0, 1)
    add_call(ranks, 1, 1, prompt_tokens=1100)
    assert [tokens_by_call(ranks)[1] for _ in range(4)] == [1015, 8, 8, 4]


@pytest.mark.parametrize(("steps_ahead", "stages"), [(0, 1), (2, 1), (0, 3)])
def test_a_call_that_fills_the_cache_gives_up_some(steps_ahead, stages):
    ranks = PretendRanks(Capacity(512, 128, 30), steps_ahead, stages)
    add_call(ranks, 0, 100, max_tokens=400)
    for _ in range(5):
        ranks.step()
    assert ranks.scheduler.cache.free == 0
    add_call(ranks, 1, 1, prompt_tokens=60, max_tokens=20)
    for _ in range(26 * stages):
        ranks.step()
    assert len(ranks.finished[1000].token_ids) == 20


def test_a_paused_call_is_no_work_and_gives_up_its_blocks_first():
    ranks = PretendRanks(Capacity(512, 8, 4))
    add_call(ranks, 0, 1, prompt_tokens=40, max_tokens=5)
    ranks.step()
    ranks.scheduler.pause(0, True)
    assert not ranks.scheduler.has_work
    add_call(ranks, 1, 1, prompt_tokens=40, max_tokens=20)
    ranks.drain()
    assert [len(each.token_ids) for each in ranks.finished.values()] == [1, 20]
    ranks.scheduler.pause(0, False)
    ranks.drain()
    assert len(ranks.finished[0].token_ids) == 5


def test_a_step_does_not_grow_with_the_blocks_behind_its_windows():
    def pickled_bytes(length):
        ranks = PretendRanks(Capacity(512, 8, 40, groups=CacheGroups((Reach(0, 20),))))
        ranks.scheduler.add([Request(0, [1] * length, SamplingMetadata(max_tokens=2))])
        ranks.drain()
        return len(pickle.dumps(ranks.chunks))

    assert pickled_bytes(1600) == pickled_bytes(320)
