"""Reading one rank's slices of the weights into a back end."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import cast

import numpy as np

from shardwise.backends.interface import Activation, Attention, Backend, HeadShare, Matrix, Mlp, Norm, Projection
from shardwise.models.cache_transfer import HeldCache
from shardwise.models.decoder import Decoder, Entry, Exit, Layer, Table
from shardwise.models.eagle import EagleHead
from shardwise.models.shard_plan import rows_held
from shardwise.models.spec import LinearSpec, ModelSpec, NormSpec
from shardwise.models.weight_reader import HeldMatrix, HeldVector, Patch, Placing, Question
from shardwise.quantization.codes import Blocks
from shardwise.quantization.tensors import Arrangement, QuantizedTensor
from shardwise.sharding.ranges import Ranges, scaled, total_length
from shardwise.sharding.tensor_plan import DecoderPlan
from shardwise.tensors.dtypes import STORAGE, Array, convert
from shardwise.tensors.sources import RandomTensor, TensorSource, read_in_pieces


def random_tensors(plan: DecoderPlan, dtype: str) -> dict[str, TensorSource]:
    """Norm weights lie around 1, and everything else around 0."""
    around_zero, around_one = RandomTensor.make_pool(0, dtype), RandomTensor.make_pool(1, dtype)
    return {
        name: RandomTensor(name, t.shape, around_one if len(t.shape) == 1 and "weight" in name else around_zero)
        for name, t in plan.tensors.items()
    }


@dataclass
class Loader:
    description: ModelSpec
    plan: DecoderPlan
    rank: int
    tensors: Mapping[str, TensorSource]
    dtype: str
    kv_dtype: str
    backend: Backend
    on_read: Callable[[int], None]  # takes a count of parameters
    spread: int = 1  # as in Capacity
    shares_routes: bool = False  # as in Job
    caches: dict[int, HeldCache] = field(default_factory=dict)  # by layer
    _vectors: dict[str, Array] = field(default_factory=dict)
    _arrangements: dict[LinearSpec, Arrangement] = field(default_factory=dict)  # of the matrices being read
    _held: dict[str, list[HeldMatrix | HeldVector]] = field(default_factory=dict)

    @property
    def weight_bytes(self) -> int:
        return self.backend.weight_bytes + sum(vector.nbytes for vector in self._vectors.values())

    def load(self) -> Decoder:
        model = self.description
        end = self._exit() if self.plan.is_last else None
        entry = self._entry(end.head.matrix if end and model.tied else None) if self.plan.layers.start == 0 else None
        return Decoder(model.hidden, entry, self._layers(), end)

    def load_head(self, model: Decoder) -> tuple[Decoder, EagleHead]:
        """For the description of an EAGLE head: the model, which now shares its features, and the head."""
        own, held = self.description, self.plan.attributes[self.rank]
        assert own.eagle and model.entry and model.exit
        words = model.entry.words
        if own.embedding not in own.borrowed:
            words = Table(self._matrix(LinearSpec(own.embedding)), held["words"].start)
        head = EagleHead(
            words=words,
            hidden=own.hidden,
            fusion=None if own.eagle.taps else Projection(self._matrix(own.eagle.fusion)),
            feature_norm=self._norm(own.eagle.feature_norm) if own.eagle.feature_norm else None,
            is_residual_normed=own.eagle.is_residual_normed,
            layers=self._layers(),
            final_norm=self._norm(own.final_norm) if own.final_norm else None,
            head=model.exit.head if own.head.weight in own.borrowed else Projection(self._matrix(own.head)),
        )
        taps = {}
        for index, layer in enumerate(own.eagle.taps):
            inputs = scaled(range(index, index + 1), own.eagle.fusion_inputs // len(own.eagle.taps))
            part = replace(own.eagle.fusion, inputs=inputs, bias=None if index else own.eagle.fusion.bias)
            taps[layer] = Projection(self._matrix(part))
        return replace(model, taps=taps, shares_last_state=not taps), head

    def read_back(self, question: Question) -> list[Patch]:
        held = self._held.get(question.name, ())  # or another stage has it
        return [patch for each in held for patch in each.patches(question.plane, question.rows)]

    def _entry(self, tied: Matrix | None) -> Entry:
        model, positions = self.description, None
        words = self._matrix(LinearSpec(model.embedding)) if tied is None else tied
        if model.position_table:
            first = rows_held(self.plan, model.position_table, self.rank).start - model.position_offset
            positions = Table(self._matrix(LinearSpec(model.position_table)), first)
        return Entry(
            words=Table(words, rows_held(self.plan, model.embedding, self.rank).start),
            scale=convert(convert(np.array([model.embedding_scale]), self.dtype), "float32").item(),
            width=model.embedding_width,
            positions=positions,
            project_in=Projection(self._matrix(model.narrow_embedding[1])) if model.narrow_embedding else None,
            norm=self._norm(model.embedding_norm) if model.embedding_norm else None,
        )

    def _exit(self) -> Exit:
        model = self.description
        head = self._matrix(replace(model.head, weight=model.head_weight))
        return Exit(
            norm=self._norm(model.final_norm) if model.final_norm else None,
            project_out=Projection(self._matrix(model.narrow_embedding[2])) if model.narrow_embedding else None,
            head=Projection(head, None, Activation("soft_cap", (cap,)) if (cap := model.logit_soft_cap) else None),
        )

    def _layers(self) -> tuple[Layer, ...]:
        heads = zip(*(each["heads"] for each in self.plan.attributes), strict=True)
        return tuple(map(self._layer, self.plan.layers, heads))

    def _layer(self, index: int, heads: Sequence[range]) -> Layer:
        """`heads` has those of each rank."""
        layer = self.description.layers[index]
        activation = layer.activation.fixed
        if learned := tuple(self._vector(name).item() for name, _ in layer.activation.learned):
            activation = replace(activation, parameters=learned)
        return Layer(
            residual=self.description.residual,
            attention_norm=self._norm(layer.attention_norm),
            qkv=tuple(Projection(self._matrix(*alike)) for _, alike in groupby(layer.attention.qkv, self._layout)),
            attention=self._attention(index, heads),
            output=Projection(self._matrix(layer.attention.output)),
            mlp_norm=self._norm(layer.mlp_norm),
            mlps=tuple(
                Mlp(
                    Projection(self._matrix(mlp.up), mlp.gate and self._matrix(mlp.gate), activation),
                    Projection(self._matrix(mlp.down)),
                )
                for mlp in layer.mlps
            ),
            router=Projection(self._router(layer.router)) if layer.router else None,
            experts_per_token=self.description.experts_per_token,
            renormalize_experts=self.description.renormalize_experts,
            output_norms=tuple(map(self._norm, layer.output_norms or ())),
            shares_routes=self.shares_routes,
        )

    def _router(self, router: LinearSpec) -> Matrix:
        if self.rank == 0 or not self.shares_routes:
            return self._matrix(router)
        experts, hidden = self.plan.tensors[router.weight].shape
        self.on_read(experts * hidden)
        return self.backend.matrix((experts, hidden), [np.zeros((experts, hidden), STORAGE[self.dtype])], None)

    def _attention(self, layer: int, heads_by_rank: Sequence[range]) -> Attention:
        model, heads, share = self.description, heads_by_rank[self.rank], None
        attention, group = model.layers[layer].attention, model.heads // model.kv_heads
        if self.spread > 1:
            given = range(-(-heads.start // group), -(-heads.stop // group))  # those whose first reader is here
            heads, share = range(model.heads), HeadShare(self.rank, heads, model.kv_heads_read_by(heads), given)
        kv_heads = model.kv_heads_read_by(heads)
        cache = self.backend.cache(len(kv_heads), model.head_dim, self.kv_dtype)
        self.caches[layer] = HeldCache(self.backend, cache, kv_heads, self.rank % self.spread, self.spread)
        return Attention(
            cache=cache,
            head_dim=model.head_dim,
            group_starts=(*(max(0, kv_head * group - heads.start) for kv_head in kv_heads), len(heads)),
            slopes=model.slopes[heads.start : heads.stop] or (0.0,) * len(heads),
            scale=attention.scale or model.head_dim**-0.5,
            rotary=attention.rotary,
            soft_cap=attention.soft_cap,
            window=attention.window,
            query_norm=self._norm(attention.query_norm) if attention.query_norm else None,
            key_norm=self._norm(attention.key_norm) if attention.key_norm else None,
            share=share,
        )

    def _norm(self, norm: NormSpec) -> Norm:
        weight, bias = (self._vector(name) if name else None for name in (norm.weight, norm.bias))
        if weight is not None and norm.weight_offset:
            weight = weight + norm.weight_offset
        return Norm(weight, bias, norm.epsilon, norm.centered)

    def _layout(self, linear: LinearSpec) -> object:
        """Linears with the same one can be one matrix."""
        source = self.tensors[linear.weight]
        if not isinstance(source, QuantizedTensor):
            return None
        return source.coding, self._arrangement(linear).order.tobytes()

    def _arrangement(self, linear: LinearSpec) -> Arrangement:
        if linear not in self._arrangements:
            source = cast(QuantizedTensor, self.tensors[linear.weight])
            self._arrangements[linear] = source.arrange(self._selection(linear)[1])
        return self._arrangements[linear]

    def _matrix(self, *linears: LinearSpec) -> Matrix:
        """The linears' rows, one after the other."""
        outputs = sum(total_length(self._selection(each)[0]) for each in linears)
        columns = self._selection(linears[0])[1]
        biases = [self._vector(each.bias) for each in linears if each.bias]
        bias = np.concatenate(biases) if any(map(len, biases)) else None
        if isinstance(first := self.tensors[linears[0].weight], QuantizedTensor):
            blocks = (piece for each in linears for piece in self._blocks(each))
            matrix = self.backend.quantized_matrix(outputs, first.coding, self._arrangement(linears[0]), blocks, bias)
        else:
            pieces = (piece for each in linears for piece in self._pieces(each))
            matrix = self.backend.matrix((outputs, total_length(columns)), pieces, bias)
        self._remember(matrix, linears)
        return matrix

    def _remember(self, matrix: Matrix, linears: Sequence[LinearSpec]) -> None:
        first_row = 0
        for linear in linears:
            rows, [columns] = self._selection(linear)
            source, placing = self.tensors[linear.weight], None
            if isinstance(source, QuantizedTensor):
                placing = Placing.of(source.coding, self._arrangement(linear))
                del self._arrangements[linear]
            held = HeldMatrix(self.backend, matrix, first_row, rows, columns, placing)
            self._held.setdefault(linear.weight, []).append(held)
            first_row += total_length(rows)

    def _selection(self, linear: LinearSpec) -> tuple[Ranges, Ranges]:
        """Its outputs and its inputs."""
        rows, columns = self.plan.tensors[linear.weight].selection(self.rank)[:: -1 if linear.transposed else 1]
        return rows if linear.half is None else (rows[linear.half],), (linear.inputs,) if linear.inputs else columns

    def _pieces(self, linear: LinearSpec) -> Iterator[Array]:
        source, selection = self.tensors[linear.weight], self._selection(linear)
        for piece in [source.read(selection[::-1]).T] if linear.transposed else read_in_pieces(source, selection):
            self.on_read(piece.size)
            yield convert(piece, self.dtype)

    def _blocks(self, linear: LinearSpec) -> Iterator[Blocks]:
        source, (rows, columns) = cast(QuantizedTensor, self.tensors[linear.weight]), self._selection(linear)
        arrangement = self._arrangement(linear)
        for piece in [source.read_blocks(rows, arrangement)] if linear.transposed else source.pieces(rows, arrangement):
            self.on_read(len(piece.codes) * total_length(columns))
            yield piece

    def _vector(self, name: str) -> Array:
        """Rounded to the model's dtype, like every weight, and then held as float32."""
        if name not in self._vectors:
            selection = self.plan.tensors[name].selection(self.rank)
            values = self.tensors[name].read(selection).reshape(-1)
            self.on_read(values.size)
            self._vectors[name] = convert(convert(values, self.dtype), "float32")
            self._held[name] = [HeldVector(self._vectors[name], selection[0] if selection else (range(1),))]
        return self._vectors[name]
