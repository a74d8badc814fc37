"""The models and the workloads that gpu.py times."""

import random
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Shape:
    """A Llama."""

    hidden: int
    inner: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    vocabulary: int = 128_256
    tied: bool = False

    def config(self):
        return {
            "model_type": "llama",
            "architectures": ["LlamaForCausalLM"],
            "dtype": "bfloat16",
            "hidden_size": self.hidden,
            "intermediate_size": self.inner,
            "num_hidden_layers": self.layers,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "head_dim": self.head_dim,
            "vocab_size": self.vocabulary,
            "tie_word_embeddings": self.tied,
            "max_position_embeddings": 4096,
            "bos_token_id": None,
            "eos_token_id": None,
        }

    def share(self, ranks):
        """A model with the matrices of one rank."""
        split = ("inner", "heads", "kv_heads", "vocabulary")
        return replace(self, **{name: getattr(self, name) // ranks for name in split})

    @property
    def in_attention(self):
        return self.hidden * 2 * (self.heads + self.kv_heads) * self.head_dim

    @property
    def in_an_mlp(self):
        return 3 * self.hidden * self.inner

    @property
    def active_in_layers(self):
        return self.layers * (self.in_attention + self.in_an_mlp)

    @property
    def streamed_bytes(self):
        """The matrices that one token is multiplied by, in bfloat16."""
        return 2 * (self.active_in_layers + self.vocabulary * self.hidden)

    @property
    def held_bytes(self):
        return self.streamed_bytes + 2 * self.vocabulary * self.hidden * (not self.tied)

    def cache_bytes(self, tokens):
        return 4 * tokens * self.layers * self.kv_heads * self.head_dim

    def prefill_flops(self, tokens):
        """The last layer's MLP runs for one token only, and attention is causal."""
        matrices = self.active_in_layers - self.in_an_mlp
        return 2 * tokens * matrices + 2 * tokens**2 * self.heads * self.head_dim * self.layers


@dataclass(frozen=True)
class Mixture(Shape):
    """A Qwen3-MoE. `inner` is an expert's."""

    experts: int = 128
    chosen: int = 8

    def config(self):
        family = {"model_type": "qwen3_moe", "architectures": ["Qwen3MoeForCausalLM"], "norm_topk_prob": True}
        sizes = {"num_experts": self.experts, "num_experts_per_tok": self.chosen, "moe_intermediate_size": self.inner}
        return super().config() | family | sizes

    @property
    def active_in_layers(self):
        return self.layers * (self.in_attention + self.chosen * self.in_an_mlp + self.experts * self.hidden)

    @property
    def held_bytes(self):
        return super().held_bytes + 2 * self.layers * (self.experts - self.chosen) * self.in_an_mlp


@dataclass(frozen=True)
class Hybrid(Shape):
    """A Qwen3.5: three gated delta nets for each gated attention."""

    key_heads: int = 16
    value_heads: int = 32
    state_dim: int = 128

    def config(self):
        return super().config() | {
            "model_type": "qwen3_5_text",
            "architectures": ["Qwen3_5ForCausalLM"],
            "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * (self.layers // 4),
            "linear_num_key_heads": self.key_heads,
            "linear_num_value_heads": self.value_heads,
            "linear_key_head_dim": self.state_dim,
            "linear_value_head_dim": self.state_dim,
        }

    @property
    def active_in_layers(self):
        delta_net = self.hidden * ((2 * self.key_heads + 3 * self.value_heads) * self.state_dim + 2 * self.value_heads)
        attention = self.in_attention + self.hidden * self.heads * self.head_dim
        return self.layers // 4 * (3 * delta_net + attention) + self.layers * self.in_an_mlp


@dataclass(frozen=True)
class Scale:
    device: str
    shapes: dict[str, Shape]
    new_tokens: int  # for one sequence; a batch makes a third as many
    batches: tuple[int, ...]
    prefill: int
    requests: int
    longest: int  # of a request's prompt, and of its output
    copied_bytes: int
    gemm: int
    timed_layers: int  # of the 70B model, since half of it would fill a card

    def timed_share(self, name, ranks):
        share = self.shapes[name].share(ranks)
        return replace(share, layers=self.timed_layers) if name == "70B" else share

    def mixed(self, vocabulary, seed):
        """Prompts and their numbers of new tokens. The lengths are the same for any seed."""
        lengths, ids = random.Random(0), random.Random(seed)
        pairs = [[lengths.randint(self.longest // 16, self.longest) for _ in "ab"] for _ in range(self.requests)]
        return [ids.choices(range(vocabulary), k=length) for length, _ in pairs], [new for _, new in pairs]

    @property
    def mixed_cache_tokens(self):
        """More than the requests ever hold together."""
        return max(4096, self.requests * self.longest)


_REAL = {
    "1B": Shape(2048, 8192, 16, 32, 8, 64, tied=True),  # Llama-3.2-1B
    "8B": Shape(4096, 14336, 32, 32, 8, 128),  # Llama-3.1-8B
    "70B": Shape(8192, 28672, 80, 64, 8, 128),  # Llama-3.1-70B
    "moe": Mixture(2048, 768, 48, 32, 4, 128, 151_936),  # Qwen3-30B-A3B
    "moe4": Mixture(2048, 768, 4, 32, 4, 128, 151_936),  # four of its layers
    "hybrid": Hybrid(2560, 9216, 32, 16, 4, 256, 248_320, tied=True),  # Qwen3.5-4B
}
_TINY = dict.fromkeys(_REAL, Shape(64, 256, 2, 8, 8, 16, 512)) | {
    "moe": Mixture(64, 32, 2, 4, 2, 16, 512, experts=8, chosen=2),
    "moe4": Mixture(64, 32, 1, 4, 2, 16, 512, experts=8, chosen=2),
    "hybrid": Hybrid(64, 256, 4, 4, 2, 32, 512, key_heads=2, value_heads=4, state_dim=16),
}
SCALES = {
    "real": Scale("cuda:0", _REAL, 96, (1, 4, 8, 16, 32), 2048, 256, 256, 1 << 30, 8192, 10),
    "tiny": Scale("cpu", _TINY, 48, (1, 4), 64, 6, 16, 1 << 22, 128, 1),
}
