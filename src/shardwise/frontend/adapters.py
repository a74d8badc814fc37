"""Which of a model's unmerged adapters a call asks for."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from shardwise.errors import InvalidArgument
from shardwise.frontend.chat.reader import ChatOptions
from shardwise.frontend.inputs.prompts import Encoded

if TYPE_CHECKING:
    from shardwise.models.unmerged import UnmergedAdapter

Template = TypeVar("Template")


class ChosenAdapter(NamedTuple):
    """By default, none."""

    number: int = 0  # as in a Request
    adapter: "UnmergedAdapter | None" = None

    def template_unless(self, given: Template) -> Template | str | None:
        """A chat template that was given comes first, then the adapter's."""
        return self.adapter.chat_template if self.adapter and given is None else given

    def chat_options(self, options: ChatOptions) -> ChatOptions:
        return replace(options, template=self.template_unless(options.template))

    def put_on(self, prompt: Encoded) -> Encoded:
        if self.adapter is None:
            return prompt
        if prompt.images and self.adapter.changes_tower:
            raise InvalidArgument(
                f"The adapter {self.adapter.name!r} also changes the vision tower, which all requests share, so it "
                "takes no images. Merge it instead, by opening the model with adapter= (--adapter)."
            )
        return replace(prompt, adapter=self.number)


class Adapters:
    def __init__(self, adapters: Sequence["UnmergedAdapter"]) -> None:
        numbered = list(enumerate(adapters, 1))
        self.by_name = {each.name: ChosenAdapter(at, each) for at, each in numbered if not each.is_always_applied}
        self.always_applied = next((at for at, each in numbered if each.is_always_applied), 0)

    def choose(self, name: object) -> ChosenAdapter:
        if name is None:
            return ChosenAdapter()
        if isinstance(name, str) and name in self.by_name:
            return self.by_name[name]
        known = f"It has {', '.join(map(repr, self.by_name))}. " if self.by_name else ""
        raise InvalidArgument(
            f"The model has no adapter named {name!r}. {known}"
            'Name adapters as you open it, with adapters={"name": "folder"}.'
        )

    def for_each(self, count: int, names: object) -> list[ChosenAdapter]:
        """From one name for all the prompts, or a list with one for each."""
        if not isinstance(names, list | tuple):
            return [self.choose(names)] * count
        if len(names) != count:
            raise InvalidArgument(f"adapter has {len(names)} names for {count} prompts. Give one, or one for each.")
        return list(map(self.choose, names))
