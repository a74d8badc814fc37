"""The interface of transformers-neuronx. docs/guides/from-deepspeed.md has each option's counterpart."""

from shardwise.compat.neuronx.adapter import HuggingFaceGenerationModelAdapter
from shardwise.compat.neuronx.configs import (
    GQA,
    BlkSparseAttnConfig,
    ContinuousBatchingConfig,
    GenerationConfig,
    Layout,
    NeuronConfig,
    QuantizationConfig,
    SlidingWindowAttnConfig,
    SparseAttnConfig,
)
from shardwise.compat.neuronx.families import (
    BloomForSampling,
    GPT2ForSamplingWithContextBroadcasting,
    GPTJForSampling,
    GPTNeoXForSampling,
    LlamaForSampling,
    MistralForSampling,
    MixtralForSampling,
    NeuronAutoModelForCausalLM,
    OPTForSampling,
)
from shardwise.compat.neuronx.saving import save_pretrained_split

__all__ = [
    "GQA",
    "BlkSparseAttnConfig",
    "BloomForSampling",
    "ContinuousBatchingConfig",
    "GPT2ForSamplingWithContextBroadcasting",
    "GPTJForSampling",
    "GPTNeoXForSampling",
    "GenerationConfig",
    "HuggingFaceGenerationModelAdapter",
    "Layout",
    "LlamaForSampling",
    "MistralForSampling",
    "MixtralForSampling",
    "NeuronAutoModelForCausalLM",
    "NeuronConfig",
    "OPTForSampling",
    "QuantizationConfig",
    "SlidingWindowAttnConfig",
    "SparseAttnConfig",
    "save_pretrained_split",
]
