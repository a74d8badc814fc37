"""Our Trainer's own options, and the TrainingArguments that it refuses."""

from typing import Any, NamedTuple

from transformers import TrainingArguments

from shardwise.errors import InvalidArgument

CHECKPOINTING = ("gradient_checkpointing", "activation_checkpointing")  # the older name and the newer

_BY_MESH = "The mesh and the Trainer's zero= decide how the model is split."
_NEEDS_WHOLE_MODEL = "It does not work on a split model."

# Each option's only value, and advice.
_FIXED: dict[str, tuple[Any, str]] = {
    "fp16": (False, "Use bf16=True."),
    "fp16_full_eval": (False, "Give dtype= to load."),
    "bf16_full_eval": (False, "Use bf16=True, or give dtype= to load."),
    "torch_compile": (False, _NEEDS_WHOLE_MODEL),
    "use_liger_kernel": (False, _NEEDS_WHOLE_MODEL),
    "neftune_noise_alpha": (None, _NEEDS_WHOLE_MODEL),
    "activation_offloading": (False, "Use gradient_checkpointing, or sequence_parallel=True."),
    "optim_target_modules": (None, "Its optimizers need whole matrices."),
    "auto_find_batch_size": (False, "One rank cannot retry a step alone."),
    "enable_jit_checkpoint": (False, "Set control.should_save in a callback instead."),
    "save_on_each_node": (False, "Give an output_dir that every host shares."),
    "push_to_hub": (False, "Upload the folder that save_model writes."),
    "average_tokens_across_devices": (True, "The loss is always that of the whole batch."),
    "eval_use_gather_object": (False, "Predictions are joined as tensors."),
    "predict_with_generate": (False, "Generate from the saved model."),
    "debug": (None, "Each rank would report on its own shards."),
    "deepspeed": (None, _BY_MESH),
    "fsdp": (None, _BY_MESH),
    "fsdp_config": (None, _BY_MESH),
    "parallelism_config": (None, _BY_MESH),
    "ddp_backend": (None, _BY_MESH),
    "ddp_broadcast_buffers": (None, _BY_MESH),
    "ddp_bucket_cap_mb": (None, _BY_MESH),
    "ddp_static_graph": (None, _BY_MESH),
    "ddp_timeout": (1800, _BY_MESH),
}
_FIXED_IN_ACCELERATOR_CONFIG = ("split_batches", "dispatch_batches", "non_blocking", "gradient_accumulation_kwargs")
_OPTIMIZERS = ("adamw_torch", "adamw_torch_fused", "sgd", "adagrad", "rmsprop")


class Layout(NamedTuple):
    zero: int
    sequence_parallel: bool


def check_arguments(args: TrainingArguments, device: str) -> None:
    for name, (allowed, advice) in _FIXED.items():
        value = getattr(args, name, allowed)
        if value != allowed and value not in ("", [], {}):
            raise refusal(name, value, advice)
    for name in _FIXED_IN_ACCELERATOR_CONFIG:
        if value := getattr(args.accelerator_config, name):
            raise refusal(f"accelerator_config's {name}", value, "Rank 0 loads each batch, and the mesh splits it.")
    for name in (f"{each}_kwargs" for each in CHECKPOINTING):
        if (value := getattr(args, name, None)) and value != {"use_reentrant": False}:
            raise refusal(name, value, "Every layer is checkpointed, without reentry.")
    if args.optim not in _OPTIMIZERS:
        raise refusal("optim", getattr(args.optim, "value", args.optim), f"Use one of {', '.join(_OPTIMIZERS)}.")
    if args.mixed_precision not in ("no", "bf16"):
        raise refusal("ACCELERATE_MIXED_PRECISION", args.mixed_precision, "Use bf16=True.")
    if args.use_cpu and device != "cpu":
        raise refusal("use_cpu", True, f'The model is on {device}: give devices="cpu" to load.')
    if args.save_only_model and args.load_best_model_at_end:
        raise refusal("save_only_model", True, "load_best_model_at_end needs whole checkpoints.")


def refusal(name: str, value: Any, advice: str) -> InvalidArgument:
    return InvalidArgument(f"shardwise's Trainer cannot honour {name}={value!r}, so leave it out. {advice}")
