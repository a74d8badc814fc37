"""How a model lays out a reply. All markers are coded text (see `markers`)."""

import re
from dataclasses import dataclass, replace
from typing import Literal

from shardwise.frontend.chat.markers import ID, KEY, MARKER, NAME, SpecialTokens


@dataclass(frozen=True)
class ReasoningMarkers:
    opening: str
    closing: str


@dataclass(frozen=True)
class ValueMarkers:
    """What surrounds the value of an argument."""

    before: str  # it follows the key
    after: str


@dataclass(frozen=True)
class Members:
    """Arguments that are written one by one, as `<parameter=a>1</parameter>` or `a=1`."""

    opening: str  # before a key
    string: ValueMarkers
    other: ValueMarkers
    separator: str = ""
    quote: str | None = None  # None if strings are not quoted, so that only the schema tells "1" from 1
    is_sorted: bool = False
    has_cdata: bool = False  # around a string with markup in it

    @property
    def repeats_key(self) -> bool:
        return KEY in self.string.after


@dataclass(frozen=True)
class ToolCallFormat:
    """A call is a head, a body, and then either `between` and another body, or `closing`.

    The body is a JSON object with the name and the arguments if `keys` is given. Otherwise the name is in the head,
    and the body is the arguments: as `members` says, or else in JSON.
    """

    heads: tuple[str, ...]  # the first is that of a reply with nothing before its call
    closing: str = ""
    between: str | None = None  # None if the template writes only one call
    keys: tuple[str, ...] | None = None  # in order; empty if the name is the only key
    name_key: str = "name"
    arguments_key: str = "arguments"
    members: Members | None = None
    follows_prose: bool = False  # the template writes content, and then a call with no marker
    without_arguments: "ToolCallFormat | None" = None  # if it then also leaves out the markers around them

    @property
    def without_ids(self) -> "ToolCallFormat":
        """Mistral's templates write an id after the name, which its models leave out."""
        with_id = re.compile(f"(?<={NAME})(?:{MARKER.pattern}){ID}")
        heads = tuple(with_id.sub("", each) for each in self.heads)
        return replace(self, heads=heads, between=self.between and with_id.sub("", self.between))


# Whatever its template says, a model may write a call in JSON or as Python, bare or after any special token.
BARE_CALLS = [
    ToolCallFormat(("",), between=";", keys=("name", "arguments")),
    ToolCallFormat(
        (f"[{NAME}(",),
        ")]",
        f"), {NAME}(",
        members=Members("", ValueMarkers("=", ""), ValueMarkers("=", ""), ", ", "'"),
    ),
]


def described_calls(special: SpecialTokens) -> ToolCallFormat:
    """What we ask of a model whose template has no calls."""
    opening, closing = special.coded("<tool_call>\n"), special.coded("\n</tool_call>")
    return ToolCallFormat((opening,), closing, f"{closing}\n{opening}", ("name", "arguments"))


@dataclass(frozen=True)
class HistoryRules:
    """What a template needs of earlier messages."""

    shows_system: bool = True
    shows_later_system: bool = True
    shows_system_in_any_turn: bool = True  # not only when the last message is the user's
    shows_tools: bool = False
    shows_calls: bool = False
    shows_all_calls: bool = True  # of one message
    takes_reasoning_with_content: bool = True  # beside a call
    arguments_as_json: bool = False
    no_content: Literal[""] | None = ""
    ids: Literal["any", "nine", "named"] = "any"  # nine letters and digits, or functions.NAME:INDEX
    needs_tools: bool = False  # it loops over them, so there must be a list
    needs_reasoning: bool = False  # in every reply, if only an empty one
    needs_parts: bool = False  # it drops content that is a string


@dataclass(frozen=True)
class ReplyFormat:
    header: str  # between a question and every reply
    reasoning: ReasoningMarkers | None
    calls: ToolCallFormat | None  # None if the template writes them in a way that we cannot read
    content_openings: tuple[str, ...] = ()
    content_closings: tuple[str, ...] = ()
    joint: str = ""  # between the reasoning and whatever follows, such as a new message's header
    has_leading_space: bool = False  # the template's own, which is no part of the content
    has_trailing_space: bool = False
    ends: tuple[str, ...] = ()  # of the turn
