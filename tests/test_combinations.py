"""A few of the draws of tests/sweep_pairs.py."""

import pytest

from support.draw_checks import run
from support.draws import Draw

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]  # PEFT's


@pytest.mark.sweep(r"^[238]$")
@pytest.mark.parametrize("seed", range(32))
def test_a_draw_is_right_or_refused(seed, tmp_path):
    run(Draw(seed, tmp_path))
