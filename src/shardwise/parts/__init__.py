"""Tensors of which a rank holds a part: its slice of a weight, or its replica's rows of a batch.

A part shows its whole shape, and every torch function gives the result that it would on the whole. Those with a rule
in `rules` work on the part. Any other gathers the tensor first, or raises if that is too large.
"""

from shardwise.parts.batches import as_piece, by_rows, checksum, divided, rows_in
from shardwise.parts.fallback import whole
from shardwise.parts.marks import Part, as_local

__all__ = ["Part", "as_local", "as_piece", "by_rows", "checksum", "divided", "rows_in", "whole"]
