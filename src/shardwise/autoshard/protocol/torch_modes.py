"""What the caller has switched on in torch around a call. It is carried to the ranks, or else refused."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch.autograd import forward_ad
from torch.nn.modules import module as modules
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from shardwise.autoshard.modules.code import CodeSnapshot
from shardwise.errors import InvalidArgument

_ON_EVERY_RANK = "or run it on every rank, with shardwise.launch and mesh="


@dataclass(frozen=True)
class TorchModes:
    autocast: tuple[tuple[str, torch.dtype], ...] = ()  # by type of device
    default_dtype: torch.dtype = torch.float32
    grad: bool = False  # these two are carried only for code that asks about them
    inference: bool = False

    @staticmethod
    def of_caller(code: CodeSnapshot) -> "TorchModes":
        _refuse_hooks_and_modes()
        code.check()
        kinds = filter(torch.is_autocast_enabled, ("cpu", "cuda", "mps"))
        return TorchModes(
            tuple((kind, torch.get_autocast_dtype(kind)) for kind in kinds),
            torch.get_default_dtype(),
            code.asks_about_gradients and torch.is_grad_enabled(),
            "is_inference_mode_enabled" in code.users_names and torch.is_inference_mode_enabled(),
        )

    def refuse(self, where: str) -> None:
        """Where nothing can be carried."""
        if self.autocast:
            raise InvalidArgument(
                f"torch.autocast does not reach {where}. Call outside it, and give dtype when loading."
            )
        if self.default_dtype != torch.float32:
            raise InvalidArgument(f"torch.set_default_dtype does not reach {where}. Set float32 around the call.")

    @contextlib.contextmanager
    def applied(self, device: str) -> Iterator[None]:
        """A handle presents itself as a CPU model, so the CPU's autocast also counts on other devices."""
        kind, dtypes = torch.device(device).type, dict(self.autocast)
        with contextlib.ExitStack() as stack:
            if dtype := dtypes.get(kind, dtypes.get("cpu")):
                stack.enter_context(torch.autocast(kind, dtype))
            if self.inference:
                stack.enter_context(torch.inference_mode())
            stack.enter_context(torch.set_grad_enabled(self.grad))
            stack.callback(torch.set_default_dtype, torch.get_default_dtype())
            torch.set_default_dtype(self.default_dtype)
            yield


def check_for_engine(code: CodeSnapshot) -> None:
    """Before a request to an LLM that runs a model's own code. Requests share steps, so none has modes."""
    TorchModes.of_caller(code).refuse("an LLM's ranks")
    code.check_variables()


def _refuse_hooks_and_modes() -> None:
    if modules._global_forward_hooks or modules._global_forward_pre_hooks:
        raise InvalidArgument(
            "A global forward hook is registered in this process, and the ranks would not run it. Remove it, read "
            f"outputs with shardwise.debug.capture, {_ON_EVERY_RANK}."
        )
    modes = [*_get_current_function_mode_stack(), *_get_current_dispatch_mode_stack()]
    active = [type(each).__name__ for each in modes if not isinstance(each, DeviceContext)]
    active += ["torch.jit.trace"] * bool(torch._C._get_tracing_state())
    active += ["A torch.func transform"] * torch._C._are_functorch_transforms_active()
    active += ["Forward-mode differentiation"] * (forward_ad._current_level >= 0)
    if active:
        raise InvalidArgument(
            f"{active[0]} is active in this process, and would not see what the ranks compute. Call the model "
            f"outside it, {_ON_EVERY_RANK}."
        )
