"""Scheduling prompts with images, against a pretend model whose cache holds what each position has seen."""

import random

import numpy as np
import pytest

from shardwise.backends.cache_spec import CacheGroups, Reach
from shardwise.backends.interface import NO_TOKEN, Capacity
from shardwise.engine.scheduler import Scheduler
from shardwise.protocol.images import ImageFeatures, Images
from shardwise.protocol.messages import Request, SamplingMetadata, Update
from shardwise.sharding.ranges import runs_of

PLACEHOLDER, IMAGE, WINDOW = 1, 40, 8


def request_of(number, parts):
    """A list is text, and a number is an image, each of whose vectors is that number."""
    ids = [token for part in parts for token in (part if isinstance(part, list) else [PLACEHOLDER] * IMAGE)]
    places = [place for place, token in enumerate(ids) if token == PLACEHOLDER]
    found = [
        (1 << 128 | part, ImageFeatures(np.full((IMAGE, 1), part, np.float32), np.zeros((IMAGE, 3), np.int32), -3))
        for part in parts
        if not isinstance(part, list)
    ]
    return Request(
        number, ids, SamplingMetadata(max_tokens=30), images=Images.of(found, places, len(ids), runs_of(places))
    )


def run(scheduler, cache, requests, stages=1):
    """Returns how many tokens were computed."""
    contents, in_flight, computed = {}, [], 0
    for each in requests:
        scheduler.add([each])
        contents[each.id] = [*each.prompt, *[7] * 30]
        for place, [value] in zip(each.images.places, each.images.vectors, strict=True):
            contents[each.id][place] = -value
    by_id, opened = {each.id: each for each in requests}, set()
    for _ in range(5000):
        if not scheduler.has_work:
            return computed
        step, results = scheduler.schedule(), []
        opened |= {each.id for each in step.opened if step.chunks}
        assert sum(len(chunk.tokens) for chunk in step.chunks) <= IMAGE + 8
        for chunk in step.chunks:
            seen, end = contents[chunk.request], chunk.start + len(chunk.tokens)
            given = [-chunk.vectors[row, 0] if each == NO_TOKEN else each for row, each in enumerate(chunk.tokens)]
            assert chunk.request in opened and given == seen[chunk.start : end]
            assert not by_id[chunk.request].images.run_across(end)
            assert chunk.shift == by_id[chunk.request].images.shift
            for table, first in zip(chunk.tables, (0, max(0, chunk.start + 1 - WINDOW)), strict=True):
                cache |= {(table[p // 16], p % 16): seen[: p + 1] for p in range(chunk.start, end)}
                assert all(cache[table[p // 16], p % 16] == seen[: p + 1] for p in range(first, end))
            results.append(Update(chunk.request, [7] * chunk.outputs))
            computed += len(chunk.tokens)
        in_flight += [results] if results else []
        if len(in_flight) == stages or (in_flight and not results):
            scheduler.advance(in_flight.pop(0))
    raise AssertionError("The requests never finish.")


def scheduler_with(blocks, stages=1):
    return Scheduler(Capacity(IMAGE + 8, 8, blocks, groups=CacheGroups((None, Reach(0, WINDOW)))), stages=stages)


def test_only_the_same_image_is_reused_and_the_text_before_any():
    scheduler, cache, start, end = scheduler_with(100), {}, [2] * 32, [3] * 9
    turns = [[start, 1, end], [start, 2, end], [start, 1, end, [7] * 15, [4]]]
    computed = [run(scheduler, cache, [request_of(*each)]) - 29 for each in enumerate(turns)]
    assert computed == [32 + IMAGE + 9, IMAGE + 9, 1]


@pytest.mark.parametrize("stages", [1, 2])
@pytest.mark.parametrize("blocks", [15, 24])  # the first barely holds the longest
def test_an_image_is_never_cut_however_short_the_cache(blocks, stages):
    generator = random.Random(0)

    def text():
        return [2] * generator.choice([1, 16, 21])

    def parts():
        return [text(), generator.randint(1, 2), text(), *[generator.randint(1, 2), [3]] * generator.randint(0, 1)]

    run(scheduler_with(blocks, stages), {}, [request_of(number, parts()) for number in range(20)], stages)
