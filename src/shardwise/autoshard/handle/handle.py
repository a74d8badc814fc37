"""An object that is called like a model, while the ranks hold the weights."""

import functools
import inspect
import os
from typing import Any, Self

import torch
from torch import Tensor, nn

from shardwise.autoshard.handle.client import ModuleClient
from shardwise.autoshard.protocol.settings import SETTINGS
from shardwise.distributed.caller.local_pool import Rank, ranks_of
from shardwise.errors import InvalidArgument, ShardwiseError
from shardwise.logger import warn
from shardwise.nn.watch import origin_of
from shardwise.sharding.plan import Plan
from shardwise.sharding.regions import join
from shardwise.tensors.module_tree import is_transformers

# Of torch's and transformers' base classes, only these make sense without the weights at hand.
_LOCAL_METHODS = {"can_generate", "num_parameters", "_prepare_generation_config", "_get_name"}
_BASE_METHODS_ON_RANKS = {"get_input_embeddings", "get_output_embeddings", "get_encoder", "get_decoder"}
_BASE_CLASSES = {"Module", "PreTrainedModel", "ModuleUtilsMixin", "PushToHubMixin", "PeftAdapterMixin"}


class Handle:
    """What `shardwise.load` and `shardwise.parallelize` return: it is called like the model, and the ranks do the work.

    `model(...)`, `model.generate(...)` and the model's other methods run on the ranks, and return the usual types with
    CPU tensors. A submodule, such as `model.encoder`, is a handle too. Changes to `model.config` and
    `model.generation_config` reach the ranks with the next call.

    A handle is for inference: it is always in eval mode, and has no backward pass. To train, use `shardwise.launch` and
    load the model with `mesh=`.

    Example:
        ```python
        with shardwise.load("google-t5/t5-small", tp=2) as model:
            tokens = model.generate(**inputs, max_new_tokens=16)
        ```
    """

    _client: ModuleClient
    _path: str
    device = torch.device("cpu")  # where inputs and results are; each rank's own is in `ranks`
    training = False

    def __init__(self, client: ModuleClient, path: str) -> None:
        vars(self).update(_client=client, _path=path)

    @property
    def plan(self) -> Plan:
        """How the weights are sharded across the ranks."""
        return Plan(self._client.plan)

    @property
    def ranks(self) -> list[Rank]:
        """Each rank's `pid`, `device` and `weight_bytes`."""
        session = self._client.session
        return ranks_of(session.pool.pids, session.ready, self._client.devices)

    @property
    def hf_device_map(self) -> dict[str, str]:
        """Tells `transformers.pipeline` not to move the model."""
        return {"": "cpu"}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Runs the module's `forward` on the ranks, and returns its output."""
        return self._client.call(self._path, "__call__", args, kwargs)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Gathers the weights from the ranks, a little at a time, and writes the whole model.

        A transformers model becomes an ordinary checkpoint. For any other module, its `state_dict` is written.

        Args:
            folder: Where to write. A former save there is replaced, but a folder with other files is refused.
        """
        if self._path:
            raise InvalidArgument(f"{self._path} cannot be saved alone. Call save on the whole model.")
        if hasattr(self._module, "save"):
            warn(f"{type(self).__name__}.save is not run, since on a rank it would see only that rank's shards.")
        self._client.save(folder)

    def close(self) -> None:
        """Stops the ranks and frees their memory, as leaving a `with` block or dropping the last reference does."""
        self._client.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def eval(self) -> Self:
        """Returns the handle, which is in eval mode already."""
        return self

    def __repr__(self) -> str:
        return f"<{type(self).__name__} on {self.plan.tp} shardwise ranks>"

    def __reduce__(self) -> Any:
        raise ShardwiseError("A model on ranks cannot be copied or pickled. Load another.")

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        value = getattr(self._module, name)
        if isinstance(value, nn.Module):
            path = next(path for path, each in self._client.skeleton.named_modules() if each is value)
            return handle_for(self._client, path)
        if isinstance(value, Tensor):
            if join(self._path, name) in self._client.plan.splits:
                raise ShardwiseError(f"{join(self._path, name)} is split over the ranks, so no process has it.")
            return self._client.read(self._path, name)
        if self._may_have_changed(name, value):
            return self._client.read(self._path, name)
        return self._method(name, value) if inspect.ismethod(value) and name not in _LOCAL_METHODS else value

    def __setattr__(self, name: str, value: Any) -> None:
        if self._path or name not in SETTINGS or type(value) is not type(getattr(self._module, name, None)):
            raise InvalidArgument(
                f"Setting {name} would not reach the ranks. Only the model's config and generation_config can change."
            )
        setattr(self._module, name, value)

    @property
    def _module(self) -> Any:
        return self._client.skeleton.get_submodule(self._path)

    def _may_have_changed(self, name: str, value: Any) -> bool:
        """The user's own module may keep state in plain attributes. Head counts are those of the whole."""
        is_plain = name in vars(self._module) and name not in SETTINGS and name[0] != "_" and not callable(value)
        is_count = any(join(self._path, name) in region.attributes for region in self._client.plan.regions.values())
        is_own = origin_of(type(self._module).__module__) == "user" or not is_transformers(self._client.skeleton)
        return is_plain and not is_count and (is_own or isinstance(value, list | dict))

    def _method(self, name: str, method: Any) -> Any:
        is_base = any(each.__name__ in _BASE_CLASSES and name in vars(each) for each in type(self._module).__mro__)

        @functools.wraps(method)
        def on_ranks(*args: Any, **kwargs: Any) -> Any:
            if is_base and name not in (*_BASE_METHODS_ON_RANKS, "forward"):
                raise ShardwiseError(
                    f"{name} needs the module itself, and this is a handle to its shards on the ranks. Choose devices "
                    "and dtype when loading, and write the weights with save. For a real module on each rank, use "
                    "shardwise.launch and mesh=."
                )
            return self._client.call(self._path, "__call__" if name == "forward" else name, args, kwargs)

        return on_ranks


class _ListHandle(Handle):
    def __len__(self) -> int:
        return len(self._module)

    def __getitem__(self, key: int | str | slice) -> Any:
        if isinstance(key, slice):
            return [self[index] for index in range(len(self))[key]]
        return self.__getattr__(key if isinstance(key, str) else list(self._module._modules)[key])


def handle_for(client: ModuleClient, path: str = "") -> Any:
    """Its class has the module's name, since pipelines choose by that."""
    module = client.skeleton.get_submodule(path)
    is_list = isinstance(module, nn.ModuleList | nn.Sequential | nn.ModuleDict)
    return type(type(module).__name__, (_ListHandle if is_list else Handle,), {})(client, path)


def client_of(handle: Handle) -> ModuleClient:
    """Not an attribute, since every public name of a handle belongs to the user's model."""
    return handle._client


def path_of(handle: Handle) -> str:
    """Of its module, within the model."""
    return handle._path
