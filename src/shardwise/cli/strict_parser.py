"""Refusing a command line that the parser would misread, or answer with a misleading hint."""

import os
from typing import Any

from typer.core import TyperCommand, TyperGroup, TyperOption

from shardwise.declarations import spelling
from shardwise.logger import warn
from shardwise.option_hints import synonym_among, typo_among


class _PlainSwitches:
    def get_params(self, ctx: Any) -> list[Any]:
        """The help would show "<bool>" beside a switch, as if it took a value."""
        parameters: list[Any] = super().get_params(ctx)  # type: ignore[misc]
        for each in parameters:
            if getattr(each, "is_flag", False):
                each.metavar = ""
        return parameters


class Commands(_PlainSwitches, TyperGroup):
    pass


class StrictCommand(_PlainSwitches, TyperCommand):
    """The parser alone keeps only the last value of a repeated flag, and suggests any flag that looks alike."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        options = [each for each in self.get_params(ctx) if isinstance(each, TyperOption)]
        by_flag = {flag: option for option in options for flag in (*option.opts, *option.secondary_opts)}
        given: dict[str | None, str | None] = {}
        words = iter(args)
        for word in words:
            if word == "--":
                break
            if not word.startswith("--"):
                continue
            flag, has_value, attached = word.partition("=")
            if (option := by_flag.get(flag)) is None:
                ctx.fail(f"No such option: {flag}.{_hint(flag, list(by_flag))}")
            else:
                value = flag if option.is_flag else attached if has_value else next(words, None)
                if not option.multiple and given.setdefault(option.name, value) != value:
                    ctx.fail(f"{flag} is given more than once, with different values. Give it once.")
        if prefix := ctx.auto_envvar_prefix:
            known = [f"{prefix}_{each.name.upper()}" for each in self.get_params(ctx)]
            for name in (name for name in os.environ if name.startswith(f"{prefix}_") and name not in known):
                guess = typo_among(name, [each.lower() for each in known])
                warn(f"{name} stands for no flag, so it is ignored.{f' Use {guess.upper()}.' if guess else ''}")
        return super().parse_args(ctx, args)


def _hint(flag: str, flags: list[str]) -> str:
    name, *known = (each.removeprefix("--").replace("-", "_") for each in (flag, *flags))
    guess = synonym_among(name, known) or typo_among(name, known)
    return f" Use {spelling(guess)}." if guess else ""
