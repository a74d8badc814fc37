"""How each torch function works on a local shard. One that has no rule here runs on the gathered tensor."""

from functools import cache

from shardwise.global_tensor.op_call import Rule
from shardwise.global_tensor.rules import indexing, pointwise, products, reductions, shapes

_FOR_ROWS = pointwise.RULES | shapes.RULES | indexing.RULES | products.RULES | reductions.RULES


@cache
def rule_for_rows(name: str) -> Rule | None:
    return _FOR_ROWS.get(name) or (pointwise.pointwise if pointwise.is_pointwise(name) else None)
