"""Small EAGLE heads in plain PyTorch, under the names that published checkpoints use."""

import json

import torch
from safetensors.torch import save_file
from torch import nn
from torch.nn import functional

HEADS, KV_HEADS, HEAD_DIM, INNER, THETA, EPSILON = 4, 2, 16, 80, 500.0, 1e-3


def _rotated(x):
    """[heads, tokens, dim], at the positions from 0."""
    angles = torch.arange(x.shape[1])[:, None] * THETA ** -(torch.arange(0, HEAD_DIM, 2) / HEAD_DIM)
    turned = torch.complex(*x.chunk(2, -1)) * torch.polar(torch.ones_like(angles), angles)
    return torch.cat([turned.real, turned.imag], -1)


class _Layer(nn.Module):
    def __init__(self, hidden, inputs, norms, qkv_bias=False):
        super().__init__()
        counts = {"q_proj": HEADS, "k_proj": KV_HEADS, "v_proj": KV_HEADS}
        self.self_attn = nn.ModuleDict({name: nn.Linear(inputs, n * HEAD_DIM, qkv_bias) for name, n in counts.items()})
        self.self_attn["o_proj"] = nn.Linear(HEADS * HEAD_DIM, hidden, False)
        self.mlp = nn.ModuleDict({name: nn.Linear(hidden, INNER, False) for name in ("gate_proj", "up_proj")})
        self.mlp["down_proj"] = nn.Linear(INNER, hidden, False)
        for name in (*norms, "post_attention_layernorm"):
            self.add_module(name, nn.RMSNorm(hidden, EPSILON))

    def forward(self, x, attending):
        q, k, v = (
            self.self_attn[f"{part}_proj"](attending).unflatten(1, (-1, HEAD_DIM)).transpose(0, 1) for part in "qkv"
        )
        mixed = functional.scaled_dot_product_attention(_rotated(q), _rotated(k), v, is_causal=True, enable_gqa=True)
        x = x + self.self_attn.o_proj(mixed.transpose(0, 1).flatten(1))
        normed = self.post_attention_layernorm(x)
        return x + self.mlp.down_proj(functional.silu(self.mlp.gate_proj(normed)) * self.mlp.up_proj(normed))


class _Head(nn.Module):
    """Called with features, and the tokens that follow theirs, it gives the next features and the model's logits."""

    def __init__(self, model, hidden, layers, has_embedding):
        super().__init__()
        vocabulary = model.config.vocab_size
        vars(self)["model"] = model  # no part of the checkpoint
        if has_embedding:
            self.embed_tokens = nn.Embedding(vocabulary, hidden)
        self.settings = {
            "architectures": ["LlamaForCausalLM"],
            "model_type": "llama",
            "vocab_size": vocabulary,
            "hidden_size": hidden,
            "intermediate_size": INNER,
            "num_hidden_layers": layers,
            "num_attention_heads": HEADS,
            "num_key_value_heads": KV_HEADS,
            "head_dim": HEAD_DIM,
            "rope_theta": THETA,
            "rms_norm_eps": EPSILON,
            "torch_dtype": "float16",
        }

    def embed(self, tokens):
        return getattr(self, "embed_tokens", self.model.get_input_embeddings())(torch.as_tensor(tokens))

    def randomise(self):
        generator = torch.Generator().manual_seed(3)
        for name, parameter in self.requires_grad_(False).named_parameters():
            parameter.normal_(float("norm" in name), 0.1, generator=generator)

    def save(self, folder, filename="model.safetensors", edit=lambda tensors: tensors, **changes):
        folder.mkdir(exist_ok=True)
        (folder / "config.json").write_text(json.dumps(self.settings | changes))
        (torch.save if filename.endswith(".bin") else save_file)(edit(dict(self.state_dict())), folder / filename)
        return folder


class Eagle(_Head):
    """EAGLE 1 and 2."""

    def __init__(self, model, layers=1, bias=True, qkv_bias=False, has_embedding=True):
        hidden = model.config.hidden_size
        super().__init__(model, hidden, layers, has_embedding)
        self.fc = nn.Linear(2 * hidden, hidden, bias)
        self.layers = nn.ModuleList(_Layer(hidden, hidden, ["input_layernorm"][:i], qkv_bias) for i in range(layers))
        self.settings |= {"bias": bias, "qkv_bias": qkv_bias}
        self.randomise()

    def features(self, ids):
        return self.model.base_model(torch.tensor([ids])).last_hidden_state[0]

    def forward(self, features, tokens):
        x = self.fc(torch.cat([self.embed(tokens), features], -1))
        for index, layer in enumerate(self.layers):
            x = layer(x, layer.input_layernorm(x) if index else x)
        return x, self.model.lm_head(x)


class Eagle3(_Head):
    def __init__(self, model, words=None, hidden=None, has_embedding=False, taps=None, norm_before_residual=False):
        width, vocabulary, layers = model.config.hidden_size, model.config.vocab_size, model.config.num_hidden_layers
        super().__init__(model, hidden := hidden or width, 1, has_embedding)
        self.taps, self.words = taps or (2, layers // 2, layers - 3), torch.tensor(words or range(vocabulary))
        self.fc = nn.Linear(3 * width, hidden, False)
        self.midlayer = _Layer(hidden, 2 * hidden, ["input_layernorm", "hidden_norm"])
        self.norm, self.lm_head = nn.RMSNorm(hidden, EPSILON), nn.Linear(hidden, len(self.words), False)
        if words:
            self.register_buffer("d2t", self.words - torch.arange(len(words)))
            self.register_buffer("t2d", torch.isin(torch.arange(vocabulary), self.words))
        self.settings |= {"draft_vocab_size": len(self.words), "norm_before_residual": norm_before_residual}
        self.settings |= {"target_hidden_size": width} if hidden != width else {}
        self.randomise()

    def features(self, ids):
        states = []  # transformers gives the last layer's output only after the final norm
        hook = self.model.base_model.norm.register_forward_pre_hook(lambda _, inputs: states.append(inputs[0]))
        with hook:
            states[:0] = self.model(torch.tensor([ids]), output_hidden_states=True).hidden_states[:-1]
        return self.fc(torch.cat([states[tap][0] for tap in self.taps], -1))

    def forward(self, features, tokens):
        normed = self.midlayer.hidden_norm(features)
        attending = torch.cat([self.midlayer.input_layernorm(self.embed(tokens)), normed], -1)
        x = self.midlayer(normed if self.settings["norm_before_residual"] else features, attending)
        logits = torch.full((len(x), self.settings["vocab_size"]), -torch.inf)
        return x, logits.index_copy(1, self.words, self.lm_head(self.norm(x)))


def fitted(head, ids, first, depth=3, steps=100):
    """Learns this one text by heart from position `first`, also from its own features."""
    with torch.no_grad():
        given = head.features(ids)[:-2]
    tokens, wanted = ids[1:-1], torch.tensor(ids[2:])
    optimizer = torch.optim.Adam(head.requires_grad_(True).parameters(), 0.01)
    for _ in range(steps):
        features, loss = given, 0
        for _ in range(depth):
            guessed, logits = head(features, tokens)
            loss += functional.cross_entropy(logits[first:], wanted[first:])
            features = torch.cat([given[:1], guessed[:-1]])
        if loss < 1e-3:  # Adam's steps stay large as the gradients vanish, and would undo it
            break
        optimizer.zero_grad()
        loss.backward(inputs=list(head.parameters()))
        optimizer.step()
    return head.requires_grad_(False)
