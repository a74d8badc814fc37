"""Running many checks in one set of ranks, and reporting each as a test of its own."""

import logging
import sys
import traceback

import cloudpickle
import pytest
import transformers

import shardwise as sw
from support.tiers import selected


class Scenarios:
    """Each is a function of a scratch folder, and runs on every rank. One that fails on only some ends the run."""

    def __init__(self):
        self.by_name, self._faults = {}, {}

    def add(self, ranks, name, function, *args):
        if not function.__module__.startswith("support."):  # ranks cannot import a test file
            cloudpickle.register_pickle_by_value(sys.modules[function.__module__])
        self.by_name[name] = ranks, function, args

    def on(self, ranks):
        return lambda function: self.add(ranks, function.__name__, function) or function

    def check(self, name, folder, names):
        """The first check for a number of ranks runs all of the `names` that have that number."""
        if name not in self._faults:
            ranks = self.by_name[name][0]
            chosen = {key: each[1:] for key, each in self.by_name.items() if each[0] == ranks and key in names}
            self._faults |= dict.fromkeys(chosen, "The ranks ended, in this scenario or another.")
            by_rank = sw.launch(_run, chosen, folder, ranks=ranks, threads=1)
            self._faults |= {key: max(each[key] for each in by_rank) for key in chosen}
        assert not self._faults[name], self._faults[name]

    def as_test(self, sweep=""):
        """Scenarios whose names do not match `sweep` are exhaustive. Those on more than four ranks are long."""
        cases = [pytest.param(name, marks=[pytest.mark.long] * (each[0] > 4)) for name, each in self.by_name.items()]

        @pytest.mark.sweep(sweep)
        @pytest.mark.parametrize("name", cases)
        def test_on_ranks(name, tmp_path, request):
            self.check(name, tmp_path, selected(request, request.function))

        return test_on_ranks


def _run(chosen, folder):
    logging.disable(logging.WARNING)
    transformers.logging.disable_progress_bar()
    faults = dict.fromkeys(chosen, "")
    for index, (name, (function, args)) in enumerate(chosen.items()):
        try:
            function(folder / str(index), *args)
        except Exception:
            faults[name] = traceback.format_exc()
            print(name, faults[name], file=sys.stderr, flush=True)
    return faults


def refusal(function, *args, **keywords):
    try:
        function(*args, **keywords)
    except sw.ShardwiseError as error:
        return str(error)
    raise AssertionError("It was not refused.")
