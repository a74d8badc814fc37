"""What a script has replaced in transformers itself. Neither the decoder nor a new process would have it."""

import inspect
import re
import sys
from collections.abc import Iterator
from functools import partial
from types import FunctionType
from typing import Any

from torch import nn

from shardwise.autoshard.modules.code_search import home_of

# Those whose decorators transformers uses count too.
_OWN_PACKAGES = {"transformers", "torch", "huggingface_hub", "kernels", *sys.stdlib_module_names}
_BUILDERS = ("__init__", "_init_weights")


def patched_code(model: nn.Module) -> Iterator[str]:
    """The functions and methods that a call of the model may run."""
    yield from (name for name, each in _members(model) if _is_foreign(each) and not name.endswith(_BUILDERS))
    yield from (name for name, each in _definitions(model) if _is_foreign(each) and not isinstance(each, type))
    attentions = getattr(sys.modules.get("transformers.modeling_utils"), "ALL_ATTENTION_FUNCTIONS", {})
    for attention in {getattr(getattr(each, "config", None), "_attn_implementation", "") for each in model.modules()}:
        if _is_foreign(attentions.get(attention)):
            yield f"attention function {attention!r}"


def patched_builders(model: nn.Module) -> Iterator[str]:
    """The classes and constructors, whose work a model in memory carries with it."""
    yield from (name for name, each in _members(model) if _is_foreign(each) and name.endswith(_BUILDERS))
    yield from (name for name, each in _definitions(model) if _is_foreign(each) and isinstance(each, type))


def _classes(model: nn.Module) -> list[type]:
    kinds = dict.fromkeys(kind for each in model.modules() for kind in type(each).__mro__)
    return [kind for kind in kinds if kind.__module__.startswith(("transformers.models.", "transformers.activations"))]


def _members(model: nn.Module) -> Iterator[tuple[str, Any]]:
    for kind in _classes(model):
        methods = ((name, each) for name, each in vars(kind).items() if not isinstance(each, type))
        yield from ((f"{kind.__name__}.{name}", each) for name, each in methods)


def _definitions(model: nn.Module) -> Iterator[tuple[str, Any]]:
    """Not a file's imports, which may well come from other packages."""
    for file in dict.fromkeys(sys.modules[kind.__module__] for kind in _classes(model)):
        names = re.findall(r"^(?:def|class) (\w+)", inspect.getsource(file), re.MULTILINE)
        yield from ((name, getattr(file, name, None)) for name in names)


def _is_foreign(code: Any) -> bool:
    code = code.func if isinstance(code, partial) else code.__func__ if isinstance(code, staticmethod) else code
    if not isinstance(code, FunctionType | type):
        return False
    home = code.__module__ if isinstance(code, type) else home_of(code)
    return home.partition(".")[0] not in _OWN_PACKAGES
