"""`shardwise plan`."""

import contextlib
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated

import typer

from shardwise.cli.cluster_flags import read_hardware
from shardwise.cli.cluster_plan import show_cluster
from shardwise.cli.flags import Keywords, Model, ModelClass
from shardwise.cli.plan_tables import print_ranks
from shardwise.config import Options
from shardwise.errors import InvalidArgument, ShardwiseError
from shardwise.host import Host
from shardwise.logger import warn
from shardwise.planning.cpu_fallback import may_use_cpus
from shardwise.planning.draft_config import read_draft
from shardwise.planning.layout import Layout, ModelWeights
from shardwise.planning.memory import NotEnoughMemory
from shardwise.planning.model_config import ModelConfig
from shardwise.quantization.methods.expected import expected_formats
from shardwise.sharding.grid import Grid
from shardwise.sharding.plan import Plan
from shardwise.sharding.sizes import format_bytes

if TYPE_CHECKING:
    from shardwise.autoshard.generation.layout import OwnCodeLayout
    from shardwise.autoshard.generation.model import OwnCodeModel

_OWN_CODE = "this is a plan for transformers' code, and not for an optimized implementation"


def plan(
    model: Model,
    model_class: ModelClass = None,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print the plan as JSON, for shardwise.load(plan=...).")
    ] = False,
    *,
    described: Keywords,
    options: Keywords,
) -> None:
    """Show how a model would be sharded, and whether it fits. No weights are downloaded.

    With --hosts or another flag that describes a cluster, it compares layouts for that cluster instead.
    """
    checked = Options(**options)
    hardware, assumed = read_hardware(described, checked.devices) if described else (None, {})
    model_config = ModelConfig(model, checked, Host(), hardware.available_for(Grid(1)) if hardware else None)
    if model_config.check_adapters() and not getattr(model_config.config, "quantization_config", None):
        warn("The adapter is merged, so it adds no memory, unless it unties the output head from the embedding.")
    if not model_config.is_optimized_causal_lm or model_class is not None or as_json:
        if hardware:
            raise InvalidArgument(f"A described cluster cannot be used here: {_OWN_CODE}.")
        if checked.cluster:
            raise InvalidArgument("plan does not contact a cluster. Leave the option out.")
        _show_module(model_config, model_class, as_json)
    elif hardware:
        show_cluster(model_config, _introduce(model, model_config), hardware, described, assumed, options)
    elif checked.cluster:
        raise InvalidArgument("plan does not contact a cluster. Describe it, with --hosts and --devices-per-host.")
    else:
        _show_decoder(model_config, model_config.lay_out(*_introduce(model, model_config)))


def _show_module(model_config: ModelConfig, model_class: str | None, as_json: bool) -> None:
    options = model_config.options
    options.refuse_for_own_code(_OWN_CODE)
    from shardwise.autoshard.generation.model import OwnCodeModel
    from shardwise.autoshard.planner import Planner, check_room, warn_if_little_is_split
    from shardwise.autoshard.skeleton_builder import skeleton_for_plan

    model = OwnCodeModel(model_config, has_weights=False)
    if model_class is None and not as_json and model.is_for_generation and _has_route(model):
        return _show_language_model(model)
    options.refuse_decoding(_OWN_CODE)
    options.refuse(("pp",), "this is a plan for shardwise.load")
    skeleton = skeleton_for_plan(model_config, model_class)
    devices, found = Planner(skeleton.module, skeleton.quantized, options).lay_out(model_config.available)
    warn_if_little_is_split(found)
    if as_json:
        print(Plan(found).to_json(), end="")
        return
    print(f"{Plan(found)}\n")
    if options.dp > 1:
        print(f"Each of the {options.dp} replicas holds this.")
    try:
        check_room(found.bytes_per_rank * options.dp, devices, model_config.free_memory)
    except NotEnoughMemory as error:
        _show_lack(error, model_config.options)
    else:
        print("The weights fit here.")


def _has_route(model: "OwnCodeModel") -> bool:
    """A class's name does not tell whether it is causal."""
    try:
        model.model_config.options.device_platform.require("generation", reason="it runs on transformers' code")
        return bool(model.route)
    except ShardwiseError as error:
        warn(f"This plan is for shardwise.load, since LLM cannot run the model. {error}")
        return False


def _show_language_model(model: "OwnCodeModel") -> None:
    from shardwise.autoshard.generation.layout import lay_out

    model_config, layout = model.model_config, lay_out(model, has_weights=False)
    print(f"{Plan(layout.plan)}\n")
    print(f"Since {model_config.obstacle_to_decoder}, LLM runs it on transformers' code, with {model.route}.")
    for stage, cut in enumerate(layout.cuts if layout.grid.pp > 1 else ()):
        print(f"Stage {stage} holds {cut.layers[0]} to {cut.layers[-1]}.")
    if layout.grid.dp > 1:
        print(f"Each of the {layout.grid.dp} replicas holds this.")
    _show_fit(model_config, layout)


def _introduce(model: str, model_config: ModelConfig) -> tuple[ModelWeights, ModelWeights | None]:
    """Prints what the model is. Returns it, and any draft."""
    config = model_config.config
    is_quantized = getattr(config, "quantization_config", None) and not model_config.options.random_weights
    weights = _quantized_weights(model_config) if is_quantized else model_config.expected_weights()
    spec, draft = weights.spec, read_draft(model_config)
    sizes = ", ".join(dict.fromkeys(each.summary for each in spec.sublayers))
    print(
        f"{model}: {config.model_type} in {weights.dtype}, {len(spec.layers)} layers, {sizes}, "
        f"vocabulary {spec.vocabulary}"
    )
    if weights.tower:
        print(
            "These sizes are of the text model. Its vision tower is loaded at the first image, beside the first rank."
        )
    if model_config.dtype is None and weights.tensors is None:
        print(f"The config states no dtype, so {weights.dtype} is assumed. Give --dtype for another.")
    if is_quantized and weights.tensors is None:
        sizes = "estimated from its config" if weights.expected_formats else "of unquantized weights"
        print(f"The checkpoint is quantized ({config.quantization_config['quant_method']}). These sizes are {sizes}.")
    return weights, draft.expected_weights(weights) if draft else None


def _quantized_weights(model_config: ModelConfig) -> ModelWeights:
    weights = model_config.expected_weights()
    if model_config.source.is_folder or model_config.source.is_gguf:
        with contextlib.suppress(ShardwiseError):  # a folder may have only the config
            return model_config.weights_of(model_config.read_catalog())
    spec, dtype = weights.spec, model_config.available.runnable(model_config.dtype or "bfloat16")
    of_mixers = {linear.weight for mixer in spec.mixers.values() for linear in mixer.linears}
    formats = expected_formats(model_config.config, (linear.weight for linear in spec.layer_linears), of_mixers)
    return replace(weights, dtype=dtype, expected_formats=formats)


def _show_decoder(model_config: ModelConfig, layout: Layout) -> None:
    print_ranks(layout, model_config.options.expert_parallel)
    print("Heads and inner units are per layer; where they don't divide, the ranks take turns at the rest.")
    if len(set(layout.shares)) > 1 and not model_config.options.shares:
        shares = ",".join(f"{share:g}" for share in layout.shares)
        print(f"The ranks are unequal in speed or free memory, so their shares are {shares}. --shares overrides that.")
    if layout.spread > 1:
        print(f"The cache is split by position: a rank keeps every KV head, for one token in {layout.spread}.")
    if layout.draft:
        size = format_bytes(sum(each.weights for each in layout.draft.footprints))
        print(f"The sizes include the draft, whose weights take {size} in {layout.draft.dtype}.")
    _show_fit(model_config, layout)


def _show_lack(error: NotEnoughMemory, options: Options) -> None:
    print(f"It does not fit here. {error}")
    if may_use_cpus(error, options):
        print("Loading it would try the CPUs instead. See that plan with --devices cpu.")


def _show_fit(model_config: ModelConfig, layout: "Layout | OwnCodeLayout") -> None:
    try:
        cache = layout.fit_cache(model_config.free_memory)
    except NotEnoughMemory as error:
        _show_lack(error, model_config.options)
    else:
        size = format_bytes(cache.tokens * sum(each.cache_per_token for each in layout.footprints))
        held = f"tokens in each replica ({size} in all)" if layout.grid.dp > 1 else f"tokens ({size})"
        print(f"It fits here, with a context of {cache.context} and a cache of {cache.tokens} {held}.")
        if slots := cache.capacity.state_slots:
            size = format_bytes(slots * sum(each.state_per_slot for each in layout.footprints))
            print(
                f"Recurrent states have {slots} slots ({size}), for {cache.capacity.most_sequences} sequences at once."
            )
