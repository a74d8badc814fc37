"""Any range of seeded draws of features. See docs/reference/combinations.md.

SEEDS=0:500 pytest tests/sweep_pairs.py        BACKEND=xla or BACKEND=cuda runs them there
"""

import os

import pytest

from support.draw_checks import run
from support.draws import Draw

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # PEFT's


@pytest.mark.parametrize("seed", range(*map(int, os.environ.get("SEEDS", "0:50").split(":"))))
def test_draw(seed, tmp_path):
    print("It is", run(Draw(seed, tmp_path, os.environ.get("BACKEND"))))
