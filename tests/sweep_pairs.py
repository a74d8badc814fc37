"""Every two features of `LLM` together, on each backend. See docs/reference/combinations.md.

    pytest tests/sweep_pairs.py [-k xla]      PAIRS_SEED=1 gives other combinations

Each case packs many options into one `LLM`, and tries every kind of call on it.
"""

import itertools
import json
import os
import random
from dataclasses import dataclass, field, replace
from pathlib import Path

import pytest
import safetensors.torch
import torch
from engine.test_sparse import sees

import shardwise as sw
from shardwise.frontend.llm import engine_of
from shardwise.models.families.registry import describe
from support import tokenizers, zoo
from support.adapters import trained
from support.cuda import DEVICE
from support.eagle import Eagle, Eagle3
from support.models import SIZES, saved, tiny, tiny_config
from support.published import publish
from support.serving import serving

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # PEFT's

SEED, WORDS = int(os.environ.get("PAIRS_SEED", 0)), tokenizers.VOCABULARY
DRAFTS = ["ngram", "model", "eagle"]
LAYOUTS = ["tp", "pp", "dp", "expert_parallel", "positions", "shares"]
FEATURES = [*LAYOUTS, "quantize", "published", "kv_dtype", "adapter", *DRAFTS, "tree", "attention", "tight", "server"]
EXCLUSIVE = [*itertools.combinations(DRAFTS, 2), ("ngram", "tree")]
# With a word of each error.
REFUSED = {}
LACKING = {
    "xla": {"pp": "pp", "dp": "dp", "expert_parallel": "expert_parallel", "positions": "cache_split"},
    "probed": {"expert_parallel": "expert_parallel", "positions": "cache_split", "eagle": "draft"},
}
PUBLISHED = [
    {"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": True, "sym": False},
    {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm", "zero_point": True},
    {"quant_method": "fp8", "weight_block_size": [16, 32]},
]
PATTERNS = [
    {"window": 9, "global_tokens": 2},
    {"block_size": 4, "local_blocks": 2, "global_blocks": 1, "random_blocks": 1},
]
MASKABLE = {"llama", "qwen2", "qwen3", "mistral", "phi3", "mixtral", "qwen3_moe", "gpt2", "gpt_neox"}
OF_THE_MODEL = ("quantize", "kv_dtype", "adapter", "attention", "model_impl")  # the options that change the answers


def is_allowed(features, backend):
    if "tree" in features and "pp" in features:
        return False
    clashes = any(set(pair) <= features for pair in [*EXCLUSIVE, *REFUSED])
    return not clashes and features.isdisjoint(LACKING.get(backend, ()))


def covering(backend):
    """Sets of features, so that every allowed pair is in one."""
    generator, cases = random.Random(f"{backend} {SEED}"), []
    left = {pair for pair in itertools.combinations(sorted(FEATURES), 2) if is_allowed(set(pair), backend)}

    def drawn():
        features = set()
        for each in generator.sample(FEATURES, len(FEATURES)):
            if is_allowed(features | {each}, backend) and generator.random() < (0.4 if backend == "cpu" else 0.9):
                features.add(each)
        if "tree" in features and features.isdisjoint(DRAFTS):
            features.add(generator.choice([each for each in DRAFTS[1:] if is_allowed({each}, backend)]))
        return sorted(features)

    def gain(features):
        return len(left.intersection(itertools.combinations(features, 2)))

    while left:
        best = max((drawn() for _ in range(60)), key=gain)
        for feature in ("server", "dp", "kv_dtype", "quantize", "expert_parallel"):  # slow, or they blunt the check
            fewer = [each for each in best if each != feature]
            best = fewer if gain(fewer) == gain(best) else best
        cases.append(best)
        left -= set(itertools.combinations(best, 2))
    return cases


CASES = [
    *((backend, each) for backend in ("cpu", "reference", "xla", "probed") for each in covering(backend)),
    ("probed", ["tp", "adapter"]),
    ("cuda", ["pp", "positions", "quantize", "adapter", "ngram", "attention"]),
    ("cuda", ["tp", "shares", "expert_parallel", "published", "kv_dtype", "eagle", "tree"]),
    ("cuda", ["dp", "adapter", "kv_dtype", "model", "attention"]),
]


@dataclass
class Case:
    backend: str
    features: set
    scratch: Path
    random: random.Random
    options: dict = field(default_factory=dict)
    ties: int = 0

    def __post_init__(self):
        has, pick, options = self.features.__contains__, self.random.choice, self.options
        self.is_brief = self.backend == "cuda" and DEVICE == "cpu"  # the interpreter pays for each token
        self._make_model()
        tp = pick([2] if self.is_brief or has("dp") else [2, 3]) if self.features & {"tp", "positions", "shares"} else 1
        pp, dp = 1 + has("pp"), 1 + has("dp")
        options |= {"tp": tp, "pp": pp, "dp": dp, "timeout": 60, "max_context": 96 if self.backend == "xla" else 256}
        options["kv_cache_tokens"] = 1024
        if has("tight"):  # requests preempt each other, and under a window a text outgrows the cache
            options["kv_cache_tokens"] = 144 if has("positions") else 64 if self.backend == "xla" else 96
        if self.backend == "probed":
            options["model_impl"] = "transformers"
        else:
            options |= {"backend": self.backend, "cache_split": "heads"}
        chosen = {
            "expert_parallel": {"expert_parallel": True},
            "positions": {"cache_split": "positions"},
            "shares": {"shares": [pick([0.01, 1, 2, 5]) for _ in range(tp * pp - 1)] + [3]},
            "kv_dtype": {"kv_dtype": pick(["int8", "fp8"])},
            "attention": {"attention": pick(PATTERNS)},
            "ngram": {"draft": "ngram", "draft_tokens": 3},
        }
        for feature in sorted(self.features & chosen.keys()):
            options |= chosen[feature]
        if self.backend == "xla":
            options["buckets"] = {"context": [96], "prompt": [32], "batch": [4]}
        else:
            options["threads"] = 1
        if self.backend == "cuda":
            options["devices"] = [DEVICE] * (tp * pp * dp)
        # A key that lies between two codes may round either way.
        self.tolerance = {"int8": 1e-2, "fp8": 4e-2}.get(options.get("kv_dtype"), 1e-4)

    def _make_model(self):
        has, pick, options = self.features.__contains__, self.random.choice, self.options
        family = pick(["mixtral", "qwen3_moe"] if has("expert_parallel") else sorted(SIZES))
        while self.backend == "xla" and describe(tiny_config(family)).needs:
            family = pick(sorted(SIZES))
        if has("published"):
            family = "mixtral" if has("expert_parallel") else pick(["llama", "qwen2", "gemma2", "phi3", "opt"])
        has_own_depth = bool(describe(tiny_config(family)).needs)  # its settings list its layers
        is_third = has("eagle") and not self.is_brief and not has_own_depth and pick([False, True])
        settings = {"vocab_size": WORDS, "bos_token_id": 0, "eos_token_id": 1}
        settings |= (
            {"vocab_size_per_layer_input": WORDS} if family == "gemma4_text" and self.backend != "probed" else {}
        )
        if self.backend == "probed" and not has("published"):
            model = zoo.build(family := pick(["olmo2", "olmo", "stablelm", "cohere2", "olmoe"]), **settings)
        else:
            layers = {"n_layer" if "n_layer" in SIZES[family] else "num_hidden_layers": 2 + is_third}
            layers |= {"layer_types": None} if is_third and "layer_types" in SIZES[family] else {}
            model = tiny(
                family, tie_word_embeddings=pick([False, True]), **settings, **({} if has_own_depth else layers)
            )
        self.family, self.folder, kinds = family, self.scratch / "model", ["int8", "int4", "fp8"]
        if has("published"):
            scheme = pick(PUBLISHED)
            model, kinds = publish(model, self.folder, scheme), ["int4" if "bits" in scheme else "fp8"]
        else:
            saved(model, self.folder)
        tokenizers.byte_level().save_pretrained(self.folder)
        if has("quantize"):
            options["quantize"] = pick(kinds)
        if has("model"):  # of any family, with another vocabulary, and with fewer positions than a text has
            sizes = {"vocab_size": WORDS + pick([-3, 40]), "max_position_embeddings": 40}
            other = tiny(pick(["gpt2", "opt", "mistral", "mixtral"]), 1, **sizes)
            options["draft"] = (
                self.folder if self.is_brief else pick([self.folder, *[saved(other, self.scratch / "draft")] * 2])
            )
        if has("eagle"):
            head = (
                Eagle3(model, words=list(range(0, WORDS, 2)))
                if is_third
                else Eagle(model, has_embedding=pick([False, True]))
            )
            options["draft"] = head.save(self.scratch / "head")
        if has("model") or has("eagle"):
            options["draft_tokens"] = {0: [1, 2], 1: [3], 2: [4]} if has("tree") else 2
        if has("adapter"):
            options["adapter"] = self.scratch / "adapter"
            ends = ("q_proj", "o_proj", "out_proj", "c_attn", "c_proj", "query_key_value", "dense", "embed_tokens")
            targets = sorted({name.split(".")[-1] for name, _ in model.named_modules()} & set(ends))
            model = trained(model, options["adapter"], target_modules=targets)
        is_lossy = has("kv_dtype") or has("quantize") or (has("attention") and family not in MASKABLE)
        self.model = None if is_lossy else model

    def start_plain(self):
        """The same model on one rank of the reference backend, with no draft."""
        kept = {name: self.options[name] for name in OF_THE_MODEL if name in self.options}
        return sw.LLM(
            self.folder,
            tp=1,
            backend="reference",
            devices="cpu",
            threads=1,
            max_context=256,
            kv_cache_tokens=1024,
            **kept,
        )

    def prompt(self, length):
        return [self.random.randrange(2, WORDS) for _ in range(min(length, 18) if self.is_brief else length)]

    def tokens(self, count):
        return min(count, 3) if self.is_brief else count

    @torch.no_grad()
    def logits(self, ids):
        if self.model is None:
            return self.plain.logits(ids)
        mask, places = None, range(len(ids))
        if pattern := self.options.get("attention"):
            is_seen = torch.tensor([[k <= q and sees(pattern, q, k) for k in places] for q in places])
            mask = torch.where(is_seen, 0, -torch.inf)[None, None]
        return self.model(torch.tensor([ids]), attention_mask=mask, use_cache=False).logits[0]

    def assert_close(self, ours, theirs):
        torch.testing.assert_close(ours, theirs, atol=self.tolerance, rtol=0)

    def assert_true(self, out, prompt):
        """The log-probabilities of its own tokens, and of the others that it lists."""
        rows = self.logits(prompt + out.token_ids).log_softmax(-1)
        entries = [*(out.prompt_logprobs or [None] * len(prompt))[1:], *out.logprobs]
        for token, entry, row in zip(prompt[1:] + out.token_ids, entries, rows[:-1], strict=True):
            if entry is not None:
                assert next(iter(entry)) == token
                self.assert_close(torch.tensor(list(entry.values())), row[list(entry)])

    def assert_alike(self, prompts, params, given=None):
        """`given` stands for the prompts."""
        ours = self.llm.generate(given or prompts, params)
        for out in ours:
            self.assert_true(out, prompts[out.prompt_index])
        for out, theirs in zip(ours, self.plain.generate(given or prompts, params), strict=True):
            if out.token_ids != theirs.token_ids and "kv_dtype" in self.options:  # it may be a near tie
                print("Tokens differ:", out.token_ids, theirs.token_ids)
                self.ties += 1
            else:
                assert (out.token_ids, out.text, out.finish_reason) == (
                    theirs.token_ids,
                    theirs.text,
                    theirs.finish_reason,
                )
        return ours


def params_of(case, tokens, **options):
    return sw.SamplingParams(max_tokens=case.tokens(tokens), logprobs=5, **options)


def check_batch(case):
    """With few likely tokens, even a random draft is often right."""
    few = {"logit_bias": {70: 30, 72: 30}}
    prompts = [[*case.prompt(8), 70, 72, 70, 70, 72, 72, 70], case.prompt(40), case.prompt(1), case.prompt(31)]
    params = [
        params_of(case, 40, **few),
        params_of(case, 20, prompt_logprobs=5, repetition_penalty=1.3),
        params_of(case, 20, temperature=1.0, top_p=0.9, seed=1, n=2, frequency_penalty=0.2, **few),
        params_of(case, 20, regex="[a-c]{4}-[DE]{9}", temperature=0.8, seed=2, prompt_logprobs=0),
    ]
    if "draft" in case.options and not case.is_brief:  # a draft keeps to the grammar too
        assert case.assert_alike(prompts[2:3], [params_of(case, 18, choice=["egikmo" * 3])])[0].accepted
    outs = case.assert_alike(prompts[:1], params[:1])
    if case.is_brief:
        outs += case.assert_alike([prompts[1]], [replace(params[3], prompt_logprobs=5)])
    else:
        outs += case.assert_alike(prompts, params)
        case.assert_alike([prompts[0] + outs[0].token_ids], [params_of(case, 2)])  # from the cache that it left
    if "draft" in case.options and case.is_brief:
        assert sum(each.drafted for each in outs)


def check_longest(case):
    prompt = case.prompt(case.llm.max_context - 6)
    params = [params_of(case, 6, prompt_logprobs=0, logit_bias={70: 30})]
    if case.backend != "probed":
        vectors = case.llm.as_transformers().get_input_embeddings()(torch.tensor(prompt))
        case.assert_alike([prompt], [params_of(case, 3, num_beams=2)], [vectors])
    case.assert_alike([prompt], params)


def check_stream(case):
    prompt, options = case.prompt(14), {"max_tokens": 24, "logit_bias": {70: 30, 72: 30}, "stop": "eeeeee"}
    [whole] = case.llm.generate(prompt, **options)
    assert "".join(piece.text for piece in case.llm.stream(prompt, **options)) == whole.text


def check_beams(case):
    prompts = [case.prompt(14), case.prompt(30)][: 1 if case.is_brief else 2]
    case.assert_alike(prompts, [params_of(case, 2 if case.is_brief else 6, num_beams=2, n=2)] * len(prompts))


def check_embeddings(case):
    table, prompts = case.llm.as_transformers().get_input_embeddings(), [case.prompt(n) for n in (5, 35, 15)]
    params = [params_of(case, 12, regex="[DE]{12}"), params_of(case, 8), params_of(case, 4, num_beams=2)]
    count = 1 if case.is_brief else 3
    case.assert_alike(prompts[:count], params[:count], [table(torch.tensor(each)) for each in prompts[:count]])


def check_caches(case):
    ours, theirs = case.prompt(37), case.prompt(53)
    assert case.plain.import_cache(case.llm.export_cache(ours)) == ours
    exported = case.plain.export_cache(theirs)
    assert case.llm.import_cache(exported) == theirs
    again, exported = (safetensors.torch.load(each) for each in (case.llm.export_cache([*theirs, 5]), exported))
    last = max(name for name in exported if name.startswith(("values.", "latents.")))
    assert torch.equal(again[last][:-2], exported[last][:-1])  # so it was not computed again
    case.assert_alike([theirs], [params_of(case, 1 if case.is_brief else 9, logit_bias={70: 30, 72: 30})])
    case.assert_true(case.plain.generate(ours, max_tokens=2, logprobs=5)[0], ours)


def check_as_transformers(case):
    prompt = case.prompt(20)
    wanted = {"max_new_tokens": 5, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    found = case.llm.as_transformers().generate(torch.tensor([prompt]), **wanted)
    case.assert_close(torch.cat(found.logits), case.logits(found.sequences[0].tolist())[len(prompt) - 1 : -1])


def check_capture(case):
    prompt = case.prompt(3 if case.is_brief else 40)
    captured = sw.debug.capture(case.llm, prompt)
    case.assert_close(captured, sw.debug.capture(case.plain, prompt))
    case.assert_close(captured["logits"], case.logits(prompt))


def check_save(case):
    prompt, folder = case.prompt(20), case.scratch / "saved"
    if engine_of(case.llm).adapters.always_applied:
        with pytest.raises(ValueError, match="unmerged"):
            case.llm.save(folder)
        return
    case.llm.save(folder)
    options = {name: each for name, each in case.options.items() if name not in ("adapter", "quantize")}
    if case.is_brief or (case.backend == "xla" and "server" in case.features):  # a third start would be slow
        options = {name: each for name, each in options.items() if name in OF_THE_MODEL} | {"devices": "cpu"}
    with sw.LLM(folder, **options) as again:
        case.assert_true(again.generate(prompt, max_tokens=4, logprobs=5)[0], prompt)


def check_server(case):
    flags = []
    for name, value in case.options.items():
        text = ",".join(map(str, value)) if isinstance(value, list) else str(value)
        flags += ["--" + name.replace("_", "-"), json.dumps(value) if isinstance(value, dict) else text]
        del flags[len(flags) - (value is True) :]
    prompt, chat = case.prompt(20), [{"role": "user", "content": "Hi"}]
    with serving(case.folder, *flags) as server:
        [choice] = server.complete(
            prompt, {"ignore_eos": True}, max_tokens=9, temperature=0, logprobs=1, echo=True
        ).choices
        [out] = case.llm.generate(prompt, max_tokens=9, ignore_eos=True)
        ids = prompt + out.token_ids
        expected = case.logits(ids).log_softmax(-1)[range(len(ids) - 1), ids[1:]]
        case.assert_close(torch.tensor(choice.logprobs.token_logprobs[1:]), expected)
        for options in [{"regex": "[DE]{9}"}, {"num_beams": 2}]:
            reply = server.chat(chat, max_tokens=9, temperature=0, extra_body=options)
            assert reply.choices[0].message.content == case.llm.chat(chat, max_tokens=9, **options).text


OF_OPTIMIZED_FAMILIES = [check_embeddings, check_caches, check_as_transformers]


@pytest.mark.parametrize(("backend", "features"), CASES, ids=["-".join([each, *rest]) for each, rest in CASES])
def test_together(backend, features, tmp_path, subtests):
    case = Case(backend, set(features), tmp_path, random.Random(f"{SEED} {backend} {features}"))
    print(case.family, case.options)
    checks = [check_batch, check_beams, *OF_OPTIMIZED_FAMILIES, check_longest, check_stream, check_capture, check_save]
    if case.is_brief:
        checks = [each for each in checks if each not in (check_longest, check_stream, check_as_transformers)]
    with sw.LLM(case.folder, **case.options) as case.llm, case.start_plain() as case.plain:
        for check in checks + [check_server] * ("server" in features):
            with subtests.test(f"{check.__name__} of {case.family}"):
                if backend == "probed" and check in OF_OPTIMIZED_FAMILIES:
                    with pytest.raises(ValueError, match="optimized model family"):
                        check(case)
                else:
                    check(case)
    assert case.ties <= 1


REFUSALS = [
    *((backend, pair, word) for backend in ("cpu", "reference", "cuda") for pair, word in REFUSED.items()),
    *((each, ("tp", name), word) for each in LACKING for name, word in LACKING[each].items() if name != "tree"),
]


@pytest.mark.parametrize(("backend", "features", "word"), REFUSALS, ids=["-".join([a, *b]) for a, b, _ in REFUSALS])
def test_refused_at_the_start(backend, features, word, tmp_path):
    case = Case(backend, set(features), tmp_path, random.Random(SEED))
    with pytest.raises(sw.ShardwiseError, match=rf"\b{word}\b") as refusal:
        sw.LLM(case.folder, **case.options)
    print(refusal.value)
    assert not isinstance(refusal.value, sw.RankFailed)
