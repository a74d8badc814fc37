import signal

import pytest
import torch

import shardwise as sw
from support import tokenizers
from support.models import saved, tiny

torch.set_num_threads(1)  # tiny models gain nothing from more, and the ranks need the cores
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job starts with it ignored


@pytest.fixture(scope="session")
def llama():
    return tiny()


@pytest.fixture(scope="session")
def llama_folder(llama, tmp_path_factory):
    return saved(llama, tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def llm(llama_folder):
    """The tiny Llama on two ranks, with no tokenizer. Tests must leave it usable."""
    with sw.LLM(llama_folder, tp=2) as running:
        yield running


@pytest.fixture(scope="session")
def text_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("text")
    tokenizers.byte_level().save_pretrained(folder)
    return saved(tiny(vocab_size=tokenizers.VOCABULARY, bos_token_id=0, eos_token_id=1), folder)


@pytest.fixture(scope="session")
def text_llm(text_folder):
    with sw.LLM(text_folder, tp=2) as running:
        yield running


@pytest.fixture(scope="session")
def endless_folder(tmp_path_factory):
    """A model whose context takes far longer to fill than any test lasts."""
    return saved(tiny(max_position_embeddings=1_000_000), tmp_path_factory.mktemp("endless"))
