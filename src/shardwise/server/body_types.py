"""The kinds of objects that the bodies of requests are made of."""

from collections.abc import Mapping
from functools import cache
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import BaseModel, ConfigDict, Field, model_validator
from pydantic_core import PydanticCustomError

_Item = TypeVar("_Item")
Listed = Annotated[list[_Item], Field(fail_fast=True)]  # or each item of a long list would get an error of its own


class Strict(BaseModel):
    """A field that it does not list is refused by name."""

    model_config = ConfigDict(extra="forbid", strict=True)

    ALIASES: ClassVar[dict[str, str]] = {}  # other names of fields
    IGNORED: ClassVar[frozenset[str]] = frozenset()  # fields that cannot change the answer
    NEUTRAL: ClassVar[dict[str, tuple[Any, ...]]] = {}  # values that count as absent

    @model_validator(mode="before")
    @classmethod
    def _tidied(cls, given: Any) -> Any:
        return cls.tidied(given) if isinstance(given, dict) else given

    @classmethod
    def tidied(cls, given: dict[str, Any]) -> dict[str, Any]:
        """A null is absent, and 4.0 is 4. Of unknown fields one is enough, since each error takes its time."""
        known, kept = _names_of(cls), dict[str, Any]()
        has_unknown = cls.model_config["extra"] != "forbid"
        for name, value in given.items():
            field = cls.ALIASES[name] if cls.ALIASES.get(name) in known else name
            if value is None or name in cls.IGNORED or value in cls.NEUTRAL.get(field, ()):
                continue
            if field != name and given.get(field) not in (None, value):
                raise fault(f"{name} and {field} are the same option, so give only one")
            if field in known or not has_unknown:
                has_unknown |= field not in known
                kept[field] = int(value) if isinstance(value, float) and value.is_integer() else value
        return kept

    def given(self) -> dict[str, Any]:
        return self.model_dump(by_alias=True, exclude_unset=True)


class Loose(Strict):
    """Clients send the parts of a reply back with all that they had, and add their own notes."""

    model_config = ConfigDict(extra="ignore", strict=True)


class Typed(Loose):
    """Its `type` says which fields it must have."""

    NEEDS: ClassVar[Mapping[str, tuple[str, ...]]]
    ADVICE: ClassVar[str] = ""  # for a type that is not supported

    type: str

    @classmethod
    def default_type(cls, given: dict[str, Any]) -> str | None:
        return None

    @classmethod
    def tidied(cls, given: dict[str, Any]) -> dict[str, Any]:
        kept = super().tidied(given)
        kind = kept.setdefault("type", cls.default_type(kept))
        if not isinstance(kind, str) or kind not in cls.NEEDS:
            advice = cls.ADVICE or f"Use one of {', '.join(cls.NEEDS)}"
            raise fault(f"the type {str(kind)[:100]!r} is not supported. {advice.removesuffix('.')}")
        for name in (each for each in cls.NEEDS[kind] if each not in kept):
            raise fault(f"the type {kind} needs {name}")
        return kept


def fault(message: str) -> PydanticCustomError:
    """Raised in a validator, it gets the path of its field."""
    return PydanticCustomError("unsupported", "{message}", {"message": message})


@cache
def _names_of(kind: type[BaseModel]) -> frozenset[str]:
    return frozenset(field.alias or name for name, field in kind.model_fields.items())
