import logging
from unittest import mock

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, pipeline

from shardwise.frontend.llm import engine_of
from support.models import PROMPT, assert_close, logits_of

IDS = torch.tensor([PROMPT, [1] * 16 + PROMPT[3:8], [1] * 6 + PROMPT[:15]])
MASK = (torch.arange(21) >= torch.tensor([[0], [16], [6]])).long()
STOPS = {"eos_token_id": list(range(3, 101, 9)), "pad_token_id": 1}
SCORES = {"return_dict_in_generate": True, "output_scores": True}


@pytest.fixture(scope="module")
def model(llm):
    return llm.as_transformers()


@pytest.mark.parametrize("inputs", [["input_ids"], ["inputs_embeds"], ["input_ids", "inputs_embeds"]], ids=str)
@pytest.mark.parametrize(
    "options",
    [
        STOPS,
        STOPS | {"do_sample": True, "top_p": 0.9, "num_return_sequences": 2},
        STOPS | SCORES,
        STOPS | SCORES | {"num_beams": 3, "num_return_sequences": 2},
        {
            "logits_processor": [lambda ids, s: s.roll(ids.shape[1], 1)],
            "stopping_criteria": [lambda i, _: i[:, -1] > 9],
        },
        STOPS | {"logits_processor": [lambda _, scores: 2 * scores - scores.roll(1, 0)]},
    ],
    ids=["greedy", "sampled", "scores", "beams", "callbacks", "rows that guide each other"],
)
def test_generate_equals_transformers(model, llama, inputs, options):
    def run(each):
        torch.manual_seed(0)
        given = {"input_ids": IDS, "inputs_embeds": each.get_input_embeddings()(IDS)}
        return each.generate(**{name: given[name] for name in inputs}, attention_mask=MASK, max_new_tokens=8, **options)

    found, wanted = run(model), run(llama)
    if isinstance(wanted, torch.Tensor):
        assert torch.equal(found, wanted)
    else:
        assert torch.equal(found.sequences, wanted.sequences)
        assert_close(found.scores, wanted.scores)


def test_streams_and_skips_finished_rows(model, llm):
    first, streamer = model.generate(IDS, attention_mask=MASK, max_new_tokens=1)[0, -1], mock.Mock()
    with mock.patch.object(engine_of(llm).client, "submit", wraps=engine_of(llm).client.submit) as submit:
        found = model.generate(IDS, attention_mask=MASK, max_new_tokens=3, eos_token_id=int(first), streamer=streamer)
    assert [len(call.args[0]) for call in submit.call_args_list] == [3, 2, 2]
    assert torch.equal(torch.column_stack([call.args[0] for call in streamer.put.call_args_list]), found)


def test_forward(model, llama):
    logits = model(IDS, MASK).logits
    assert_close(logits[1, 16:], logits_of(llama, PROMPT[3:8]))
    assert_close(model(inputs_embeds=model.get_input_embeddings()(IDS), attention_mask=MASK).logits, logits)
    assert_close(model(IDS.flip(1), MASK.flip(1)).logits[1, :5], logits_of(llama, PROMPT[3:8][::-1]))


def test_pipeline(text_llm, text_folder):
    def run(model):
        logging.Logger.warning_once.cache_clear()
        with mock.patch.object(logging.Logger, "handle") as handle:
            generator = pipeline("text-generation", model=model, tokenizer=text_llm.tokenizer)
            texts = generator(["Hi", "DEF"], max_new_tokens=6, do_sample=False)
        return texts, {
            call.args[0].getMessage().split("{")[0] for call in handle.call_args_list
        }  # a set's order varies

    wanted, said_anyway = run(AutoModelForCausalLM.from_pretrained(text_folder))
    found, said = run(text_llm.as_transformers())
    assert found == wanted
    assert said <= said_anyway


@pytest.mark.parametrize(
    "options", [{"stop_strings": "a"}, {"stop_strings": "a", "num_beams": 2}, {"token_healing": True}], ids=str
)
def test_options_that_take_the_tokenizer(text_llm, text_folder, options):
    tokenizer = AutoTokenizer.from_pretrained(text_folder, pad_token="</s>")
    options = options | {"tokenizer": tokenizer, "sequence_bias": {(tokenizer.vocab["a"],): 2.0}, "max_new_tokens": 8}
    ids = tokenizer("Hi D", return_tensors="pt").input_ids
    wanted = AutoModelForCausalLM.from_pretrained(text_folder).generate(ids, **options)
    assert torch.equal(text_llm.as_transformers().generate(ids, **options), wanted)


def test_an_empty_list_of_stop_ids(llm, llama):
    with mock.patch.dict(engine_of(llm).files.generation, eos_token_id=[]):
        model = llm.as_transformers()
    assert torch.equal(model.generate(IDS[:1], max_new_tokens=2), llama.generate(IDS[:1], max_new_tokens=2))


def test_refusals(model, llama):
    wrong = {"output_attentions": True, "assistant_model": llama, "penalty_alpha": 0.6, "guidance_scale": 2}
    for name, value in (wrong | {"position_ids": MASK, "past_key_values": object(), "labels": IDS}).items():
        for call in (model, model.generate):
            with pytest.raises(ValueError, match=name):
                call(IDS, **{name: value})
    for message, call in {
        "use_cache": lambda: model(IDS, use_cache=True),
        "on the right": lambda: model.generate(IDS, attention_mask=MASK.flip(1), max_new_tokens=1),
        "gap in row 1": lambda: model(IDS, MASK.roll(2, 1)),
        "only 1 for tokens": lambda: model(IDS, (MASK - 1) * 1e9),
        "assistant_model": lambda: model.generate(IDS, *[None] * 5, llama),
        "gradients": lambda: model(inputs_embeds=llama.get_input_embeddings()(IDS)),
        "trained": model.train,
        "101 is no id": lambda: model.get_input_embeddings()(IDS + 1),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()
