"""Encoding fine-tuning data with a tokenizer of bytes, and showing what is trained."""

from datetime import datetime

from shardwise.cli.finetune.data import encode_data
from shardwise.cli.finetune.data_source import DataOptions, DataSource
from shardwise.cli.finetune.encoder import Encoder
from shardwise.cli.finetune.training_template import TrainingTemplate
from support import tokenizers


def template(turn, prompt="[assistant]", before="{{ bos_token }}", after=""):
    asking = "{% if add_generation_prompt %}" + prompt + "{% else %}" + after + "{% endif %}"
    return before + "{% for m in messages %}" + turn + "{% endfor %}" + asking


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


PLAIN = template("[{{ m.role }}]{{ m.content }}</s> ")
WITH_CALLS = template(
    "[{{ m.role }}]{{ m.content }}{% if m.tool_calls is defined %}{% for c in m.tool_calls %}"
    "{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}{% endif %}</s>",
    before="<s>{% for t in tools or [] %}{{ t.function.name }};{% endfor %}",
)


def encoder_for(source=WITH_CALLS, max_length=500, tokenizer=None, stops=(), vocabulary=300):
    tokenizer = tokenizer or tokenizers.byte_level()
    tokenizer.add_special_tokens({"extra_special_tokens": ["<end>", "<next>"]})
    if source is None:
        tokenizer.chat_template = None
    stop_ids = tokenizer.convert_tokens_to_ids(["</s>", *stops])
    return Encoder(TrainingTemplate(tokenizer, source, datetime(2001, 2, 3)), stop_ids, vocabulary, max_length)


def encoded(place, target, encoder, **options):
    return encode_data(DataSource(str(place), options=DataOptions(**options)), encoder, target)


def sequences_of(tokens, encoder):
    """Each as text, with the trained parts in «»."""
    return [shown(encoder.template.tokenizer, each.tolist()) for each in tokens.read(range(tokens.lines))]


def shown(tokenizer, packed):
    pieces = tokenizer.convert_ids_to_tokens([max(each, ~each) for each in packed])
    marked = "".join(piece if each < 0 else f"«{piece}»" for piece, each in zip(pieces, packed, strict=True))
    return marked.replace("»«", "").replace("Ġ", " ").replace("Ċ", "\n")
