"""A rank's threads: where they run, and how much work each takes."""

import os
import sys
from pathlib import Path

import pytest

from shardwise import native


@pytest.fixture
def instruction_set():
    """Nothing here depends on it, so one is enough."""


def team_of(threads, **members):
    module = native.module()
    return module.Team(threads, module.WaitStyle(spin=False, futex=True), **members)


@pytest.mark.parametrize(("speeds", "starts"), [([], [0, 34, 67, 100]), ([2, 2, 1], [0, 40, 80, 100])])
def test_shares_follow_the_speeds(speeds, starts):
    team = team_of(3, speeds=speeds)
    assert [team.share_start(100, member) for member in range(4)] == starts


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux pins threads")
def test_members_but_the_first_are_pinned():
    allowed, before = os.sched_getaffinity(0), set(Path("/proc/self/task").iterdir())
    team = team_of(3, cpus=[[min(allowed)], [max(allowed)], [max(allowed)]])
    started = set(Path("/proc/self/task").iterdir()) - before
    assert [os.sched_getaffinity(int(thread.name)) for thread in started] == [{max(allowed)}] * 2
    assert os.sched_getaffinity(0) == allowed
    del team


@pytest.mark.parametrize("members", [{"speeds": [1]}, {"speeds": [1, 0]}, {"cpus": [[0]]}])
def test_every_member_must_be_described(members):
    with pytest.raises(ValueError, match="each thread needs"):
        team_of(2, **members)
