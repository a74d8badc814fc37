"""An adapter on a quantized checkpoint, against PEFT on the dequantized weights."""

import peft
import pytest
import torch

import shardwise as sw
from shardwise.config import Options
from shardwise.frontend.convert import convert_model
from support import gguf_files, tokenizers
from support.adapters import trained
from support.finetune_command import TEMPLATE, examples, finetune, logged, opened, refusal, write_inputs
from support.gguf_cases import mixed
from support.models import PROMPT, assert_close, assert_matches, logits_of, tiny
from support.published import publish
from support.rounding import dequantized

pytestmark = pytest.mark.slow

GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": False}
WIDTHS = {"hidden_size": 96, "intermediate_size": 160}


def test_it_runs_unmerged_for_every_kind_of_call(tmp_path):
    whole = trained(publish(tiny(**WIDTHS), tmp_path / "base", GPTQ), tmp_path / "adapter")
    with sw.LLM(tmp_path / "base", tp=2, dtype="float32") as llm:
        base_bytes, of_base = llm.ranks[0].weight_bytes, llm.export_cache(PROMPT)
    with sw.LLM(tmp_path / "base", adapter=tmp_path / "adapter", tp=2, dtype="float32") as llm:
        assert llm.ranks[0].weight_bytes < base_bytes + sum(
            each.nbytes for name, each in whole.named_parameters() if "lora" in name
        )
        assert_matches(llm, whole)
        ids = torch.tensor([PROMPT])
        assert_close(llm.as_transformers()(ids).logits[0], logits_of(whole, PROMPT))
        beams = whole.generate(input_ids=ids, num_beams=3, max_new_tokens=4)[0, len(PROMPT) :].tolist()
        assert list(llm.generate(PROMPT, num_beams=3, max_tokens=4)[0].token_ids) == beams
        assert llm.import_cache(llm.export_cache(PROMPT)) == PROMPT
        with pytest.raises(ValueError, match="without this model's adapter"):
            llm.import_cache(of_base)
        with pytest.raises(ValueError, match="shardwise convert"):
            llm.save(tmp_path / "saved")
    convert_model(str(tmp_path / "base"), str(tmp_path / "merged"), None, Options(adapter=tmp_path / "adapter"))
    with sw.LLM(tmp_path / "merged", tp=1, dtype="float32") as llm:
        assert_matches(llm, whole)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("family", "settings", "options", "is_merged"),
    [
        ("llama", {"use_dora": True}, {}, False),
        ("llama", {"modules_to_save": ["norm"]}, {}, True),
        ("llama", {"config": peft.IA3Config()}, {}, True),
        ("llama", {}, {"model_impl": "transformers"}, True),
        ("gpt2", {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True}, {}, False),
        ("gpt2", {"target_modules": ["c_attn"], "fan_in_fan_out": True, "modules_to_save": ["ln_f"]}, {}, True),
        ("mixtral", {"target_modules": ["q_proj"], "target_parameters": ["experts.down_proj"]}, {}, True),
    ],
)
def test_what_cannot_stay_apart_is_merged_into_dequantized_weights(
    family, settings, options, is_merged, tmp_path, caplog
):
    whole = trained(publish(tiny(family, **WIDTHS), tmp_path / "base", GPTQ), tmp_path / "adapter", **settings)
    with sw.LLM(tmp_path / "base", adapter=tmp_path / "adapter", tp=3, dtype="float32", **options) as llm:
        assert_matches(llm, whole)
    assert ("are dequantized" in caplog.text) == is_merged


@pytest.mark.sweep("settings0")
@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": ["embed_tokens"]},
        {"target_modules": ["embed_tokens"], "use_dora": True},
        {"modules_to_save": ["embed_tokens"]},
        {"trainable_token_indices": [0, 50]},
    ],
)
def test_the_input_embeddings_have_the_adapter(settings, tmp_path):
    whole = trained(publish(tiny(**WIDTHS), tmp_path / "base", GPTQ), tmp_path / "adapter", **settings)
    with sw.LLM(tmp_path / "base", adapter=tmp_path / "adapter", tp=1, dtype="float32") as llm:
        vectors = llm.as_transformers().get_input_embeddings()(torch.tensor(PROMPT))
        assert_close(llm.logits(vectors), logits_of(whole, PROMPT))


def first_loss(model):
    losses = [(model(ids[None], labels=labels[None]).loss, (labels[1:] != -100).sum()) for ids, labels in examples()]
    return (sum(loss * count for loss, count in losses) / sum(count for _, count in losses)).item()


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", ["int4", "gptq", "gguf", "converted"])
def test_finetune_gives_an_adapter_that_opens(kind, tmp_path):
    (base, data), output = write_inputs(tmp_path), tmp_path / "out"
    whole, flags = opened(base), ["--quantize", "int4"] if kind == "int4" else ["--lora"]
    if kind == "gptq":
        whole = publish(tiny(**WIDTHS, vocab_size=tokenizers.VOCABULARY, bos_token_id=0, eos_token_id=1), base, GPTQ)
    elif kind == "converted":
        convert_model(str(base), str(base := tmp_path / "int8"), None, Options(quantize="int8"))
        whole = dequantized(whole, "int8")
    elif kind == "gguf":
        metadata, tensors, whole = gguf_files.converted(whole, mixed)
        keys = gguf_files.tokenizer_keys(tokenizers.byte_level(), model="gpt2", pre="gpt-2")
        base = gguf_files.write(tmp_path / "base.gguf", metadata | keys, tensors)
    if kind != "int4":
        assert "Add --lora" in refusal((base, data), output)
    template = TEMPLATE + "{# as trained #}"
    finetune(
        (base, data), output, *flags, "--tp", 2, "--steps", 3, "--learning-rate", 0.01, "--chat-template", template
    )
    frozen = dequantized(whole, "int4") if kind == "int4" else whole
    assert logged(output, "loss")[0] == pytest.approx(first_loss(frozen.eval()), rel=1e-5)
    before, adapted = logits_of(whole, PROMPT), peft.PeftModel.from_pretrained(whole, output)
    assert (logits_of(adapted, PROMPT) - before).abs().max() > 0.01
    with sw.LLM(output, dtype="float32") as llm:
        assert_matches(llm, adapted, new_tokens=1)
        assert llm.tokenizer.chat_template == template
