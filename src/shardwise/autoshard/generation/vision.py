"""Finding out whether a language model takes images, and loading its processor."""

import io
import pickle
import sys
from importlib import import_module
from typing import Any

from shardwise.autoshard.generation.image_processor import ImageProcessor
from shardwise.autoshard.modules.quiet import quiet_transformers
from shardwise.planning.model_config import ModelConfig

FAILED_TO_LOAD = "Its processor cannot be loaded"
_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json")
# The parts of transformers' generate that the ranks do without.
_NOT_CALLED = ("generate", "_prepare_model_inputs", "_prepare_cache_for_generation", "_prefill", "_sample")


def read_image_processor(model_config: ModelConfig) -> ImageProcessor | str | None:
    """None for a model that is not for images. A string says why one that is can take only text."""
    from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, GenerationMixin

    config, source = model_config.config, model_config.source
    is_text_half = any(name.endswith("ForCausalLM") for name in config.architectures or ())
    if type(config) not in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING or config.is_encoder_decoder:
        return None
    if source.runs_own_code(config):
        return None
    model_class: Any = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(config)]
    if is_text_half and not model_class.__name__.endswith("ForCausalLM"):
        return None
    for method in _NOT_CALLED:
        if getattr(model_class, method, None) is not getattr(GenerationMixin, method, None):
            return f"{model_class.__name__} has a {method} of its own. For images, use shardwise.load."
    if model_config.options.tokenizer is not None:
        return "Its processor needs the model's own tokenizer. Leave out the tokenizer option."
    if not any(map(source.find, _PROCESSOR_FILES)):
        return f"{source.name} has no {' or '.join(_PROCESSOR_FILES)}.{source.doubt(*_PROCESSOR_FILES)}"
    try:
        import PIL  # noqa: F401
    except ImportError:
        return "Images need Pillow: pip install pillow."
    try:
        with quiet_transformers():
            return ImageProcessor.of(_load_processor(model_config), config)
    except Exception as error:  # text still works
        return f"{FAILED_TO_LOAD}: {' '.join(str(error).split())}"


def _load_processor(model_config: ModelConfig) -> Any:
    from transformers import PROCESSOR_MAPPING, AutoProcessor

    source = model_config.source
    try:
        return source.from_pretrained(AutoProcessor)
    except (ImportError, OSError, ValueError):
        processor_class: Any = PROCESSOR_MAPPING[type(model_config.config)]
        if processor_class.__name__ == "PixtralProcessor":
            return source.from_pretrained(pixtral_processor())
        if "video_processor" not in processor_class.get_attributes():
            raise
        return source.from_pretrained(without_video(processor_class))


def pixtral_processor() -> Any:
    """Its module imports one function from the code for torchvision, and the code for Pillow has the same."""
    package = "transformers.models.pixtral"
    needed = f"{package}.image_processing_pixtral"
    try:
        return import_module(f"{package}.processing_pixtral").PixtralProcessor
    except ImportError:
        sys.modules[needed] = import_module(f"{package}.image_processing_pil_pixtral")
        try:
            return import_module(f"{package}.processing_pixtral").PixtralProcessor
        finally:
            del sys.modules[needed]


class _PassesNone(type):  # not an __init__, since transformers reads the names of the settings from its code
    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        return super().__call__(*args, **kwargs | {"video_processor": None})


def without_video(processor_class: Any) -> Any:
    """Every video processor needs torchvision, and images don't."""
    from transformers import ProcessorMixin

    parts = [name for name in processor_class.get_attributes() if name != "video_processor"]

    class DropsIt(ProcessorMixin):  # where the processor's own __init__ passes it on by name
        def __init__(self, *args: Any, video_processor: None = None, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs)  # type: ignore[no-untyped-call]

    return _PassesNone(
        processor_class.__name__, (processor_class, DropsIt), {"get_attributes": staticmethod(parts.copy)}
    )


def pickle_with_processor(value: object) -> bytes:
    """The classes of the two functions above cannot be imported by name."""

    class Pickler(pickle.Pickler):
        def reducer_override(self, each: object) -> Any:
            if isinstance(each, _PassesNone):
                return without_video, (each.__bases__[0],)
            is_pixtral = isinstance(each, type) and each.__name__ == "PixtralProcessor"
            return (pixtral_processor, ()) if is_pixtral else NotImplemented

    Pickler(file := io.BytesIO()).dump(value)
    return file.getvalue()
