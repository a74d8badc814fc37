"""A chat template for each style of reply, and a model that says given texts."""

import json
import re
from functools import cache

import torch
from transformers import GPT2Config, GPT2LMHeadModel

from shardwise.frontend.chat.reader import ChatOptions
from shardwise.frontend.chat.tools import read_tools
from shardwise.frontend.inputs.prompts import PromptReader
from shardwise.frontend.outputs import OutputProcessor, join
from shardwise.protocol.messages import Request, SamplingMetadata, Update
from support import tokenizers

ASK = [{"role": "user", "content": "Hi"}]
PARAMETERS = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "maxLength": 30},
        "days": {"type": "integer", "minimum": 0, "maximum": 9},
        "exact": {"type": "boolean"},
        "tags": {"type": "array", "items": {"$ref": "#/$defs/tag"}, "maxItems": 2},
        "zip": {"$ref": "#/$defs/tag"},
    },
    "required": ["city", "days"],
    "$defs": {"tag": {"enum": ["a", "12"]}},
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": PARAMETERS}},
    {"type": "function", "function": {"name": "clock.now"}},
]
STRICT = [{"type": "function", "function": each["function"] | {"strict": True}} for each in TOOLS]


def _turns(reply, prompt="", tools="{{ tools | map(attribute='function.name') | join(' ') if tools }}"):
    return (
        tools + "{% for m in messages %}<|turn|>{{ m.role }}\n{% if m.role != 'assistant' %}{{ m.content }}{% else %}"
        f"{reply}{{% endif %}}<|over|>\n{{% endfor %}}"
        f"{{% if add_generation_prompt %}}<|turn|>assistant\n{prompt}{{% endif %}}"
    )


def _calls(call, before="", between="", after=""):
    loop = f"{{% for c in m.tool_calls %}}{{% set f = c.function %}}{call}{{{{ {between!r} if not loop.last }}}}"
    return f"{{% if m.tool_calls %}}{before}{loop}{{% endfor %}}{after}{{% endif %}}"


def _each(member, between=""):
    return f"{{% for k, v in f.arguments.items() %}}{member}{{{{ {between!r} if not loop.last }}}}{{% endfor %}}"


_THOUGHT = "{% if m.reasoning_content %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}{{ m.content }}"
_ALWAYS = "<think>\n{{ m.reasoning_content }}\n</think>\n\n{{ m.content }}"
_OBJECT = '{{ {"name": f.name, "arguments": f.arguments} | tojson }}'
_RAW = "{{ v if v is string else v | tojson }}"
_MACROS = (
    "{% macro quoted(v) %}{% if v is string %}<|q|>{{ v }}<|q|>{% elif v is sequence %}"
    "[{% for e in v %}{{ quoted(e) }}{{ ',' if not loop.last }}{% endfor %}]{% else %}{{ v | tojson }}{% endif %}"
    "{% endmacro %}{% macro nested(v) %}{% if v is sequence and v is not string %}"
    f"{{% for e in v %}}<item>{{{{ nested(e) }}}}</item>{{% endfor %}}{{% else %}}{_RAW}{{% endif %}}{{% endmacro %}}"
)
STYLES = {
    "tagged JSON": _turns(_THOUGHT + _calls(f"\n<tool_call>\n{_OBJECT}\n</tool_call>")),
    "JSON list": _turns(
        "{{ m.content }}"
        + _calls(
            "{{ raise_exception('Ids have nine characters') if c.id | length != 9 }}"
            '{{ {"name": f.name, "arguments": f.arguments, "id": c.id} | tojson }}',
            *("[CALLS][", ", ", "]"),
        )
    ),
    "name as key": _turns("{{ m.content }}" + _calls("{{ {f.name: f.arguments} | tojson }}", "<|do|>[", ", ", "]")),
    "bare JSON": _turns(
        "{{ raise_exception('One call at a time') if m.tool_calls | default([]) | length > 1 }}"
        "{{ m.content if not m.tool_calls }}" + _calls('{{ {"name": f.name, "parameters": f.arguments} | tojson }}')
    ),
    "name, then JSON": _turns(
        _ALWAYS + _calls("<|do|>fn.{{ f.name }}:{{ loop.index0 }}<|with|>{{ f.arguments | tojson }}<|done|>"),
        "<think>\n",
    ),
    "id, then JSON text": _turns("{{ m.content }}" + _calls("<|do|>{{ c.id }}<|with|>{{ f.arguments + '' }}<|done|>")),
    "parameter tags": _turns(
        _ALWAYS
        + _calls(
            "\n<tool_call>\n<function={{ f.name }}>\n"
            + _each("<parameter={{ k }}>\n{{ v }}\n</parameter>\n")
            + "</function>\n</tool_call>"
        ),
        "<think>\n",
    ),
    "key and value tags": _turns(
        _THOUGHT + _calls("<use>{{ f.name }}" + _each("<k>{{ k }}</k><v>" + _RAW + "</v>") + "</use>")
    ),
    "typed attributes": _turns(
        "{{ m.content }}"
        + _calls(
            '<run name="{{ f.name }}">\n'
            + _each('<arg name="{{ k }}" text="{{ (v is string) | tojson }}">' + _RAW + "</arg>\n")
            + "</run>\n",
            *("\n\n<runs>\n", "", "</runs>"),
        )
    ),
    "nested tags": _MACROS
    + _turns(
        "{{ m.content }}"
        + _calls('<|do|><run name="{{ f.name }}">' + _each("<{{ k }}>{{ nested(v) }}</{{ k }}>") + "</run>")
    ),
    "Python": _turns(
        _THOUGHT + _calls("{{ f.name }}(" + _each("{{ k }}={{ v | pprint }}", ", ") + ")", "<|do|>[", ", ", "]<|done|>")
    ),
    "marker for quotes": _MACROS
    + _turns(
        "{{ m.content }}"
        + _calls("<|do|>call:{{ f.name }}{{ '{' }}" + _each("{{ k }}:{{ quoted(v) }}", ",") + "}<|done|>")
    ),
    "optional wrapper": _turns(
        "{{ m.content }}"
        + _calls("<use>{{ f.name }}{% if f.arguments %}<with>{{ f.arguments | tojson }}</with>{% endif %}</use>")
    ),
    "Python amid text": _turns(
        "{{ m.content }}" + _calls("{{ f.name }}(" + _each("{{ k }}={{ v | tojson }}", ", ") + ")", "[", ", ", "]")
    ),
    "channels": (
        "{{ tools | map(attribute='function.name') | join(' ') if tools }}{% for m in messages %}"
        "{% if m.role != 'assistant' %}<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>{% else %}"
        "{% if m.thinking %}<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif %}"
        "{% if m.tool_calls %}{% set f = m.tool_calls[0].function %}<|start|>assistant to=functions.{{ f.name }}"
        "<|channel|>commentary json<|message|>{{ f.arguments | tojson }}<|call|>{% else %}"
        "<|start|>assistant<|channel|>final<|message|>{{ m.content }}{{ '<|return|>' if loop.last else '<|end|>' }}"
        "{% endif %}{% endif %}{% endfor %}{% if add_generation_prompt %}<|start|>assistant{% endif %}"
    ),
}
NO_CALLS = "{{ raise_exception('No system role') if messages[0].role == 'system' }}" + _turns(
    "{{ m.content }}", tools=""
)
UNREADABLE = _turns("{{ m.content }}" + _calls("run {{ f.name }} on {{ f.arguments.values() | join(' ') }}"))
SPECIAL = sorted({*re.findall(r"<\|\w+\|>|\[CALLS\]", json.dumps(STYLES)), "<|constrain|>", "<|python_tag|>"})


def tokenizer_with(template, has_markers=True, make=tokenizers.byte_level):
    """Without markers, each is spelled in ordinary tokens."""
    tokenizer = make()
    tokenizer.chat_template = template
    if has_markers:
        tokenizer.add_special_tokens({"additional_special_tokens": SPECIAL})
        tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    return tokenizer


class Conversation:
    """The caller's side of a chat, with no model."""

    def __init__(self, tokenizer):
        self.tokenizer, self.reader = tokenizer, PromptReader(tokenizer, len(tokenizer), 10**6)

    def read(self, messages=ASK, tools=TOOLS, choice="auto", template=None, **variables):
        return self.reader.read_chat(messages, "The chat", ChatOptions(template, variables, read_tools(tools, choice)))

    def prompt(self, messages=ASK, **options):
        return self.tokenizer.decode(self.read(messages, **options).ids)

    def pieces(self, said, size=1, reason="stop", grammar=None, stop=(), **options):
        """Of a reply that the ranks send `size` tokens at a time. `said` is text or ids."""
        chat = self.read(**options)
        protocol = chat.reply.protocol
        ids = self.tokenizer.encode(said, add_special_tokens=False) if isinstance(said, str) else said
        if reason == "stop":
            ids, ends = [*ids, 1], protocol.end_ids(frozenset([1]))
            ids = ids[: 1 + next(place for place, token in enumerate(ids) if token in ends)]
        request = Request(0, chat.ids, SamplingMetadata(grammar=grammar))
        stops = (*stop, *protocol.stop_strings)
        assembler = OutputProcessor(request, 0, stops, self.reader.decode, protocol.special.by_id, chat.reply)
        pieces = []
        for start in range(0, len(ids), size):
            is_last = start + size >= len(ids)
            pieces.append(
                assembler.add(Update(0, ids[start : start + size], finish_reason=reason if is_last else None))
            )
            if pieces[-1].finish_reason:
                break
        return pieces

    def parsed(self, said, size=1, **options):
        return fields(join(self.pieces(said, size, **options)))


@cache
def talk(style, has_markers=True):
    return Conversation(tokenizer_with(STYLES.get(style, NO_CALLS), has_markers))


def written(chat, thought, reply, calls):
    """What the template writes after its prompt."""
    listed = [{"id": f"call_{index}", "function": each} for index, each in enumerate(calls)]
    message = {"role": "assistant", "content": reply, "reasoning": thought, "tool_calls": listed}
    return chat.prompt([*ASK, message], add_generation_prompt=False).removeprefix(chat.prompt())


def fields(completion):
    return completion.reasoning, completion.text, [each["function"] for each in completion.tool_calls]


class Script:
    """A GPT-2 whose position table spells texts. Which one it says depends only on the length of the prompt."""

    _FIRST = 700

    def __init__(self, tokenizer, texts):
        self._tokenizer, self._starts, self._ids = tokenizer, {}, [1] * self._FIRST
        for name, text in texts.items():
            self._starts[name] = len(self._ids)
            self._ids += [*tokenizer.encode(text, add_special_tokens=False), 1]

    def save(self, folder):
        width, ids = -(-len(self._tokenizer) // 16) * 16, [*self._ids[1:], *[1] * 64]
        sizes = {"n_embd": width, "n_layer": 1, "n_head": 2, "n_inner": 16, "n_positions": len(ids)}
        ends = {"bos_token_id": 0, "eos_token_id": 1}
        model = GPT2LMHeadModel(GPT2Config(vocab_size=width, tie_word_embeddings=False, **sizes, **ends))
        with torch.no_grad():
            for parameter in model.parameters():
                parameter.zero_()
            model.transformer.ln_f.weight.fill_(1)
            model.transformer.wpe.weight.copy_(torch.eye(width)[ids])
            model.lm_head.weight.copy_(torch.eye(width))
        model.save_pretrained(folder)
        self._tokenizer.save_pretrained(folder)
        return folder

    def asking(self, name, later=(), tools=None, template=None):
        """A chat that the model answers with that text."""
        short = Conversation(self._tokenizer).read([{"role": "user", "content": "."}, *later], tools, template=template)
        return [{"role": "user", "content": "." * (1 + self._starts[name] - len(short.ids))}, *later]
