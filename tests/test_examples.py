"""The scripts in examples/ run, and say what one process would."""

import subprocess
from pathlib import Path

import pytest
from PIL import Image
from tokenizers.pre_tokenizers import ByteLevel
from transformers import (
    AutoModelForImageClassification,
    AutoProcessor,
    CLIPImageProcessor,
    CLIPProcessor,
    CLIPTokenizer,
)

from support import zoo
from support.forking.client import PYTHON
from support.models import saved

pytestmark = [pytest.mark.slow, pytest.mark.long]


def lines_of(script, *arguments):
    command = [*PYTHON, Path(__file__).parent.parent / "examples" / script, *arguments]
    return subprocess.check_output(command, text=True, timeout=300).splitlines()


@pytest.mark.exhaustive
def test_clip(tmp_path):
    model, captions = zoo.build("clip", causal=False), ["a cat", "two dogs", "x"]
    letters = [letter + end for letter in sorted(ByteLevel.alphabet())[:94] for end in ("", "</w>")]
    words = {word: index for index, word in enumerate([*letters, "<|startoftext|>", "<|endoftext|>"])}
    images = CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=32)
    CLIPProcessor(images, CLIPTokenizer(words, [])).save_pretrained(saved(model, tmp_path))
    (image := Image.radial_gradient("L")).save(tmp_path / "photo.png")
    inputs = AutoProcessor.from_pretrained(tmp_path)(text=captions, images=image, padding=True, return_tensors="pt")
    printed = [
        float(line.split()[0]) for line in lines_of("clip.py", tmp_path / "photo.png", *captions, "--model", tmp_path)
    ]
    assert printed == pytest.approx(model(**inputs).logits_per_image.softmax(-1)[0].tolist(), abs=1e-4)
    assert len(set(printed)) == 3


def test_embeddings():
    assert "A loaf stays fresh" in lines_of("embeddings.py")[0]


def test_custom_module():
    first, *_, last = lines_of("custom_module.py")
    assert "100.0%" in first
    assert float(last.split()[-1]) < 1e-4


@pytest.mark.exhaustive
def test_causal_lm(text_folder, tmp_path):
    (tmp_path / "text").write_text("Ranks split the model, and replicas split the batch. " * 9)
    arguments = [tmp_path / "text", tmp_path / "out", "--model", text_folder, "--steps", "12"]
    straight = lines_of("causal_lm.py", *arguments)
    resumed = lines_of("causal_lm.py", *arguments, "--tp", "1", "--dp", "2")
    losses = [float(line.split()[3].rstrip(",")) for line in straight + resumed]
    assert len(losses) == 14
    assert losses[12:] == pytest.approx(losses[10:12], abs=2e-4)
    assert losses[11] < losses[0] - 0.1


@pytest.mark.exhaustive
def test_vit_classification(tmp_path):
    model = saved(zoo.build("vit", causal=False, num_hidden_layers=1), tmp_path / "vit")
    lines = lines_of("vit_classification.py", tmp_path / "out", "--model", model, "--learning-rate", "3e-3")
    assert lines[-1] == "Accuracy: 1.00"
    assert AutoModelForImageClassification.from_pretrained(tmp_path / "out").config.id2label[2] == "diagonal"
