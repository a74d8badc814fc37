"""A tensor that looks whole to a module's own forward, while each rank holds a part of it.

The operations that work on a part have rules. Any other gathers the tensor first, so a forward that does something
unforeseen loses only the saving. A rule decides by whole shapes alone, so all ranks enter the same collectives.
"""

from shardwise.nn.sharded import pointwise, products, shapes
from shardwise.nn.sharded.tensor import Sharded, as_parts, current, cuts_of, part_for, replaced, settled, shape_of

Sharded.rules = pointwise.RULES | products.RULES | shapes.RULES

__all__ = ["Sharded", "as_parts", "current", "cuts_of", "part_for", "replaced", "settled", "shape_of"]
