"""Ranks import their own copy of a model's code, so a patch or a changed global value in the caller must be noticed."""

import contextlib
import inspect
import operator
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from types import FunctionType
from typing import Any

from torch import Tensor, nn

from shardwise.autoshard.modules.code_search import MISSING, Binding, CodeSearch, home_of, is_code, repeats_a_base
from shardwise.autoshard.modules.outputs import tensors_in
from shardwise.autoshard.modules.state import is_plain, state_of
from shardwise.errors import InvalidArgument
from shardwise.nn.watch import origin_of


@dataclass(frozen=True)
class Expected:
    """What the caller had when it sent the model."""

    code: list[tuple[Binding, str]]
    variables: list[Binding]
    values: dict[int, Any]  # of the plain ones among the variables, which a script may have set after its imports

    def adopt(self) -> None:
        """On a rank."""
        for place, identity in self.code:
            with contextlib.suppress(ImportError, AttributeError):  # a part of a library that only the caller has
                own = place.getter()()
                if own is not None and _identity(own) != identity:  # None is set later, by a lazy import
                    raise _replaced(place, "in this process")
        _VARIABLES[:] = self.variables
        set_variables(self.values)


_VARIABLES: list[Binding] = []  # on a rank, which has one model


def set_variables(values: Mapping[int, Any]) -> None:
    for index, value in values.items():
        _VARIABLES[index].set(value)


class CodeSnapshot:
    """The caller's side."""

    def __init__(self, model: nn.Module) -> None:
        search = CodeSearch(model)
        self.users_names = search.users_names
        has_encoder = any(isinstance(each, nn.TransformerEncoder) for each in model.modules())  # it zeroes padding
        self.asks_about_gradients = has_encoder or "is_grad_enabled" in search.users_names
        self._code, self._variables, self._names = list(search.code), list(search.variables), search.names
        self._getters = [each.getter() for each in self._code]
        self._bound = [each() for each in self._getters]
        self._classes = {
            kind: {name for name in vars(kind) if name not in search.names or not repeats_a_base(kind, name)}
            for kind in search.classes
        }
        self._functions = [(each, each.__code__) for each in search.functions]
        self._readers = [each.getter() for each in self._variables]
        self._states = [state_of(each()) for each in self._readers]

    def expected(self) -> Expected:
        code = [(place, _identity(value)) for place, value in zip(self._code, self._bound, strict=True)]
        values = {index: value for index, each in enumerate(self._readers) if is_plain(value := each())}
        return Expected([each for each in code if isinstance(each[0].owner, str)], self._variables, values)

    def check(self) -> None:
        if not all(map(operator.is_, map(operator.call, self._getters), self._bound)):
            for place, getter, before in zip(self._code, self._getters, self._bound, strict=True):
                if not _is_same(unwrapped(getter()), unwrapped(before)):
                    raise _replaced(place, "since the model was loaded")
        for function, code in self._functions:
            if function.__code__ is not code and function.__code__ != code:  # as a notebook's autoreload does
                raise _replaced(function.__qualname__, "since the model was loaded")
        for kind, had in self._classes.items():
            if len(vars(kind)) != len(had):
                for name in (vars(kind).keys() - had) & self._names:
                    counts = is_code(vars(kind)[name]) or origin_of(kind.__module__) == "user"
                    if counts and not repeats_a_base(kind, name):
                        raise _replaced(Binding(kind, name), "since the model was loaded")

    @contextlib.contextmanager
    def changed_variables(self) -> Iterator[dict[int, Any]]:
        """By their index. They count as sent once the block has ended well."""
        values = [each() for each in self._readers]
        states = list(map(state_of, values))
        changed = [index for index, state in enumerate(states) if state != self._states[index]]
        for index in changed:
            self._states[index] = MISSING  # if the call fails, the ranks may have either
        yield {index: values[index] for index in changed if values[index] is not MISSING}
        self._states = states

    def requiring_gradients(self) -> list[Tensor]:
        """The global tensors that do."""
        return [each for reader in self._readers for each in tensors_in(reader()) if each.requires_grad]

    def check_variables(self) -> None:
        for place, reader, state in zip(self._variables, self._readers, self._states, strict=True):
            if state_of(reader()) != state:
                raise InvalidArgument(f"{place} has changed since the model was loaded. Set it back, or load again.")


def unwrapped(value: Any) -> Any:
    """Importing torch's compiler wraps some of torch's functions, to no effect on their results."""
    while isinstance(value, FunctionType) and home_of(value).startswith("torch._") and hasattr(value, "__wrapped__"):
        value = value.__wrapped__
    return value


def _is_same(now: Any, before: Any) -> bool:
    """Running a notebook's cell again defines its functions anew."""
    if not isinstance(now, FunctionType) or not isinstance(before, FunctionType) or now.__closure__:
        return now is before
    defaults = [state_of((each.__defaults__, each.__kwdefaults__)) for each in (now, before)]
    return now.__code__ == before.__code__ and now.__globals__ is before.__globals__ and defaults[0] == defaults[1]


def _identity(value: Any) -> str:
    """The same in another process."""
    value = unwrapped(value.__func__ if isinstance(value, staticmethod | classmethod) else value)
    if isinstance(value, FunctionType):
        inner = _identity(value.__wrapped__) if hasattr(value, "__wrapped__") else ""
        return f"{home_of(value)}.{value.__code__.co_qualname} {inner}"
    return value.__name__ if inspect.isroutine(value) or isinstance(value, type) else type(value).__name__


def _replaced(place: Binding | str, when: str) -> InvalidArgument:
    return InvalidArgument(
        f"{place} has been replaced {when}, but the ranks run the original. Undo the patch, put the change in layers "
        "of your own class and load again, or make it on every rank, with shardwise.launch and mesh=."
    )
