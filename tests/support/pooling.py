"""Tiny embedders and classifiers, and sentence-transformers' files for them."""

import json

import torch
from tokenizers import processors
from transformers import AutoConfig, AutoModel

from support import tokenizers
from support.models import saved


def pair_tokenizer():
    """Like BERT's: each text ends in a special token, and the second has a type of its own."""
    tokenizer = tokenizers.byte_level()
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A </s>", pair="<s> $A </s> $B:1 </s>:1", special_tokens=[("<s>", 0), ("</s>", 1)]
    )
    tokenizer.chat_template = None
    tokenizer.init_kwargs["model_input_names"] = tokenizer.model_input_names = [
        "input_ids",
        "token_type_ids",
        "attention_mask",
    ]
    return tokenizer


def encoder(folder, family="bert", kind=AutoModel, tokenizer=None, **settings):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 4}
    sizes |= {"vocab_size": tokenizers.VOCABULARY, "max_position_embeddings": 64}
    config = AutoConfig.for_model(family, **sizes | settings)
    torch.manual_seed(0)
    model = kind.from_config(config).eval().requires_grad_(False)
    for parameter in model.parameters():
        parameter.normal_(0, 0.3)
    (tokenizer or tokenizers.byte_level()).save_pretrained(saved(model, folder))
    return model


def write_pipeline(folder, modules, transformer=None, general=None):
    listed = [{"type": "sentence_transformers.models.Transformer", "path": ""}]
    for kind, settings in modules.items():
        listed.append({"type": f"sentence_transformers.models.{kind}", "path": kind})
        (folder / kind).mkdir()
        (folder / kind / "config.json").write_text(json.dumps(settings))
    files = {"modules": listed, "sentence_bert_config": transformer, "config_sentence_transformers": general}
    for name, contents in files.items():
        (folder / f"{name}.json").write_text(json.dumps(contents or {}))
