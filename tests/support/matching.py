"""Comparing a split module with the whole one, on a handle or on a mesh's rank."""

import torch
from torch.utils._pytree import tree_flatten_with_path

from support.models import assert_close


def tensors_of(output):
    leaves, _ = tree_flatten_with_path(output)
    return {str(path): leaf for path, leaf in leaves if torch.is_tensor(leaf) and not _is_cache(str(path))}


def _is_cache(path):
    return any(f"'{name}'" in path for name in ("cache", "past_key_values", "cache_params", "state", "mems"))


def assert_same_output(ours, theirs, tolerance=1e-4):
    assert type(ours) is type(theirs)
    assert tensors_of(theirs)
    assert_close(tensors_of(ours), tensors_of(theirs), tolerance)


@torch.no_grad()
def assert_same_calls(split, whole, inputs, new_tokens=16):
    """The output, every hidden state, and for a model that generates, its tokens and each cached step's logits."""

    def both(call):
        torch.manual_seed(0)
        theirs = call(whole)
        torch.manual_seed(0)
        assert_same_output(call(split), theirs)

    both(lambda model: model(**inputs, output_hidden_states=True))
    if whole.can_generate() and new_tokens:
        prompt = {name: value for name, value in inputs.items() if name not in ("decoder_input_ids", "labels")}
        steps = {"max_new_tokens": new_tokens, "min_new_tokens": new_tokens, "do_sample": False}
        both(lambda model: model.generate(**prompt, **steps, output_logits=True, return_dict_in_generate=True))
