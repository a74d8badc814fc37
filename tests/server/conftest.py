import pytest

from support import tokenizers
from support.models import saved, tiny
from support.serving import serving


@pytest.fixture(scope="session")
def server(text_folder):
    """Of the same model as `text_llm`. Tests must leave it usable."""
    with serving(text_folder) as running:
        yield running


@pytest.fixture(scope="session")
def endless_text_folder(tmp_path_factory):
    """It never writes its end-of-sequence token unless a grammar demands it."""
    folder, model = (
        tmp_path_factory.mktemp("endless"),
        tiny(vocab_size=tokenizers.VOCABULARY, max_position_embeddings=10**6),
    )
    model.lm_head.weight.data[1] = 0
    tokenizers.byte_level().save_pretrained(folder)
    return saved(model, folder)
