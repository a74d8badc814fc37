"""The forms in which examples come. Each becomes a line with "text" or "messages", or a pair of such lines."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from shardwise.cli.finetune.columns import NAMES
from shardwise.cli.finetune.data_source import DataOptions
from shardwise.cli.finetune.fields import Fields, as_text, listed
from shardwise.cli.finetune.messages import as_messages, read_history, read_messages
from shardwise.cli.finetune.training_template import TrainingTemplate
from shardwise.cli.finetune.turns import shared_length
from shardwise.errors import InvalidArgument
from shardwise.frontend.chat.history import Message

_JOINED = "The model has no chat template, so each reply follows its prompt with nothing between them."


class Example(NamedTuple):
    lines: list[dict[str, Any]]  # none if it is empty; two for a preference: the chosen, and the rejected
    prompt: str = ""  # the beginning of their "text", which is not trained
    note: str | None = None  # for a warning


def names_a_form(names: Collection[str]) -> bool:
    parts = {part for part, spellings in NAMES.items() if any(each in names for each in spellings)}
    pairs = [{"chosen", "rejected"}, {"prompt", "completion"}, {"input", "completion"}]
    return any(each <= parts for each in [{"text"}, {"messages"}, *pairs])


def no_known_form(columns: list[str]) -> str:
    found = f"The columns are {listed(columns)}" if columns else "There are no columns"
    return (
        f'{found}, but an example needs "text", "messages", "prompt" and "completion", or "chosen" and "rejected". '
        "Name yours with --column, as in --column prompt=title --column completion=body."
    )


def read_example(row: Mapping[str, Any], fields: Fields, options: DataOptions, template: TrainingTemplate) -> Example:
    if row and all(isinstance(each, dict) and each and all(map(str.isdigit, each)) for each in row.values()):
        raise InvalidArgument('It holds whole columns, as pandas writes by default. Give to_json orient="records".')
    _pass_over_other_forms(fields)
    is_pair = fields.has("chosen") and fields.has("rejected")
    if fields.has("text") or fields.has("messages"):
        return _whole(fields, is_pair)
    if fields.has("chosen") or fields.has("rejected"):
        if not (fields.has_column("chosen") and fields.has_column("rejected")):
            raise InvalidArgument(
                f'A preference needs "chosen" and "rejected", and the columns are {listed(list(row))}. Name the other '
                "with --column, or train on one reply with --column completion=COLUMN."
            )
        return (
            _prompted(fields, [fields.take("chosen"), fields.take("rejected")], options, template)
            if is_pair
            else Example([])
        )
    has_prompt = fields.has_column("prompt") or fields.has_column("input")
    if has_prompt and fields.has("completion"):
        return _prompted(fields, [fields.take("completion")], options, template)
    if has_prompt and (fields.has_column("completion") or fields.has_column("chosen")):
        return Example([])
    if fields.has_column("text") and not fields.has("completion"):
        return Example([fields.rest | {"text": ""}])
    if fields.has_column("messages") and not fields.has("completion"):
        raise InvalidArgument("The chat is empty. Add a message and a reply, or remove the line.")
    raise InvalidArgument(no_known_form(list(row)))


def _pass_over_other_forms(fields: Fields) -> None:
    """A column that the user has named decides the form."""
    mapped = fields.mapped.keys()
    if {"text", "messages", "prompt", "completion", "chosen", "rejected"}.isdisjoint(mapped):
        return
    is_pair = not {"chosen", "rejected"}.isdisjoint(mapped)
    fields.pass_over("text")
    if not is_pair or "messages" in fields.rest:
        fields.pass_over("messages")
    if is_pair:
        fields.pass_over("completion")
    elif "completion" in mapped:
        fields.pass_over("chosen")
        fields.pass_over("rejected")


def _whole(fields: Fields, is_pair: bool) -> Example:
    """A row with a text or a chat. The encoder checks that this holds whatever else the row has."""
    texts, chats = fields.keys("text"), fields.keys("messages")
    is_plain = ("text" in texts) != ("messages" in chats)
    if fields.has("text") and fields.has("messages") and not is_plain:
        raise InvalidArgument(
            f'A line has "text" or "messages", not both, and this one has {listed(texts + chats) or "both"}. '
            "Give --ignore-column for the one not to train on."
        )
    if not fields.has("messages") or "text" in texts:
        text, note = as_text(fields.take("text"), "text"), None
        if others := chats or ((fields.has("prompt") and fields.keys("completion")) or []):
            note = f'"text" is trained on in full. To train only on {listed(others)}, give --ignore-column text.'
        return Example([fields.rest | {"text": text}], note=note)
    messages, note = read_messages(fields.take("messages"), "messages"), None
    if is_pair and messages and messages[-1].get("role") != "assistant":
        return _chats(fields, messages, [fields.take("chosen"), fields.take("rejected")])
    if is_pair:
        flag = f"--ignore-column {chats[0] if chats else 'COLUMN'}"
        note = f"The chat is trained on, and not the preference pair beside it. For preference tuning, give {flag}."
    return Example([fields.rest | {"messages": messages}], note=note)


def _prompted(fields: Fields, replies: list[Any], options: DataOptions, template: TrainingTemplate) -> Example:
    """Alpaca, prompt and completion, or a preference pair."""
    prompt = fields.take("prompt")
    if (chat := as_messages(prompt)) is not None:
        return _chats(fields, chat, replies)
    pieces = [prompt, fields.take("input"), fields.take("context")]
    prompt = "\n\n".join(as_text(each, "prompt") for each in pieces if each is not None)
    is_raw = options.raw_prompts or not template.exists
    if any(as_messages(each) is not None for each in replies) or (prompt and not is_raw):
        if prompt.lstrip().startswith(template.special_tokens):
            raise InvalidArgument(f"The prompt {prompt[:40]!r} has a chat's markup already. Give --raw-prompts.")
        return _chats(fields, [{"role": "user", "content": prompt}] if prompt else [], replies)
    texts = [prompt + as_text(each, "reply") for each in replies]
    note = _JOINED if prompt and not options.raw_prompts else None
    if not prompt and len(texts) == 2:  # as in TRL, the prompt is then what both begin with
        prompt = texts[0][: shared_length(*texts)].removesuffix(" ")
    if not prompt:
        raise InvalidArgument("The prompt is empty or missing. Add one, or remove the line.")
    return Example([fields.rest | {"text": text} for text in texts], prompt, note)


def _chats(fields: Fields, prompt: list[Message], replies: list[Any]) -> Example:
    endings = [as_messages(each) or [{"role": "assistant", "content": as_text(each, "reply")}] for each in replies]
    if any(each[0].get("role") != "assistant" for each in endings):
        prompt, endings = _split_off_prompt(prompt, endings)
    if not prompt:
        raise InvalidArgument("The prompt is empty or missing. Add one, or remove the line.")
    if len(endings) == 1 and (reasoning := fields.take("reasoning")) is not None:
        endings[0][0] = {"reasoning_content": as_text(reasoning, "reasoning")} | endings[0][0]
    prompt = [each | {"weight": 0} if each.get("role") == "assistant" else each for each in prompt]
    history = read_history(fields.take("history"))  # its replies are trained, like the earlier ones of a chat
    if len(endings) == 2:
        history = [each | {"weight": 0} for each in history]
    opening = prompt[0].get("role") == "system"
    prompt = [*prompt[:opening], *history, *prompt[opening:]]
    return Example([fields.rest | {"messages": [*prompt, *each]} for each in endings])


def _split_off_prompt(stated: list[Message], chats: list[list[Message]]) -> tuple[list[Message], list[list[Message]]]:
    """Each of these chats repeats the prompt."""
    shared = 0
    while all(shared < len(each) - 1 and each[shared] == chats[0][shared] for each in chats):
        shared += 1
    prompt, endings = chats[0][:shared], [each[shared:] for each in chats]
    if any(each[0].get("role") != "assistant" for each in endings):
        raise InvalidArgument("The chats must begin with the same messages, and then have a reply of the assistant.")
    texts = [str(each.get("content")).strip() for each in prompt]
    if any(str(each.get("content")).strip() not in texts for each in stated):
        raise InvalidArgument("The prompt is not in the chat that follows it. Remove one, or give --ignore-column.")
    return prompt, endings
