import pytest

import shardwise as sw
from support import training
from support.models import assert_close


@pytest.fixture(scope="module")
def by_rank():
    return sw.launch(training.use_all, ranks=2)


@pytest.mark.parametrize("name", [*training.USES, "aux", "complex"])
def test_results_are_those_of_one_process(name, by_rank):
    for results, _ in by_rank:
        assert_close(*results[name])


def test_slices_cannot_pass_for_others(by_rank):
    (_, first), (_, second) = by_rank
    assert first[0] is None
    assert "shards of rank 0 of 2" in second[0]
    assert "copy of a module on a mesh" in second[1]
