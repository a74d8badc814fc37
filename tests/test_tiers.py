from collections import Counter
from types import SimpleNamespace

from support.tiers import SLICES, left_out


class Item:
    def __init__(self, name, **markers):
        self.callspec = SimpleNamespace(id=name)
        self.get_closest_marker = {key: SimpleNamespace(args=[value]) for key, value in markers.items()}.get


def test_each_tier_leaves_out_less():
    plain, slow, usual, rare = items = [Item(""), Item("", slow=()), Item("a-1", sweep="^a"), Item("b-1", sweep="^a")]
    kept = {tier: set(items) - set(left_out(items, tier, None)) for tier in ("quick", "standard", "all")}
    assert kept == {"quick": {plain, usual}, "standard": {plain, slow, usual}, "all": {plain, slow, usual, rare}}


def test_the_slices_are_equal_and_cover_every_case():
    items = [Item(str(case), exhaustive=()) for case in range(3 * SLICES)]
    slices = {frozenset(items) - set(left_out(items, "standard", f"{commit:040x}")) for commit in range(200)}
    assert [len(each) for each in slices] == [3] * SLICES
    assert Counter(item for each in slices for item in each) == Counter(items)


def test_no_slice_has_a_long_case():
    usual, rare = items = [Item(name, sweep="^a", long=()) for name in "ab"]
    assert all(left_out(items, "standard", str(commit)) == [rare] for commit in range(10 * SLICES))
    assert usual not in left_out(items, "quick", None) and not left_out(items, "all", None)
