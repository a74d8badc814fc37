"""Sorts passages by their similarity to a question, with an embedding model on two ranks."""

from torch.nn.functional import normalize
from transformers import AutoTokenizer

import shardwise as sw

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
QUESTION = "How do I keep bread from going stale?"
PASSAGES = [
    "The night train to Vienna leaves at nine.",
    "A loaf stays fresh for days in a linen bag.",
    "Prune apple trees in late winter.",
]

inputs = AutoTokenizer.from_pretrained(MODEL)([QUESTION, *PASSAGES], padding=True, return_tensors="pt")
with sw.load(MODEL, tp=2) as model:
    states = model(**inputs).last_hidden_state  # [texts, tokens, width]
vectors = normalize((states * inputs["attention_mask"].unsqueeze(-1)).sum(1))  # mean pooling, without the padding
for score, passage in sorted(zip((vectors[1:] @ vectors[0]).tolist(), PASSAGES, strict=True), reverse=True):
    print(f"{score:.3f} {passage}")
