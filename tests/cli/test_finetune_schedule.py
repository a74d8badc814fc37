"""Which lines `shardwise finetune` trains on in each step."""

import numpy as np
import pytest

from shardwise.cli.finetune.encoder import TrainingSequence
from shardwise.cli.finetune.schedule import Schedule
from shardwise.cli.finetune.settings import Hyperparameters
from shardwise.cli.finetune.token_file import TokenFile

LENGTHS = np.random.RandomState(0).randint(2, 41, 500)


@pytest.fixture(scope="module")
def schedule(tmp_path_factory):
    lines = ([TrainingSequence([1] * length, [True] * length)] for length in LENGTHS)
    tokens = TokenFile.write(tmp_path_factory.mktemp("schedule") / "tokens", lines)
    return lambda **settings: Schedule(tokens, Hyperparameters(**settings), max_length=64)


@pytest.mark.parametrize("packing", [False, True])
def test_each_epoch_has_every_line_that_is_not_held_out(schedule, packing):
    run = schedule(epochs=2, eval_fraction=0.1, packing=packing, seed=2**40)
    steps, held_out = list(run.lines_by_step()), set(run.split()[1])
    lines = [line for step in steps for line in step]
    assert (len(held_out), len(steps)) == (50, run.steps)
    assert sorted(lines[:450]) == sorted(lines[450:]) == sorted(set(range(500)) - held_out)
    assert lines[:450] != lines[450:]
    assert held_out != set(schedule(eval_fraction=0.1).split()[1])
    for done in range(run.steps):
        assert list(run.lines_by_step(done)) == steps[done:]


def test_packed_steps_fill_their_rows(schedule):
    *sums, _ = (LENGTHS[step].sum() for step in schedule(packing=True, batch_size=8).lines_by_step())
    assert max(sums) <= 8 * 64
    assert np.mean(sums) > 0.85 * 8 * 64
    whole = schedule(packing=True, batch_size=1).steps
    assert schedule(packing=True, batch_size=1, epochs=0.5).steps == (whole + 1) // 2


@pytest.mark.parametrize(
    ("settings", "warmup"),
    [
        ({}, 2),
        ({"warmup_ratio": 0.03}, 2),
        ({"warmup_ratio": 0.14}, 7),  # the product is a little over 7
        ({"lr_scheduler": "constant"}, 0),
        ({"lr_scheduler": "constant", "warmup_steps": 3}, 3),
    ],
)
def test_warmup(schedule, settings, warmup):
    assert schedule(steps=50, **settings).warmup_steps == warmup
