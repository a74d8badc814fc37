"""A pytest plugin that chooses which tests run.

`all` runs every case, `standard` leaves out the exhaustive ones, and `quick` also the slow ones.
"""

import re
import zlib

SLICES = 64


def pytest_addoption(parser):
    parser.addoption("--tier", choices=["quick", "standard", "all"], default="standard")
    parser.addoption("--slice", metavar="TEXT", help=f"also run 1 in {SLICES} of the exhaustive cases, chosen by TEXT")


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: takes several seconds or uses the network, so `quick` leaves it out")
    config.addinivalue_line("markers", "exhaustive: one more case of a slow check, which runs in `all` or in a slice")
    config.addinivalue_line("markers", "sweep(pattern): the cases whose ids do not match are exhaustive")
    config.addinivalue_line("markers", "long: its exhaustive cases take too long for a slice, so only `all` runs them")


def selected(request, test, parameter="name"):
    """The values of a test's parameter that will run, for a fixture that computes all the cases at once."""
    items = (each for each in request.session.items if each.function is test)
    return [each.callspec.params[parameter] for each in items]


def is_exhaustive(item):
    if sweep := item.get_closest_marker("sweep"):
        return not re.search(sweep.args[0], item.callspec.id)
    return item.get_closest_marker("exhaustive") is not None


def left_out(items, tier, slice_by):
    if tier == "all":
        return []
    exhaustive = list(filter(is_exhaustive, items))
    if slice_by:
        short = [item for item in exhaustive if not item.get_closest_marker("long")]
        sliced = set(short[zlib.crc32(slice_by.encode()) % SLICES :: SLICES])
        exhaustive = [item for item in exhaustive if item not in sliced]
    slow = [item for item in items if tier == "quick" and item.get_closest_marker("slow")]
    return list(dict.fromkeys(exhaustive + slow))


def pytest_collection_modifyitems(config, items):
    dropped = left_out(items, config.getoption("tier"), config.getoption("slice"))
    config.hook.pytest_deselected(items=dropped)
    unwanted = set(dropped)
    items[:] = [item for item in items if item not in unwanted]
    # The slow files go first, so that parallel processes end together.
    slow_files = {item.path for item in items if item.get_closest_marker("slow")}
    items.sort(key=lambda item: item.path not in slow_files)
