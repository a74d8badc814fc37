import functools

import pytest

from shardwise.ranks import xla


@pytest.fixture(scope="session", autouse=True)
def _one_survey():
    """Each takes a new process a second."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(xla, "survey", functools.cache(xla.survey))
        yield
