import pytest

from support import tokenizers
from support.chats import STYLES, Script, tokenizer_with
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


_WEATHER = "<tool_call>\n<function=%s>\n<parameter=city>\nRome\n</parameter>\n</function>\n</tool_call>"
_PATCH = "<tool_call>\n<function=patch>\n<parameter=input>\n+ a\n</parameter>\n</function>\n</tool_call>"
_TEXTS = {
    "calls": f"Think.\n</think>\n\nWait.\n{_WEATHER % 'weather'}\n{_WEATHER % 'weather'}<|over|>",
    "other calls": f"</think>{_WEATHER % 'maps__weather'}\n{_PATCH}<|over|>",
    "answer": "Think.\n</think>\n\nYes. No.<|over|>",
    "closed": "12345_\n\nDone<|over|>",  # if the server writes </think> in place of the underscore
    "direct": "_\n\nDone<|over|>",
}


@pytest.fixture(scope="session")
def script():
    """Its template opens the reasoning, and has no switch for it."""
    return Script(tokenizer_with(STYLES["parameter tags"]), _TEXTS)


@pytest.fixture(scope="session")
def scripted_server(script, tmp_path_factory):
    with serving(script.save(tmp_path_factory.mktemp("script")), "--tp", "1") as running:
        yield running
