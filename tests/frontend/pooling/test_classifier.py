import peft
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

import shardwise as sw
from shardwise.frontend.pooling.inputs import InputReader, Reading
from support import tokenizers
from support.models import assert_close
from support.pooling import encoder, pair_tokenizer, write_pipeline

pytestmark = pytest.mark.slow

DOCUMENTS = ["Hi", "A longer TEXT than the others", "A shorter TEXT than that", "", "long " * 200]
QWEN3 = {"num_key_value_heads": 2, "head_dim": 8, "vocab_size": 270, "max_position_embeddings": 450}
BEFORE = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct "
    'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n<Instruct>: {}\n'
    "<Query>: Why?\n<Document>: {}"
)
AFTER = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"


def logits_of(model, *texts, tokenizer=None):
    inputs = (tokenizer or pair_tokenizer())(*([each] for each in texts), truncation=True, max_length=64)
    return model(**{name: torch.tensor(each) for name, each in inputs.items()}).logits[0]


def field(results, name):
    return torch.tensor([getattr(each, name) for each in results])


def answering_tokenizer(template):
    tokenizer = tokenizers.byte_level()
    tokenizer.add_tokens(["yes", "no"])
    tokenizer.chat_template = template
    return tokenizer


def test_a_cross_encoder_scores_and_ranks_pairs(tmp_path):
    model = encoder(tmp_path, "bert", AutoModelForSequenceClassification, pair_tokenizer(), num_labels=1)
    logits = torch.cat([logits_of(model, "Why?", each) for each in DOCUMENTS])
    with sw.LLM(tmp_path, tp=2) as llm:
        scores = llm.score("Why?", DOCUMENTS)
        assert_close(field(scores, "score"), logits.sigmoid())
        assert [each.truncated for each in scores] == [False] * 4 + [True]
        assert_close(field(llm.score(["Why?"] * 5, DOCUMENTS, use_activation=False), "score"), logits)
        assert [each.index for each in llm.rerank("Why?", DOCUMENTS, top_n=3)] == logits.topk(3).indices.tolist()
        [cut], [whole] = llm.score("Why?", "long text", max_tokens_per_doc=4), llm.score("Why?", "long")
        assert (cut.score, cut.truncated) == (whole.score, True)
        with pytest.raises(ValueError, match="2 queries for 5 documents"):
            llm.score(["a", "b"], DOCUMENTS)
        with pytest.raises(ValueError, match="cannot embed"):
            llm.embed("Hi")


@pytest.mark.parametrize("side", ["right", "left"])
def test_pairs_are_cut_as_the_tokenizer_cuts_them(side):
    (ours := pair_tokenizer()).truncation_side = (theirs := pair_tokenizer()).truncation_side = side
    letters = "abcdefghijklmnopqrstuvwxyz"
    pairs = [(letters[:first], letters[:second]) for first in range(1, 14) for second in range(14)]
    for limit in (12, 13):
        expected = theirs(*map(list, zip(*pairs, strict=True)), truncation="longest_first", max_length=limit)
        read = list(InputReader(ours, tokenizers.VOCABULARY, 64).read_texts(pairs, Reading(limit)))
        assert [each.ids for each in read] == expected.input_ids
        assert [each.types for each in read] == expected.token_type_ids


@pytest.mark.sweep("bert-None")
@pytest.mark.parametrize(
    ("family", "problem", "padding"),
    [("bert", None, 0), ("bert", "multi_label_classification", 0), ("llama", None, 7), ("llama", None, None)],
)
def test_a_classifier_gives_each_class_its_probability(tmp_path, family, problem, padding):
    names, tokenizer = dict(enumerate(["low", "middle", "high"])), pair_tokenizer()
    settings = {"id2label": names, "problem_type": problem, "pad_token_id": padding}
    model = encoder(tmp_path, family, AutoModelForSequenceClassification, tokenizer, **settings)
    texts = [each for each in DOCUMENTS if each]
    logits = torch.stack([logits_of(model, each) for each in texts])
    with sw.LLM(tmp_path, tp=1) as llm:
        results = llm.classify(texts, truncate=True)
        assert_close(field(results, "probs"), logits.sigmoid() if problem else logits.softmax(1))
        assert [each.label for each in results] == [names[each] for each in logits.argmax(1).tolist()]
        of_pair = field(llm.classify([("Why?", "Hi")], use_activation=False), "probs")[0]
        assert_close(of_pair, logits_of(model, "Why?", "Hi"))
        with pytest.raises(ValueError, match="index 3 has more than the 64 tokens"):
            llm.classify(texts)
        with pytest.raises(ValueError, match="3 classes"):
            llm.score("Why?", "Hi")


@pytest.mark.exhaustive
def test_an_adapter_makes_a_classifier_of_an_encoder(tmp_path):
    encoder(base := tmp_path / "base", tokenizer=pair_tokenizer())
    model = AutoModelForSequenceClassification.from_pretrained(base, num_labels=3)
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS", init_lora_weights=False)).eval()
    model.save_pretrained(tmp_path / "adapter")
    with sw.LLM(base, adapter=tmp_path / "adapter", tp=2) as llm:
        assert_close(field(llm.classify("Hi"), "probs")[0], logits_of(model, "Hi").softmax(0).detach())


@pytest.mark.sweep("by its name")
@pytest.mark.parametrize("found", ["by its name", "by task", "as a classifier"])
def test_a_qwen3_reranker_gets_its_prompt_and_keeps_the_end_of_it(tmp_path, found):
    (folder := tmp_path / ("model" if found == "by task" else "Qwen3-Reranker-tiny")).mkdir()
    tokenizer = answering_tokenizer("{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}")
    kind = AutoModelForSequenceClassification if found == "as a classifier" else AutoModelForCausalLM
    model = encoder(folder, "qwen3", kind, tokenizer, num_labels=1, pad_token_id=1, **QWEN3)
    (yes, no), after = tokenizer.convert_tokens_to_ids(["yes", "no"]), tokenizer.encode(AFTER)[1:]

    def expected(instruction, document):
        ids = tokenizer.encode(BEFORE.format(instruction, document))[1:][: 450 - len(after)] + after
        logits = model(torch.tensor([ids])).logits[0]
        return logits[0].sigmoid() if found == "as a classifier" else logits[-1, [no, yes]].softmax(0)[1]

    with sw.LLM(folder, tp=2, task="score" if found == "by task" else "auto") as llm:
        scores = llm.score("Why?", DOCUMENTS)
        assert_close(field(scores, "score"), torch.stack([expected(INSTRUCTION, each) for each in DOCUMENTS]))
        assert_close(field(llm.score("Why?", "Hi", instruction="Find"), "score")[0], expected("Find", "Hi"))
        with pytest.raises(ValueError, match="takes up all 450 tokens"):
            llm.score("long " * 200, "Hi")
        with pytest.raises(ValueError, match="Use score or rerank"):
            llm.classify("Hi")


@pytest.mark.exhaustive
def test_a_language_model_saved_as_a_cross_encoder(tmp_path):
    tokenizer = answering_tokenizer(tokenizers.TEMPLATE)
    model = encoder(tmp_path, "qwen3", AutoModelForCausalLM, tokenizer, **QWEN3)
    call = {"method": "forward", "method_output_name": "logits"}
    settings = {"transformer_task": "text-generation", "module_output_name": "causal_logits"}
    settings["modality_config"] = {"text": call, "message": call | {"format": "flat"}}
    settings["processing_kwargs"] = {"chat_template": {"add_generation_prompt": True}}
    general = {"model_type": "CrossEncoder", "activation_fn": "torch.nn.modules.linear.Identity"}
    general |= {"prompts": {"query": "Find"}, "default_prompt_name": "query"}
    write_pipeline(tmp_path, {"LogitScore": {"true_token_id": 5, "false_token_id": 9}}, settings, general)
    texts = [f"[system]Find[query]Why?[document]{each}[assistant]" for each in DOCUMENTS[:4]]
    logits = torch.stack([model(torch.tensor([tokenizer.encode(each)])).logits[0, -1] for each in texts])
    with sw.LLM(tmp_path, tp=1) as llm:
        assert_close(field(llm.score("Why?", DOCUMENTS[:4]), "score"), logits[:, 5] - logits[:, 9])


@pytest.mark.parametrize(
    ("family", "task", "message"), [("bert", "classify", "no trained head"), ("llama", "score", "roles")]
)
def test_a_task_that_the_checkpoint_cannot_do_is_refused(tmp_path, family, task, message):
    kinds = [AutoModelForCausalLM, answering_tokenizer("{{ messages[0].content }}")] * (family == "llama")
    encoder(tmp_path, family, *kinds)
    with pytest.raises(ValueError, match=message):
        sw.LLM(tmp_path, task=task)
