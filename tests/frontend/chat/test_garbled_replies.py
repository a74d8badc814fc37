"""Whatever a model writes, its reply is the same streamed and whole, and takes time in proportion to its length."""

import json
import random
import re
from unittest.mock import ANY

import pytest

from support.chats import STYLES, TOOLS, talk, written
from support.fuzzing import capped, seeds

WEATHER = {"name": "weather", "arguments": {"city": 'A "b" <c>\n {é}', "days": 3, "tags": ["a", "12"]}}
CALL = json.dumps({"name": "weather", "arguments": {"city": "Rome"}})
ODD = [
    *"\"'\\,:;=()[]{}<>#`+\n\r\t é😀1a",
    "', '",
    '", "',
    "\\n",
    "\\u12",
    "\\ud806",
    "```",
    " " * 70,
    "1e999",
    "{[]:1}",
]


def parts_of(style, has_markers=True):
    text = written(talk(style, has_markers), "So 1 < 2.", "It is `so`.", [WEATHER]).replace("<|over|>", "")
    return re.findall(r"<[^<>]*>|\[CALLS\]|\w+|.", f"{text}```json\n{CALL}\n```[clock.now()]", re.DOTALL)


def parsed(plan, text, sizes, reason="stop"):
    """`sizes` gives the length of each piece."""
    parser, coded, deltas, place = plan.new_parser(False), plan.protocol.special.coded(text), [], 0
    while place < len(coded):
        deltas.append(parser.add(coded[place : (place := place + sizes())], None))
    return joined([*deltas, parser.add("", reason)])


def whole(plan, text, reason="stop"):
    return joined([plan.new_parser(False).add(plan.protocol.special.coded(text), reason)])


def joined(deltas):
    calls = [call["function"] for each in deltas for call in each.calls]
    return "".join(each.reasoning for each in deltas), "".join(each.content for each in deltas), calls


def garbled(generator, parts):
    parts = list(parts)
    for _ in range(generator.randint(1, 4)):
        at, (start, stop) = generator.randrange(len(parts) + 1), sorted(generator.choices(range(len(parts) + 1), k=2))
        new = generator.choice([[], parts[start:stop], parts[start : start + 1], generator.choices(ODD, k=2)])
        parts[at : at + generator.choice([0, 0, 1, 1, 3, stop - start])] = new
    return "".join(parts)


@seeds(8)
@pytest.mark.parametrize("style", STYLES)
def test_a_garbled_reply_is_the_same_in_any_pieces(style, seed):
    generator, has_markers = random.Random(f"{style} {seed}"), seed % 4 != 2
    parts, plans = (
        parts_of(style, has_markers),
        [talk(style, has_markers).read(tools=each).reply for each in (TOOLS, None)],
    )
    for index in range(100 if seed else 8):
        text, reason, plan = garbled(generator, parts), generator.choice(["stop", "length"]), plans[index % 5 == 4]
        with capped(repr((text, reason))):
            wanted = whole(plan, text, reason)
            assert parsed(plan, text, lambda: 1, reason) == wanted
            assert parsed(plan, text, lambda: generator.randint(0, 12), reason) == wanted
            json.dumps(wanted, ensure_ascii=False, allow_nan=False).encode()


@seeds(4)
@pytest.mark.parametrize("style", STYLES)
def test_an_odd_argument_comes_back_as_it_was_or_not_at_all_if_it_is_cut(style, seed):
    generator, chat = random.Random(f"{style} {seed}"), talk(style)
    plan = chat.read().reply
    for _ in range(30 if seed else 3):
        call = {"name": "weather", "arguments": {"city": "".join(generator.choices(ODD, k=5))[:30], "days": 12}}
        text = written(chat, None, "", [call]).partition("<|over|>")[0]
        with capped(repr(text)):
            assert whole(plan, text)[2] == [call]
            for end in generator.sample(range(len(text)), 10):
                assert whole(plan, text[:end], "length")[2] in ([], [call])


@pytest.mark.parametrize("city", ["a', 'b", "a' 'b", "a' # 'b", "a', {[]: 1}, 'b", "a' + 'b" * 999])
def test_quotes_that_are_not_escaped_stay_in_the_argument(city):
    [call] = whole(talk("Python").read().reply, f"<|do|>[weather(city='{city}')]")[2]
    assert call["arguments"] == {"city": city}


@pytest.mark.parametrize(
    ("style", "start", "repeated", "end"),
    [
        ("parameter tags", "</think>", "<function=weather><parameter=city>" * 20_000, "</parameter>"),
        ("Python", "", "<|do|>[weather(city='" * 3000, "', days=?"),
        ("Python amid text", "So ", '[weather(city="' * 3000, '")] it is.'),
        ("nested tags", '<|do|><run name="weather">', "<b><a><b><c></a></c><b><b></b>" * 30, "</a></b></c>" * 3),
    ],
    ids=range(4),
)
def test_a_reply_that_loops_is_not_read_again_from_each_opening(style, start, repeated, end):
    """That would take far longer than the cap."""
    plan, text = talk(style).read().reply, start + repeated + end
    with capped(style):
        assert whole(plan, text, "length") == parsed(plan, text, lambda: 50, "length") == ("", ANY, [])


@seeds(1)
@pytest.mark.parametrize("style", STYLES)
@pytest.mark.exhaustive
def test_any_part_of_a_reply_may_repeat(style, seed):
    generator, parts, plan = random.Random(f"{style} {seed}"), parts_of(style), talk(style).read().reply
    for _ in range(5):
        start, stop = sorted(generator.choices(range(len(parts)), k=2))
        repeated = "".join(parts[start : start + generator.choice([1, 2, 4, 8, 16, 32])])
        text = "".join([*parts[:start], repeated * (20_000 // len(repeated)), *parts[start:stop]])
        with capped(f"{repeated!r} between the parts {start} and {stop}"):
            assert whole(plan, text, "length") == parsed(plan, text, lambda: 50, "length")
