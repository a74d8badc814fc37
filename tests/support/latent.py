"""One layer of latent attention, built straight on a backend's operations."""

from itertools import accumulate, pairwise

from shardwise.backends.interface import Indexer, LatentAttention, Rotary


def layer(heads=5, sizes=(40, 6, 7, 9), cache_dtype="float32", indexer=None, rank=0, own=None, context=480):
    """`sizes` are those of the latent, the rotated key, the plain key and the value.

    `indexer` has its heads, their width, and how many tokens it selects. Token ids look up all the inputs.
    """
    latent, rotated, plain, value = sizes
    index_heads, index_dim, chosen = indexer or (0, 0, 0)
    own = range(heads) if own is None else own
    rotary = Rotary(tuple(0.5**pair for pair in range(rotated // 2)), 1.1, interleaved=True)

    def build(backend, matrix):
        widths = [heads * (plain + rotated), latent, rotated, index_heads * index_dim, index_dim, index_heads]
        table, places = (
            matrix(context, sum(widths), scale=1),
            [range(*each) for each in pairwise([0, *accumulate(widths)])],
        )
        places[0] = range(own.start * (plain + rotated), own.stop * (plain + rotated))
        caches = tuple(backend.cache(1, width, cache_dtype, vectors=1) for width in (latent, rotated))
        absorb, expand = matrix(len(own) * latent, plain), matrix(len(own) * value, latent)
        attention = LatentAttention(caches, 0, rank, heads, own, plain, value, absorb, expand, rotary, latent**-0.5)
        keys = indexer and backend.cache(1, index_dim, cache_dtype, vectors=1)
        selecting = indexer and Indexer(keys, 0, rank, Rotary(rotary.frequencies), chosen, context)

        def forward(ops):
            x = ops.add(ops.embed(table, 0), ops.scale(ops.embed(table, 0, by_position=True), 0.3))
            inputs = [ops.columns(x, place) for place in places[: 6 if indexer else 3]]
            selection = ops.select(*inputs[3:], selecting) if indexer else None
            return ops.keep_outputs(ops.attend_latent(*inputs[:3], attention, selection))

        return forward

    return build
