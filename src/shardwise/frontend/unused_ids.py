"""Models often have more rows of logits than their tokenizers have tokens. Those ids would give no text."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from shardwise.frontend.reopening.tokenizer import LazyTokenizer
from shardwise.tensors.dtypes import Array


def tokenless_ids(tokenizer: Any, vocabulary: int, eos_ids: Iterable[int]) -> Array:
    """Mostly padding at the end, but a tokenizer may have gaps too. Without a tokenizer, every id is an answer."""
    if tokenizer is None:
        return np.empty(0, np.intp)
    ids = tokenizer.token_ids if isinstance(tokenizer, LazyTokenizer) else list(tokenizer.get_vocab().values())
    known = np.concatenate([np.array(each, np.intp) for each in (ids, list(eos_ids))])
    is_tokenless = np.ones(vocabulary, bool)
    is_tokenless[known[known < vocabulary]] = False
    return np.flatnonzero(is_tokenless)
