"""How each torch function works on a part. One that has no rule here runs on the whole."""

from functools import cache

from shardwise.parts.calls import Rule
from shardwise.parts.rules import indexing, pointwise, products, reductions, shapes
from shardwise.parts.rules.slices import rule_for as rule_for_slices

_FOR_ROWS = pointwise.RULES | shapes.RULES | indexing.RULES | products.RULES | reductions.RULES


@cache
def rule_for_rows(name: str) -> Rule | None:
    return _FOR_ROWS.get(name) or (pointwise.pointwise if pointwise.is_pointwise(name) else None)


__all__ = ["rule_for_rows", "rule_for_slices"]
