"""Running a draw of features: it is refused as the table says, or its requests get the right answers."""

import json
import re
import signal
from contextlib import ExitStack, contextmanager
from functools import cached_property
from types import SimpleNamespace
from unittest import mock

import psutil
import pytest
import safetensors.torch
import torch
from engine.test_sparse import sees

import shardwise as sw
from shardwise.combinations import EMBEDDINGS
from shardwise.frontend.llm import engine_of
from support import conformance
from support.draws import CONTEXT
from support.processes import eventually, is_running
from support.serving import serving

_OF_THE_MODEL = ("dtype", "quantize", "kv_dtype", "adapter", "adapters", "attention", "model_impl", "max_context")
_MASKABLE = {"llama", "qwen2", "qwen3", "phi3", "mixtral", "qwen3_moe", "gpt2", "gpt_neox", "olmo2", "olmo", "olmoe"}
_TOKENS = 261  # the other ids have no token
_FEW = {70: 30, 72: 30}  # with few likely tokens, even a random draft is often right
_DEADLINE = 600  # seconds


def run(draw):
    print(draw)
    with ExitStack() as stack:
        stack.enter_context(_leaving_no_process(ranks := []))
        stack.enter_context(_within_deadline())
        # Or one early miss would end the drafting.
        stack.enter_context(mock.patch("shardwise.planning.layout._MOST_ASKED_DRAFT_COST", 0.01))
        if draw.has_short_steps:
            stack.enter_context(mock.patch("shardwise.backends.platform.STEP_TOKENS", conformance.STEP_TOKENS))
        if refused := draw.used & draw.excluded:
            with _refusing(refused):
                sw.LLM(draw.path, **draw.options).close()
            return "refused"
        trial = Trial(draw, stack, ranks)
        check_mix(trial)
        for check in draw.random.sample(list(_CALLS), 1 if draw.is_brief else 2):
            print(check.__name__)
            if refused := draw.excluded & set(_CALLS[check]):
                with _refusing(refused):
                    check(trial)
            else:
                check(trial)
        if draw.chance(0.02) and not draw.is_brief:
            check_server(trial)
    return "right"


def _refusing(names):
    return pytest.raises(ValueError, match=rf"({'|'.join(map(re.escape, names))}) (and \w+ )*cannot be used here")


@contextmanager
def _within_deadline():
    former = signal.signal(signal.SIGALRM, lambda *_: pytest.fail("The draw hangs."))
    signal.alarm(_DEADLINE)
    try:
        yield
    finally:
        signal.alarm(0)
        signal.signal(signal.SIGALRM, former)


@contextmanager
def _leaving_no_process(ranks):
    def descendants():
        return {each.pid for each in psutil.Process().children(recursive=True)}

    before = descendants()
    yield
    assert eventually(lambda: not any(map(is_running, {*ranks, *descendants()} - before)), 30)


class Trial:
    def __init__(self, draw, stack, ranks):
        self.draw, self.options, self._stack, self._ranks = draw, draw.options, stack, ranks
        self.llm = self.open(draw.path, **draw.options)
        # A key that lies between two codes may round either way.
        self.tolerance = {"int8": 1e-2, "fp8": 4e-2}.get(self.options.get("kv_dtype"), 2e-4)
        lacking = {"quantize", "kv_dtype", *["attention"] * (draw.family not in _MASKABLE)}
        self._is_beyond_transformers = not lacking.isdisjoint(self.options)

    def open(self, path, **options):
        llm = self._stack.enter_context(sw.LLM(path, **options))
        self._ranks += [each.pid for each in llm.ranks]
        return llm

    def open_plain(self, path, without=()):
        """On one rank, with no draft."""
        kept = {name: self.options[name] for name in _OF_THE_MODEL if name in self.options and name not in without}
        return self.open(path, tp=1, backend="reference", devices="cpu", threads=1, kv_cache_tokens=1024, **kept)

    @cached_property
    def plain(self):
        return self.open_plain(self.draw.path)

    def prompt(self, least, most):
        length = min(self.draw.random.randint(least, most), 18 if self.draw.is_brief else most)
        return [self.draw.random.randrange(2, _TOKENS) for _ in range(length)]

    def params(self, tokens, **options):
        tokens = min(tokens, 3) if self.draw.is_brief else tokens
        return sw.SamplingParams(**{"max_tokens": tokens, "logprobs": 5, "temperature": 0} | options)

    def adapter(self):
        return self.draw.pick(list(self.draw.models))

    @torch.no_grad()
    def logits(self, ids, adapter=None):
        if self._is_beyond_transformers:
            return self.plain.logits(ids, adapter=adapter)
        mask, places = None, range(len(ids))
        if pattern := self.options.get("attention"):
            is_seen = torch.tensor([[k <= q and sees(pattern, q, k) for k in places] for q in places])
            mask = torch.where(is_seen, 0, -torch.inf)[None, None]
        return self.draw.models[adapter](torch.tensor([ids]), attention_mask=mask, use_cache=False).logits[0]

    def assert_close(self, ours, theirs):
        torch.testing.assert_close(ours, theirs, atol=self.tolerance, rtol=0)

    def assert_right(self, out, prompt, params, adapter=None):
        """Its log-probabilities, and that each token is one that its request allows."""
        ids = prompt + out.token_ids
        logits = self.logits(ids[:-1], adapter)
        entries = [*(out.prompt_logprobs or [None] * len(prompt))[1:], *out.logprobs]
        for token, entry, row in zip(ids[1:], entries, logits.log_softmax(-1), strict=True):
            if entry is not None:
                assert next(iter(entry)) == token
                self.assert_close(torch.tensor(list(entry.values())), row[list(entry)])
        assert out.finish_reason == "stop" or len(out.token_ids) == params.max_tokens
        if params.regex:
            assert out.finish_reason == "length" or re.fullmatch(params.regex, out.text)
        for position in range(len(prompt), len(ids)) if not params.regex and params.num_beams == 1 else ():
            scores = _scores(logits[position - 1], ids[:position], params)
            least = scores.topk(params.top_k if params.temperature else 1).values[-1]
            assert scores[ids[position]] >= least - 3 * self.tolerance

    def check(self, prompts, params, given=None, llm=None, adapters=None):
        """`given` stands for the prompts."""
        adapters = adapters or [self.adapter() for _ in prompts]
        outs = (llm or self.llm).generate(given or prompts, params, adapter=adapters)
        assert len(outs) == sum(each.n for each in params)
        for out in outs:
            self.assert_right(out, *(each[out.prompt_index] for each in (prompts, params, adapters)))
        return outs


def _scores(logits, earlier, params):
    scores, penalty = logits[:_TOKENS].clone(), params.repetition_penalty or 1
    for token, bias in (params.logit_bias or {}).items():
        scores[token] += bias
    seen = list(set(earlier))
    scores[seen] = torch.where(scores[seen] > 0, scores[seen] / penalty, scores[seen] * penalty)
    return scores


def check_mix(trial):
    """One request alone, so that any draft runs, and then a batch in which some go on from its text."""
    draw, first = trial.draw, [*trial.prompt(8, 14), 70, 72, 70, 70, 72, 72, 70]
    [out] = trial.check([first], [trial.params(16, logit_bias=_FEW)])
    if trial.options.get("draft", "ngram") != "ngram" and not draw.is_brief:
        assert out.drafted or trial.options.get("state_slots") == 3  # each draft token needs a slot
    prompts = [first + out.token_ids, first, trial.prompt(1, 1), trial.prompt(2, 20), trial.prompt(30, 40)]
    kinds = [
        {"logit_bias": _FEW},
        {"prompt_logprobs": 5, "repetition_penalty": 1.3},
        {"temperature": 1.0, "top_k": 3, "seed": 1, "n": 2, "logit_bias": _FEW},
        {"temperature": 0.8, "seed": 2, "regex": "[a-c]{4}-[DE]{9}", "prompt_logprobs": 0},
    ]
    prompts = draw.random.choices(prompts, k=2 if draw.is_brief else draw.random.randint(3, 6))
    trial.check(prompts, [trial.params(draw.random.randint(1, 22), **draw.pick(kinds)) for _ in prompts])


def check_longest(trial):
    trial.check([trial.prompt(CONTEXT - 6, CONTEXT - 6)], [trial.params(6, prompt_logprobs=0, logit_bias={70: 30})])


def check_streams(trial):
    """One is dropped while another runs."""
    prompt, params, adapter = trial.prompt(5, 20), trial.params(20, logit_bias=_FEW), trial.adapter()
    dropped = trial.llm.stream(trial.prompt(5, 20), trial.params(40, logit_bias=_FEW))
    next(dropped)
    stream = trial.llm.stream(prompt, params, adapter=adapter)
    pieces = [next(stream)]
    dropped.close()
    pieces += stream
    whole = {name: [each for piece in pieces for each in getattr(piece, name)] for name in ("token_ids", "logprobs")}
    out = SimpleNamespace(**whole, prompt_logprobs=None, finish_reason=pieces[-1].finish_reason)
    trial.assert_right(out, prompt, params, adapter)


def check_beams(trial):
    prompt, adapter, params = trial.prompt(5, 30), trial.adapter(), trial.params(3, num_beams=2, ignore_eos=True)
    [out], beams = trial.check([prompt], [params], adapters=[adapter]), [(0.0, [])]
    for _ in range(3):
        rows = [trial.logits(prompt + tokens, adapter)[-1].log_softmax(-1)[:_TOKENS] for _, tokens in beams]
        longer = [
            (score + row[token].item(), [*tokens, token])
            for (score, tokens), row in zip(beams, rows, strict=True)
            for token in row.topk(2).indices.tolist()
        ]
        beams = sorted(longer, reverse=True)[:2]
    assert out.token_ids == beams[0][1] or "kv_dtype" in trial.options  # with that, near ties may fall either way


def check_embeddings(trial):
    prompts = [trial.prompt(1, 10), trial.prompt(20, 40)]
    if trial.draw.is_own_code:
        trial.llm.generate(torch.ones(3, 64))
    table = trial.llm.as_transformers().get_input_embeddings()
    params = [trial.params(12, regex="[DE]{12}"), trial.params(8, logit_bias=_FEW)]
    trial.check(prompts, params, [table(torch.tensor(each)) for each in prompts], adapters=[None, None])


def check_caches(trial):
    ours, theirs, adapter = trial.prompt(20, 40), trial.prompt(35, 53), trial.adapter()
    file = trial.llm.export_cache(ours, adapter=adapter)
    assert trial.plain.import_cache(file) == ours
    file = trial.plain.export_cache(theirs, adapter=adapter)
    assert trial.llm.import_cache(file) == theirs
    again, exported = map(safetensors.torch.load, (trial.llm.export_cache([*theirs, 5], adapter=adapter), file))
    last = max(name for name in exported if name.startswith(("values.", "latents.")))
    assert torch.equal(again[last][:-2], exported[last][:-1])  # so it was not computed again
    trial.check([theirs], [trial.params(9, logit_bias=_FEW)], adapters=[adapter])
    trial.check([ours], [trial.params(2)], llm=trial.plain, adapters=[adapter])


def check_as_transformers(trial):
    prompt = trial.prompt(5, 30)
    wanted = {"max_new_tokens": 3, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    found = trial.llm.as_transformers().generate(torch.tensor([prompt]), **wanted)
    trial.assert_close(torch.cat(found.logits), trial.logits(found.sequences[0].tolist())[len(prompt) - 1 : -1])


def check_capture(trial):
    prompt = trial.prompt(3, 40)
    captured = sw.debug.capture(trial.llm, prompt)
    trial.assert_close(captured["logits"], trial.logits(prompt))
    trial.assert_close(captured, sw.debug.capture(trial.plain, prompt))


def check_save(trial):
    folder = trial.draw.scratch / "saved"
    if engine_of(trial.llm).adapters.always_applied:
        with _refusing(["save"]):
            trial.llm.save(folder)
        return
    trial.llm.save(folder)
    again = trial.open_plain(folder, without=("adapter", "adapters", "quantize"))
    trial.check([trial.prompt(5, 20)], [trial.params(4)], llm=again, adapters=[None])


def check_server(trial):
    flags = []
    for name, value in trial.options.items():
        text = ",".join(map(str, value)) if isinstance(value, list) else str(value)
        if name != "adapters":
            flags += ["--" + name.replace("_", "-"), json.dumps(value) if isinstance(value, dict) else text]
            del flags[len(flags) - (value is True) :]
    prompt = trial.prompt(5, 20)
    with serving(trial.draw.path, *flags) as server:
        wanted = {"max_tokens": 9, "temperature": 0, "logprobs": 1, "echo": True}
        [choice] = server.complete(prompt, {"ignore_eos": True}, **wanted).choices
    ids = prompt + trial.llm.generate(prompt, max_tokens=9, temperature=0, ignore_eos=True)[0].token_ids
    expected = trial.logits(ids).log_softmax(-1)[range(len(ids) - 1), ids[1:]]
    trial.assert_close(torch.tensor(choice.logprobs.token_logprobs[1:]), expected)


# With what each uses first, as the table of refusals names it.
_CALLS = {
    check_longest: [],
    check_streams: [],
    check_beams: ["num_beams"],
    check_embeddings: [EMBEDDINGS],
    check_caches: ["export_cache"],
    check_as_transformers: ["as_transformers()"],
    check_capture: [],
    check_save: [],
}
