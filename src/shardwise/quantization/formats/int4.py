"""4-bit integers, with a scale that is searched for."""

import numpy as np

from shardwise.quantization.formats.traits import FormatTraits, inverse
from shardwise.tensors.dtypes import Array


def _choose_scales(x: Array) -> Array:
    """Tries several places for the extreme value, and takes the least-squares scale of the best."""
    extreme = np.take_along_axis(x, np.abs(x).argmax(0)[None], 0)[0]
    best_fit = np.zeros_like(extreme)
    best_scale: Array = best_fit
    for quarters in range(27, 36):
        levels = np.rint((x * (inverse(extreme) * (quarters * -0.25))).clip(-8, 7))
        products = sum(x * levels)
        scale = products / np.maximum(sum(levels * levels), 1)
        best_scale = np.where(scale * products > best_fit, scale, best_scale)
        best_fit = np.maximum(best_fit, scale * products)
    return best_scale


INT4 = FormatTraits(
    name="int4",
    bits=4,
    zero_point=8,
    choose_scales=_choose_scales,
    encode=lambda scaled: np.rint(scaled.clip(-8, 7)) + 8,
    for_vocabulary="int8",  # four bits cost more accuracy there than anywhere else
)
