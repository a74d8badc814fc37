import logging

import pytest
import torch

import shardwise as sw

pytestmark = pytest.mark.slow


def test_ranks_give_a_shared_notice_once_and_keep_their_own():
    def run():
        from shardwise.logger import warn

        said, handler = [], logging.Handler()
        handler.emit = lambda record: said.append(record.getMessage())
        logging.getLogger("shardwise").addHandler(handler)
        for text in ("Shared", "Shared", f"Of rank {torch.distributed.get_rank()}"):
            warn(text)
        return said

    first, second = sw.launch(run, ranks=2, threads=1)
    assert sorted(first + second) == ["Of rank 0", "Of rank 1", "Shared", "Shared"]
