"""Tiny models of many types, with inputs that owe nothing to the probe's."""

import torch
import transformers
from transformers import CONFIG_MAPPING, AutoModel, AutoModelForCausalLM

CAUSAL = """
afmoe apertus apertus1p5_text arcee aria_text bart beam bert bert-generation big_bird bigbird_pegasus biogpt bitnet
blenderbot blenderbot-small bloom camembert codegen cohere cohere2 cohere2_moe cpmant ctrl cwm data2vec-text
deepseek_v4 doge dory electra ergo ernie ernie4_5 ernie4_5_moe exaone exaone4 exaone_moe falcon falcon_h1
falcon_mamba flex_olmo flint gemma gemma2 gemma3_text gemma4_unified_text glm glm4 glm4_moe glm4_moe_lite gpt-sw3
gpt2 gpt_bigcode gpt_neox gpt_neox_japanese gpt_oss gptj granite granite_swa granitemoe granitemoe_swa
granitemoeshared helium hrm_text hunyuan_v1_dense hunyuan_v1_moe hy_v3 hy_v4 hyperclovax inkling_text internlm3
iquestcoder jais2 jetmoe kolibri1 laguna lara_mini lfm2 lfm3 llama llama4_text mamba marian mbart megatron-bert
mellum mimo_v2_flash minicpm5_moe minimax minimax_m2 minimax_m3_vl_text ministral ministral3 mistral mixtral
modernbert-decoder moshi mpt mvp nanochat nemotron nemotron_h olmo olmo2 olmo3 olmo_hybrid olmoe openai-gpt opt
param2moe pegasus persimmon phi phi3 phimoe plbart prophetnet qwen2 qwen2_moe qwen3 qwen3_moe rembert roberta
roberta-prelayernorm roc_bert roformer rwkv sarvam_moe seed_oss smollm3 solar_open stablelm starcoder2 trocr
vaultgemma whisper xglm xlm-roberta xlm-roberta-xl xlnet
""".split()  # noqa: SIM905
HYBRID = ["qwen3_5", "qwen3_next", "deepseek_v3"]
# Encoders, encoder-decoders, vision, audio and multimodal types: the class, and the kinds of input.
OTHERS = {
    "bert": ("BertForMaskedLM", "text"),
    "roberta": ("RobertaForSequenceClassification", "text"),
    "xlm-roberta": ("XLMRobertaModel", "text"),
    "distilbert": ("DistilBertForMaskedLM", "text"),
    "albert": ("AlbertForMaskedLM", "text"),
    "electra": ("ElectraForPreTraining", "text"),
    "mpnet": ("MPNetModel", "text"),
    "deberta-v2": ("DebertaV2ForSequenceClassification", "text"),
    "modernbert": ("ModernBertForMaskedLM", "text"),
    "esm": ("EsmForMaskedLM", "text"),
    "t5": ("T5ForConditionalGeneration", "text target"),
    "mt5": ("MT5ForConditionalGeneration", "text target"),
    "bart": ("BartForConditionalGeneration", "text target"),
    "marian": ("MarianMTModel", "text target"),
    "m2m_100": ("M2M100ForConditionalGeneration", "text target"),
    "vit": ("ViTForImageClassification", "image"),
    "deit": ("DeiTModel", "image"),
    "beit": ("BeitForImageClassification", "image"),
    "dinov2": ("Dinov2Model", "image"),
    "dinov3_vit": ("DINOv3ViTModel", "image"),
    "vit_mae": ("ViTMAEForPreTraining", "image"),
    "swin": ("SwinForImageClassification", "image"),
    "convnext": ("ConvNextForImageClassification", "image"),
    "segformer": ("SegformerForSemanticSegmentation", "image"),
    "yolos": ("YolosForObjectDetection", "image"),
    "videomae": ("VideoMAEForVideoClassification", "video"),
    "whisper": ("WhisperForConditionalGeneration", "mel target"),
    "wav2vec2": ("Wav2Vec2ForCTC", "wave"),
    "hubert": ("HubertModel", "wave"),
    "wavlm": ("WavLMModel", "wave"),
    "audio-spectrogram-transformer": ("ASTForAudioClassification", "spectrogram"),
    "clip": ("CLIPModel", "text image"),
    "siglip": ("SiglipModel", "text image"),
    "owlvit": ("OwlViTModel", "text image"),
    "blip": ("BlipForConditionalGeneration", "text image"),
    "llava": ("LlavaForConditionalGeneration", "text image placeholders"),
    "paligemma": ("PaliGemmaForConditionalGeneration", "text image placeholders"),
    "gemma3": ("Gemma3ForConditionalGeneration", "text image placeholders"),
    "qwen2_5_vl": ("Qwen2_5_VLForConditionalGeneration", "text patches placeholders"),
    "qwen3_vl": ("Qwen3VLForConditionalGeneration", "text patches placeholders"),
}
VOCABULARY, IMAGE_TOKEN = 211, 210

_SIZES = {
    96: "hidden_size n_embd d_model dim embed_dim emb_dim word_embed_proj_dim embedding_size attention_hidden_size "
    "out_hidden_size projection_size encoder_hidden_size decoder_hidden_size",
    6: "num_attention_heads n_head n_heads num_heads attention_heads encoder_attention_heads decoder_attention_heads "
    "decoder_num_attention_heads num_encoder_attention_heads num_decoder_attention_heads",
    3: "num_key_value_heads",
    16: "head_dim d_kv d_head dim_head kv_channels",
    2: "num_hidden_layers n_layer n_layers num_layers depth encoder_layers decoder_layers num_decoder_layers "
    "num_encoder_layers decoder_num_hidden_layers num_experts_per_tok moe_k",
    160: "intermediate_size n_inner d_ff d_inner dff dim_ff ffn_dim ffn_hidden_size hidden_dim encoder_ffn_dim "
    "decoder_ffn_dim moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size "
    "intermediate_size_mlp decoder_intermediate_size",
    4: "num_experts num_local_experts n_routed_experts moe_num_experts",
    1: "n_group topk_group",
    8: "patch_size rotary_dim",
    32: "image_size",
    VOCABULARY: "vocab_size decoder_vocab_size",
}
_SHRUNK = {name: size for size, names in _SIZES.items() for name in names.split()}
_LINEAR_ATTENTION = {
    "layer_types": ["linear_attention", "full_attention"],
    **{"linear_num_key_heads": 3, "linear_num_value_heads": 6, "linear_key_head_dim": 8, "linear_value_head_dim": 12},
}
_WAVE = {"conv_dim": [32] * 7, "num_conv_pos_embeddings": 16}
_LATENT = {"q_lora_rank": 24, "kv_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 12, "v_head_dim": 16}
_BY_HAND = {
    "qwen3_5_text": _LINEAR_ATTENTION,
    "qwen3_next": _LINEAR_ATTENTION,
    "deepseek_v3": _LATENT | {"head_dim": None, "num_key_value_heads": 6, "first_k_dense_replace": 1},
    "glm4_moe_lite": _LATENT | {"head_dim": None, "num_key_value_heads": 6},
    "falcon_h1": {"mamba_d_ssm": 96, "mamba_n_heads": 6, "mamba_d_head": 16, "mamba_n_groups": 3, "mamba_d_state": 8},
    "nemotron_h": {
        "mamba_num_heads": 6,
        "mamba_head_dim": 16,
        "n_groups": 3,
        "ssm_state_size": 8,
        "moe_shared_expert_intermediate_size": 160,
    },
    "gemma4_unified_text": {"per_layer_config": None, "global_head_dim": 32},
    "dory": {
        "num_hidden_layers": 3,
        "n_input_layers": 1,
        "n_recurrent_layers": 1,
        "n_output_layers": 1,
        "layer_types": None,
    },
    "owlvit_text_model": {"max_position_embeddings": 32},
    "codegen": {"n_head": 12, "rotary_dim": 4},  # it needs a multiple of four
    "esm": {"pad_token_id": 0, "position_embedding_type": "rotary", "mask_token_id": 3},
    "deberta-v2": {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "pooler_hidden_size": 96},
    "t5": {"decoder_start_token_id": 0},
    "beit": {"use_relative_position_bias": True},
    "swin": {"embed_dim": 24, "depths": [2, 2], "num_heads": [3, 6], "patch_size": 4, "window_size": 4},
    "convnext": {"hidden_sizes": [16, 32], "depths": [2, 2], "num_stages": 2, "patch_size": 4},
    "segformer": {
        "hidden_sizes": [12, 24, 36, 48],
        "num_attention_heads": [1, 2, 3, 6],
        "sr_ratios": [2, 2, 1, 1],
        "patch_sizes": [7, 3, 3, 3],
    },
    "yolos": {"image_size": [32, 32]},
    "videomae": {"num_frames": 4},
    "whisper": {"max_source_positions": 20, "begin_suppress_tokens": None},
    **dict.fromkeys(["wav2vec2", "hubert", "wavlm"], _WAVE),
    "audio-spectrogram-transformer": {"max_length": 40, "num_mel_bins": 32},
    "gemma3": {"mm_tokens_per_image": 16},
    "paligemma": {"projection_dim": 96},
    "siglip_vision_model": {"projection_dim": 96},
    "qwen2_5_vl_text": {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}},
    "qwen2_5_vl_vision": {"fullatt_block_indexes": [1], "window_size": 16},
    "qwen3_vl_text": {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}},
    "qwen3_vl_vision": {"deepstack_visual_indexes": [0], "num_position_embeddings": 16},
}


def shrunk_settings(default):
    settings = {}
    for name, value in default.to_dict().items():
        if hasattr(part := vars(default).get(name), "sub_configs"):
            settings[name] = shrunk_settings(part) | {"model_type": part.model_type}
        elif name in _SHRUNK and (type(value) is int or (value is None and name not in ("rotary_dim", "n_group"))):
            settings[name] = _SHRUNK[name]
        elif name.endswith(("token_id", "token_index")) and value is not None:
            settings[name] = IMAGE_TOKEN if "image" in name else 0 if "pad" in name else 209 if "video" in name else 2
        elif name in ("chunk_size", "mamba_chunk_size"):
            settings[name] = 8
        elif isinstance(value, list) and len(value) == vars(default).get("num_hidden_layers", 0) > 2:
            settings[name] = [value[0], next((each for each in value if each != value[0]), value[0])]
    return settings | _BY_HAND.get(default.model_type, {})


def build(model_type, causal=True, **changes):
    config_class = CONFIG_MAPPING[model_type]
    settings = shrunk_settings(config_class()) | changes
    if causal and hasattr(config_class(), "is_decoder"):
        settings["is_decoder"] = True
    config = config_class(**{name: value for name, value in settings.items() if value is not None})
    torch.manual_seed(0)
    options = {"experts_implementation": "eager", "dtype": torch.float32}
    if causal:
        return rerandomised(AutoModelForCausalLM.from_config(config, **options))
    return rerandomised(getattr(transformers, OTHERS[model_type][0], AutoModel)._from_config(config, **options))


@torch.no_grad()
def rerandomised(model):
    """Scales that start at 1 stay near it."""
    generator = torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        if parameter.is_floating_point():
            parameter.normal_(float(bool((parameter == 1).all())), 0.1, generator=generator)
    return model.eval()


def inputs_for(kinds="text"):
    generator = torch.Generator().manual_seed(1)
    kinds = kinds.split()
    shapes = {
        "image": ("pixel_values", (3, 3, 32, 32)),
        "video": ("pixel_values", (3, 4, 3, 32, 32)),
        "patches": ("pixel_values", (3 * 64, 3 * 2 * 8 * 8)),
        "mel": ("input_features", (3, 80, 40)),
        "wave": ("input_values", (3, 3000)),
        "spectrogram": ("input_values", (3, 40, 32)),
    }
    inputs = {shapes[kind][0]: torch.randn(shapes[kind][1], generator=generator) for kind in kinds if kind in shapes}
    if "text" in kinds:
        inputs["input_ids"] = torch.randint(3, 200, (3, 23), generator=generator)
        inputs["attention_mask"] = torch.ones(3, 23, dtype=torch.long)
        inputs["attention_mask"][1, :3] = 0
    if "placeholders" in kinds:
        inputs["input_ids"][:, 4:20] = IMAGE_TOKEN
    if "patches" in kinds:
        inputs["image_grid_thw"] = torch.tensor([[1, 8, 8]] * 3)
        inputs["mm_token_type_ids"] = (inputs["input_ids"] == IMAGE_TOKEN).long()
    if "target" in kinds:
        inputs["decoder_input_ids"] = torch.randint(3, 200, (3, 7), generator=generator)
    return inputs
