"""A seeded draw of features for `LLM`: a model, a weight format, a layout, a draft and adapters."""

import copy
import random

from torch import nn
from transformers.pytorch_utils import Conv1D

from shardwise.backends.registry import PLATFORMS
from shardwise.combinations import EAGLE_HEAD, MTP, Limit
from shardwise.models.families.registry import describe
from support import gguf_cases, gguf_files, mtp, tokenizers, zoo
from support.adapters import trained
from support.conformance import similar
from support.cuda import DEVICE
from support.eagle import Eagle, Eagle3
from support.models import SIZES, saved, tiny, tiny_config
from support.published import publish

WORDS, CONTEXT = tokenizers.VOCABULARY, 64
_SPECS = {family: describe(tiny_config(family)) for family in SIZES}
_PACKED = ["olmo2", "olmo", "stablelm", "cohere2", "olmoe", "olmo_hybrid", "falcon_h1"]
_UNPAGED, _RECURRENT = ["mpt", "mamba"], ["olmo_hybrid", "falcon_h1"]
_IN_GROUPS = ["llama", "qwen2", "gemma2", "opt", "mixtral", "olmo2"]  # their widths are multiples of 32
_PUBLISHED = {
    "gptq": {"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": True, "sym": False},
    "awq": {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm", "zero_point": True},
    "fp8": {"quant_method": "fp8", "weight_block_size": [32, 32]},
}
_PATTERNS = [
    {"window": 9, "global_tokens": 2},
    {"block_size": 4, "local_blocks": 2, "global_blocks": 1, "random_blocks": 1},
]
_ADAPTED = ("q_proj", "o_proj", "qkv_proj", "c_attn", "query_key_value", "dense", "in_proj", "in_proj_qkv", "Wqkv")
_ADAPTED += ("kv_a_proj_with_mqa", "embed_tokens")


def _kind_of(spec):
    if spec.state_shapes:
        return "hybrid"
    if any(each.parts for each in spec.cache_shapes.values()):
        return "latent"
    return "experts" if any(each.routed for each in spec.sublayers) else "dense"


FAMILIES = {
    kind: [family for family, spec in _SPECS.items() if _kind_of(spec) == kind]
    for kind in ("dense", "experts", "hybrid", "latent")
} | {"own code": [*_PACKED, *_UNPAGED, "llama", "gpt_oss", "deepseek_v3"]}


class Draw:
    """`models` has what transformers or PEFT makes of the same files, by the name of a request's adapter."""

    def __init__(self, seed, scratch, backend=None):
        self.random, self.scratch = random.Random(seed), scratch
        self.backend = backend or self.pick(["cpu"] * 4 + ["reference"])
        self.is_brief = self.backend == "cuda" and DEVICE == "cpu"  # the interpreter pays for each token
        self.kind = self.pick(list(FAMILIES))
        self.family = self.pick(FAMILIES[self.kind])
        if self.backend == "xla":
            self.kind, self.family = "plain", self.pick([each for each, spec in _SPECS.items() if not spec.needs])
        self.is_own_code = self.kind == "own code"
        self.options = {"backend": self.backend, "dtype": "float32", "max_context": CONTEXT}
        self.options |= {"model_impl": "transformers"} if self.is_own_code else {}
        self._may_be_refused, self.used = self.chance(0.2), set()
        draft = self._draw_draft()
        model = self._make_model(draft == MTP)
        self._make_draft(draft, model)
        self._make_adapters(model)
        self._draw_layout(model.config.num_hidden_layers)
        self._draw_cache()
        self.has_short_steps = self.chance(0.5) and self.backend != "xla"

    def __str__(self):
        options = {name: getattr(each, "name", each) for name, each in self.options.items()}
        return f"{self.family} ({self.kind}), {self.weights}, short steps: {self.has_short_steps}, {options}"

    def pick(self, choices):
        return self.random.choice(choices)

    def chance(self, probability):
        return self.random.random() < probability

    @property
    def excluded(self):
        """What the table of refusals rules out for this model."""
        spec = None if self.is_own_code else _SPECS[self.family]
        holds = {
            Limit.OWN_CODE: self.is_own_code,
            Limit.CALLS_ON_OWN_CODE: self.is_own_code,
            Limit.NO_PAGED_CACHE: self.family in _UNPAGED,
            Limit.NO_EXPERTS: spec and not any(each.routed for each in spec.sublayers),
            Limit.NO_RECURRENT_LAYERS: not spec.state_shapes if spec else self.family not in _RECURRENT,
            Limit.MERGING_BACKEND: not PLATFORMS[self.backend].mixes_adapters,
        }
        lists = [*(limit.excludes for limit in holds if holds[limit]), *PLATFORMS[self.backend].declined_options]
        return {name for each in lists for name in each}

    def _takes(self, name, probability):
        """Most draws keep to what is allowed, or few would get to run."""
        if is_taken := self.chance(probability) and (self._may_be_refused or name not in self.excluded):
            self.used.add(name)
        return is_taken

    def _draw_draft(self):
        if not self._takes("draft", 0.65):
            return None
        kind = self.pick(["ngram", "model", "model", EAGLE_HEAD, *[MTP] * 2 * (self.family in mtp.LAYOUTS)])
        return kind if self._takes(kind, 1) else "model"

    def _make_model(self, has_mtp):
        family, self.path = self.family, self.scratch / "model"
        formats = ["float", "float", "quantize"]
        has_gguf = family in gguf_cases.CASES and family != "phi3"  # whose case changes its rotation with the length
        if not has_mtp and (not self.is_own_code or family in _IN_GROUPS):
            formats += ["fp8", *["gguf"] * 2 * has_gguf, *["gptq", "awq"] * (family in _IN_GROUPS)]
        self.weights = self.pick(formats)
        settings = {"vocab_size": WORDS, "bos_token_id": 0, "eos_token_id": 1}
        settings |= {"vocab_size_per_layer_input": WORDS} if family == "gemma4_text" else {}
        if self.weights == "gguf":
            is_mixed = self.backend != "xla"  # which has no MXFP4
            model = gguf_cases.tiny_case(family, **settings)
            keys, tensors, model = gguf_files.converted(model, gguf_cases.mixed if is_mixed else lambda _: "Q8_0")
            keys |= gguf_files.tokenizer_keys(tokenizers.byte_level(), model="gpt2", pre="gpt-2")
            self.path = gguf_files.write(self.scratch / "model.gguf", keys, tensors)
            return model
        settings["tie_word_embeddings"] = self.chance(0.5)
        if has_mtp:
            model, _ = mtp.add_mtp(family, self.path, **settings)
        else:
            model = tiny(family, **settings) if family in SIZES else zoo.build(family, **settings)
            if self.weights in _PUBLISHED:
                model = publish(model, self.path, _PUBLISHED[self.weights])
            else:
                saved(model, self.path)
        tokenizers.byte_level().save_pretrained(self.path)
        if self.weights == "quantize":
            self.options["quantize"] = self.pick(["int8", "int4", "fp8"])
        return model

    def _make_draft(self, kind, model):
        folder = self.scratch / "draft"
        if kind is None:
            return
        if kind == "model" and self.chance(0.5):
            draft = saved(similar(model), folder)
        elif kind == "model":  # of another family, with another vocabulary, and with fewer positions than a text has
            sizes = {"vocab_size": WORDS + self.pick([-3, 40]), "max_position_embeddings": 40}
            draft = saved(tiny(self.pick(["gpt2", "opt", "mistral", "mixtral"]), 1, **sizes), folder)
        elif kind == EAGLE_HEAD and self.chance(0.5):
            head = Eagle(model, has_embedding=self.chance(0.5))
            draft = head.save(folder, architectures=["EagleLlamaForCausalLM"])
        elif kind == EAGLE_HEAD:
            taps = sorted(self.random.sample(range(model.config.num_hidden_layers + 1), 3))
            head = Eagle3(model, words=self.pick([None, list(range(0, WORDS, 2))]), taps=taps)
            draft = head.save(folder, eagle_aux_hidden_state_layer_ids=taps)
        else:
            draft = "mtp" if kind == MTP else kind
        self.options |= {"draft": draft, "draft_tokens": self.pick([1, 3, {0: [1, 2], 1: [3], 2: [4]}])}

    def _make_adapters(self, model):
        layers = (name for name, each in model.named_modules() if isinstance(each, nn.Linear | nn.Embedding | Conv1D))
        targets = sorted({name.rpartition(".")[2] for name in layers} & set(_ADAPTED))
        linears = [each for each in targets if each != "embed_tokens"]
        is_merged, is_chosen = self._takes("adapter", 0.3), self._takes("adapters", 0.35)
        self.models = {None: model}
        if is_merged:  # PEFT would merge a tied embedding's change into the output head too
            self.options["adapter"] = folder = self.scratch / "merged"
            self.models[None] = trained(model, folder, target_modules=linears if is_chosen else targets)
        if is_chosen:
            model = copy.deepcopy(self.models[None]).merge_and_unload() if is_merged else model
            vars(model).pop("peft_config", None)
            self.options["adapters"] = folders = {name: self.scratch / name for name in ("wide", "narrow")}
            self.models["wide"] = trained(model, folders["wide"], target_modules=targets, r=20)
            self.models["narrow"] = trained(model, folders["narrow"], target_modules=linears, r=3, lora_alpha=5)

    def _draw_layout(self, layers):
        most_stages = 2 if self.weights == "gguf" else layers
        if self.family in SIZES and not self.is_own_code:
            most_stages = min(most_stages, len(_SPECS[self.family].inseparable))
            most_stages -= self.weights == "gguf" and self.family in ("gemma4_text", "glm_moe_dsa")
        pp = self.pick([2, min(most_stages, 3)]) if most_stages > 1 and self._takes("pp", 0.45) else 1
        dp = 1 + (pp < 3 and self._takes("dp", 0.15))
        tp = self.pick([1, 2, 2, 3][: {1: 4, 2: 3}.get(pp * dp, 2 if pp == 3 else 1)])
        self.options |= {"tp": tp, "pp": pp, "dp": dp}
        if self._takes("shares", 0.3):
            self.options["shares"] = [self.pick([0.01, 1, 2, 5]) for _ in range(tp * pp - 1)] + [3]
        if self._takes("expert_parallel", 0.4):
            self.options["expert_parallel"] = True
        if self.backend == "xla":
            self.options["buckets"] = {"context": [CONTEXT], "prompt": [32], "batch": [4]}
        else:
            self.options["threads"] = 1
        if self.backend == "cuda":
            self.options["devices"] = [DEVICE] * (tp * pp * dp)

    def _draw_cache(self):
        self.options["kv_cache_tokens"] = self.pick([96, 1024])  # in the small one, requests preempt each other
        for name, probability, values in [
            ("cache_split", 0.4, ["heads", *["positions"] * (self.backend != "xla")]),
            ("kv_dtype", 0.15, ["int8", "fp8"]),
            ("attention", 0.15, _PATTERNS),
            ("state_slots", 0.4, [3, 8]),
        ]:
            if self._takes(name, probability):
                self.options[name] = self.pick(values)
