import pytest


def case(*values, quick):
    """A parameter set that `make test` leaves to `make test-all`, unless it is among the quick ones."""
    return pytest.param(*values, marks=() if quick else pytest.mark.exhaustive)
