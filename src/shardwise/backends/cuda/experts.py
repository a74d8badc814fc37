"""A layer's experts. No launch depends on the router's choices, so a graph can hold them."""

from collections.abc import Sequence
from itertools import compress

import numpy as np
import torch
from torch import Tensor

from shardwise.backends.cuda.device import CudaDevice, pieces_of, power_of_two
from shardwise.backends.cuda.kernels import routing as kernels
from shardwise.backends.cuda.matrices import Routes, groups_choices, multiply, stacked
from shardwise.backends.interface import Mlp, Projection, Routing, inner_width


class Router:
    def __init__(self, gpu: CudaDevice, routing: Routing) -> None:
        self._gpu, self.routing = gpu, routing
        self._by_expert = [
            None if each is None else gpu.tensor(each) for each in (routing.correction_bias, routing.expert_scales)
        ]

    def __call__(self, logits: Tensor, is_grouped: bool) -> tuple[Routes, Tensor]:
        """With the weights, [tokens, chosen]."""
        gpu, routing, chosen, (tokens, count) = self._gpu, self.routing, self.routing.chosen, logits.shape
        routes = Routes(*(gpu.empty(size, dtype=torch.int32) for size in (tokens * chosen, count * tokens, count)))
        weights = gpu.empty(tokens, chosen, dtype=torch.float32)
        kernels.route[(tokens,)](
            *(logits, routes.choices, weights, *self._by_expert, count, routing.groups),
            *(float(routing.epsilon), float(routing.scale), chosen, routing.chosen_groups, routing.scores),
            *(routing.renormalize, power_of_two(routing.groups), power_of_two(count // routing.groups)),
            num_warps=1,  # so that its many reductions need no barrier
        )
        if is_grouped:
            kernels.list_choices[(count,)](routes, tokens, chosen, 1024)
        return routes, weights


class Experts:
    def __init__(self, gpu: CudaDevice, mlps: Sequence[Mlp]) -> None:
        self._gpu, self._inner = gpu, inner_width(mlps)
        is_held = [mlp.up.matrix.outputs > 0 for mlp in mlps]
        self._is_held = None if all(is_held) else gpu.tensor(np.array(is_held, np.int32))
        self._ups = by_format(gpu, [mlp.up for mlp in mlps])
        self._downs = by_format(gpu, [mlp.down for mlp in mlps])

    def __call__(self, x: Tensor, logits: Tensor, router: Router) -> Tensor:
        gpu, routing, (tokens, hidden) = self._gpu, router.routing, x.shape
        if not tokens or not self._inner:
            return torch.zeros_like(x)
        chosen = routing.chosen
        together = tokens if groups_choices(tokens * chosen, logits.shape[1]) else 1
        routes, weights = router(logits, together > 1)
        inputs = (x[:, None] * weights[..., None]).to(x.dtype).flatten(0, 1) if routing.weighs_inputs else x
        inner, results = x.new_empty(tokens * chosen, self._inner), x.new_empty(tokens * chosen, hidden)
        for up in self._ups:
            multiply(gpu, inputs, inner, up, together, routes)
        for down in self._downs:
            multiply(gpu, inner, results, down, together, routes)
        out = torch.empty_like(x)
        grid = (tokens, pieces_of(hidden, 512))
        kernels.mix[grid](
            results, None if routing.weighs_inputs else weights, routes.choices, self._is_held, out, hidden, chosen, 512
        )
        return out


def by_format(gpu: CudaDevice, projections: Sequence[Projection]) -> list[Projection]:
    """Usually one. A checkpoint may leave some experts unquantized. Those that have no width are in none."""
    formats = [(each.matrix.format, each.gate and each.gate.format) for each in projections]
    found = []
    is_held = [each.matrix.outputs * each.matrix.inputs > 0 for each in projections]
    for wanted in dict.fromkeys(compress(formats, is_held)):
        alike = [each if own == wanted else None for each, own in zip(projections, formats, strict=True)]
        gate = stacked(gpu, [each.gate if each else None for each in alike]) if wanted[1] else None
        matrix = stacked(gpu, [each.matrix if each else None for each in alike])
        found.append(Projection(matrix, gate, projections[0].activation))
    return found
