"""Published checkpoints, whose tensors have older names than their classes."""

import functools

import pytest
import torch
import transformers

import shardwise as sw
from support.matching import tensors_of

pytestmark = pytest.mark.slow

_generator = torch.Generator().manual_seed(0)
_MASK = (torch.arange(24) < torch.tensor([[24], [15]])).long()
_TEXT = {"input_ids": torch.randint(1000, 9000, (2, 24), generator=_generator), "attention_mask": _MASK}
INPUTS = {
    "google/vit-base-patch16-224": {"pixel_values": torch.randn(1, 3, 224, 224, generator=_generator)},
    "google-bert/bert-base-uncased": _TEXT,
    "sentence-transformers/all-MiniLM-L6-v2": _TEXT,
    "google-t5/t5-small": _TEXT | {"decoder_input_ids": _TEXT["input_ids"][:, :7]},
    "openai/whisper-tiny": {
        "input_features": torch.randn(1, 80, 3000, generator=_generator),
        "decoder_input_ids": _TEXT["input_ids"][:1, :7],
    },
}


@torch.no_grad()
def answers(model, inputs):
    cast = {name: each.to(model.dtype) if each.is_floating_point() else each for name, each in inputs.items()}
    outputs = tensors_of(model(**cast))
    if cast.pop("decoder_input_ids", None) is not None:
        outputs["tokens"] = model.generate(**cast, max_new_tokens=8)
    return outputs


@functools.cache
def references(name):
    model_class = getattr(transformers, transformers.AutoConfig.from_pretrained(name).architectures[0])
    model = model_class.from_pretrained(name, dtype=torch.float32)
    return answers(model, INPUTS[name]), answers(model.double(), INPUTS[name])


@pytest.mark.parametrize("tp", [2, 3])
@pytest.mark.parametrize("name", INPUTS)
@pytest.mark.sweep("MiniLM-L6-v2-3")
@pytest.mark.long
def test_no_further_from_float64_than_transformers(name, tp):
    theirs, exact = references(name)
    with sw.load(name, tp=tp) as model:
        assert model.plan.sharded_fraction > 0.99
        ours = answers(model, INPUTS[name])
    assert ours.keys() == exact.keys()
    for key, truth in exact.items():
        assert (ours[key] - truth).abs().max() <= 3 * (theirs[key] - truth).abs().max(), key
