"""Scores captions for an image with CLIP on two ranks.

python examples/clip.py photo.jpg "a cat" "a dog"
"""

import argparse

from PIL import Image
from transformers import AutoProcessor

import shardwise as sw

parser = argparse.ArgumentParser()
parser.add_argument("image")
parser.add_argument("captions", nargs="+")
parser.add_argument("--model", default="openai/clip-vit-base-patch32")
arguments = parser.parse_args()

processor = AutoProcessor.from_pretrained(arguments.model)
inputs = processor(text=arguments.captions, images=Image.open(arguments.image), padding=True, return_tensors="pt")
with sw.load(arguments.model, tp=2) as model:
    [probabilities] = model(**inputs).logits_per_image.softmax(-1)
for probability, caption in zip(probabilities, arguments.captions, strict=True):
    print(f"{probability:.4f} {caption}")
