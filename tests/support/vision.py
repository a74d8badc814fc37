"""Tiny vision-language models with their processors, and transformers' own answers to chats with images."""

import base64
import copy
import io

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from shardwise.autoshard.generation.vision import pixtral_processor, without_video
from support import tokenizers, zoo

_SQUARE = {"height": 32, "width": 32}
_QWEN_TOKENS = {
    "image_token": "<|image_pad|>",
    "video_token": "<|video_pad|>",
    "vision_start_token": "<|vision_start|>",
}
_TOKENS = {
    "llava": {"image_token": "<image>"},
    "gemma3": {"image_token": "<image_soft_token>", "boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"},
    "gemma4": {f"{name}_token": f"<|{name}|>" for name in ("image", "boi", "eoi", "audio", "boa", "eoa", "video")},
    "mistral3": {"image_token": "[IMG]", "break_token": "[IMG_BREAK]", "end_token": "[IMG_END]"},
    "idefics3": {"image_token": "<image>"},
}
_VOCABULARY = 272
_SECTIONS = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
_HYBRID = {
    "layer_types": ["linear_attention", "full_attention"],
    "rope_parameters": _SECTIONS | {"partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]},
    **{"linear_num_key_heads": 3, "linear_num_value_heads": 6, "linear_key_head_dim": 8, "linear_value_head_dim": 12},
}
_WINDOWS = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
_GEMMA4 = {"use_bidirectional_attention": "vision", "per_layer_config": None, "global_head_dim": 32}
_PER_LAYER = {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": _VOCABULARY}
_POSITIONS = {"num_position_embeddings": 16}
_DEEPSTACK = _POSITIONS | {"deepstack_visual_indexes": [0, 1]}
_GEMMA4_TOWER = {"hidden_size": 48, "head_dim": 8, "num_hidden_layers": 1, "intermediate_size": 32, "patch_size": 4}
# Of the text model and of the tower, beyond the zoo's.
_SETTINGS = {
    "qwen2_vl": ({"rope_parameters": _SECTIONS}, {}),
    "qwen3_vl": ({"num_hidden_layers": 3}, _DEEPSTACK),
    "qwen3_vl_moe": ({"rope_parameters": _SECTIONS | {"mrope_section": [4, 2, 2]}}, _DEEPSTACK),
    "qwen3_5": (_HYBRID, _POSITIONS),
    "qwen3_5_moe": (_HYBRID, _POSITIONS),
    "gemma3": (_WINDOWS, {}),
    "gemma4": (_WINDOWS | _GEMMA4 | _PER_LAYER, _GEMMA4_TOWER),
}


def picture(seed=0, width=40, height=30):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8))


def data_url(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return f"data:image/{kind.lower()};base64,{base64.b64encode(file.getvalue()).decode()}"


def chat_with(*parts):
    """One message in OpenAI's form, of texts and PIL images."""
    content = [
        {"type": "text", "text": part}
        if isinstance(part, str)
        else {"type": "image_url", "image_url": {"url": data_url(part)}}
        for part in parts
    ]
    return [{"role": "user", "content": content}]


def save_llava(folder):
    """Returns the folder. An image takes 16 tokens of a context of 512."""
    save_vision_model("llava", folder)
    return folder


def save_vision_model(family, folder, **changes):
    """Returns the model and its processor."""
    processor = _processor(family)
    default = transformers.CONFIG_MAPPING[family]()
    settings = zoo.shrunk_settings(default)
    ids = {"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 1}
    settings["text_config"] |= ids | {"vocab_size": _VOCABULARY, "max_position_embeddings": 512}
    for name in ["image_token"] if family == "mistral3" else _TOKENS.get(family, _QWEN_TOKENS):
        key = f"{name}_index" if f"{name}_index" in vars(default) else f"{name}_id"
        settings[key] = getattr(processor.tokenizer, f"{name}_id")
    for part, own in zip(("text_config", "vision_config"), _SETTINGS.get(family, ()), strict=False):
        merged = settings.get(part, {}) | copy.deepcopy(own)
        settings[part] = {name: value for name, value in merged.items() if value is not None}
    model = transformers.AutoModelForImageTextToText.from_config(
        type(default)(**settings | changes), dtype=torch.float32, experts_implementation="eager"
    )
    zoo.rerandomised(model).save_pretrained(folder)
    processor.save_pretrained(folder)
    return model, processor


def inputs_of(processor, parts):
    """transformers' own for `chat_with(*parts)`."""
    content = [{"type": "text", "text": p} if isinstance(p, str) else {"type": "image", "image": p} for p in parts]
    return processor.apply_chat_template(
        [{"role": "user", "content": content}],
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
    )


def reference(model, processor, parts, new_tokens, **more):
    """The greedy tokens of transformers' generate after `chat_with(*parts)`, and each step's log-probabilities."""
    options = {"do_sample": False, "eos_token_id": None, "output_logits": True, "return_dict_in_generate": True}
    options["suppress_tokens"] = [*range(len(processor.tokenizer), model.config.get_text_config().vocab_size)] or None
    output = model.generate(**inputs_of(processor, parts), max_new_tokens=new_tokens, **options, **more)
    return output.sequences[0, -new_tokens:].tolist(), torch.cat(output.logits).log_softmax(-1)


def _template(image, start=""):
    """Like LLaVA's, it drops a content that is no list."""
    return start + (
        "{% for m in messages %}[{{ m.role }}]{% for part in m.content %}"
        "{% if part.type == 'image' %}" + image + "{% elif part.type == 'text' %}{{ part.text }}{% endif %}"
        "{% endfor %}{% endfor %}{% if add_generation_prompt %}[assistant]{% endif %}"
    )


def _processor(family):
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.byte_level().backend_tokenizer,
        **{"bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>"},
        extra_special_tokens=_TOKENS.get(family, _QWEN_TOKENS),
    )
    kind = transformers.PROCESSOR_MAPPING[transformers.CONFIG_MAPPING[family]]
    if family == "llava":
        images = transformers.CLIPImageProcessorPil(size={"shortest_edge": 32}, crop_size=_SQUARE)
        options = {"patch_size": 8, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
        return kind(images, tokenizer, chat_template=_template("<image>"), **options)
    if family == "gemma3":
        images = transformers.Gemma3ImageProcessorPil(size=_SQUARE)
        return kind(images, tokenizer, _template("<start_of_image>", "{{ bos_token }}"), image_seq_length=16)
    if family == "gemma4":
        images = transformers.Gemma4ImageProcessorPil(patch_size=4, max_soft_tokens=70)
        sound = transformers.Gemma4AudioFeatureExtractor()
        return without_video(kind)(sound, images, tokenizer, chat_template=_template("<|image|>", "{{ bos_token }}"))
    if family == "mistral3":
        images = transformers.PixtralImageProcessorPil(size={"longest_edge": 64}, patch_size=8)
        return pixtral_processor()(images, tokenizer, 8, 2, _template("[IMG]"))
    if family == "idefics3":
        if getattr(transformers.Idefics3ImageProcessorPil, "is_dummy", False):
            pytest.skip("this transformers needs torchvision for Idefics3")
        images = transformers.Idefics3ImageProcessorPil(size={"longest_edge": 64}, max_image_size={"longest_edge": 32})
        return kind(images, tokenizer, image_seq_len=4, chat_template=_template("<image>"))
    images = transformers.Qwen2VLImageProcessorPil(patch_size=8, size={"shortest_edge": 256, "longest_edge": 2**20})
    return without_video(kind)(images, tokenizer, chat_template=_template("<|vision_start|><|image_pad|>"))
