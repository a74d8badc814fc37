"""A pytest plugin that chooses which tests run.

`all` runs every case, `standard` leaves out the exhaustive ones, and `quick` also the slow ones.
"""

import re
import zlib

SLICES = 32


def pytest_addoption(parser):
    parser.addoption("--tier", choices=["quick", "standard", "all"], default="standard")
    parser.addoption("--slice", metavar="TEXT", help=f"also run 1 in {SLICES} of the exhaustive cases, chosen by TEXT")


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: takes several seconds or uses the network, so `quick` leaves it out")
    config.addinivalue_line("markers", "exhaustive: one more case of a slow check, which runs in `all` or in a slice")
    config.addinivalue_line("markers", "sweep(pattern): the cases whose ids do not match are exhaustive")


def is_exhaustive(item):
    if sweep := item.get_closest_marker("sweep"):
        return not re.search(sweep.args[0], item.callspec.id)
    return item.get_closest_marker("exhaustive") is not None


def left_out(items, tier, slice_by):
    if tier == "all":
        return []
    exhaustive = list(filter(is_exhaustive, items))
    if slice_by:
        del exhaustive[zlib.crc32(slice_by.encode()) % SLICES :: SLICES]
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
