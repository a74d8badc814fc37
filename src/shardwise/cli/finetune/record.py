"""What a run notes of its model, settings and data, so that it resumes only with the same."""

import hashlib
import reprlib
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from shardwise.checkpoint.source import ModelSource
from shardwise.cli.finetune.settings import Hyperparameters
from shardwise.declarations import spelling
from shardwise.errors import InvalidArgument
from shardwise.frontend.model_identity import Identity, Snapshot, changed_parts

_SAMPLES, _SAMPLE_BYTES = 64, 1 << 14
_ADVICE = "Resume as it began, or give another --output."


def describe(source: ModelSource, hparams: Hyperparameters, config_overrides: object) -> dict[str, Any]:
    settings = {spelling(name): value for name, value in asdict(hparams).items()}
    settings["--config-overrides"] = config_overrides or None
    return {"model": source.name, "settings": settings}


def from_version_1(record: dict[str, Any]) -> dict[str, Any]:
    """Its runs had these settings, without naming them. Any other that it lacks was off."""
    rank = record["settings"]["--lora-rank"]
    implied = {"--lr-scheduler": "linear", "--weight-decay": 0.0, "--lora-alpha": rank and 2 * rank}
    return record | {"settings": implied | record["settings"], "is_preference": False, "best": None}


def digests_of_model(model: str, loading: Mapping[str, Any]) -> Identity:
    """Less the tokenizer, which shows in the digest of the tokens."""
    return {part: digests for part, digests in Snapshot(model, loading).identity().items() if part != "tokenizer"}


def check_same_inputs(former: dict[str, Any], present: dict[str, Any], source: ModelSource, folder: Path) -> None:
    """The model, and then the data."""
    if "model_digests" in former:
        parts = changed_parts(former["model_digests"], present["model_digests"])
    else:
        parts = "weights or config" * (former["model_version"] != _sampled_version_of(source))
    if parts:
        raise InvalidArgument(
            f"The run in {folder} began with the model {former['model']}, and {present['model']} now has other "
            f"weights or settings: its {parts} changed. {_ADVICE}"
        )
    if former["tokens_digest"] != present["tokens_digest"]:
        raise InvalidArgument(
            f"The run in {folder} began with other data: {former['lines']:,} lines of {former['data']}. Those of "
            f"{present['data']}, or the model's tokenizer, have changed since. {_ADVICE}"
        )
    if former.get("eval_digest") != present.get("eval_digest"):
        began = (
            f"other evaluation data: {former['eval_data']}, as it was then"
            if "eval_data" in former
            else "no --eval-data"
        )
        raise InvalidArgument(f"The run in {folder} began with {began}. {_ADVICE}")


def check_same_settings(former: dict[str, Any], present: dict[str, Any], folder: Path) -> None:
    before = former["settings"]
    changes = [
        f"{flag} was {_shown(before.get(flag))} and is now {_shown(value)}"
        for flag, value in present["settings"].items()
        if before.get(flag, False if isinstance(value, bool) else None) != value
    ]
    if changes:
        raise InvalidArgument(f"The run in {folder} had other settings: {'; '.join(changes)}. {_ADVICE}")


def _shown(value: object) -> str:
    return "not given" if value is None or value is False else "given" if value is True else reprlib.repr(value)


def _sampled_version_of(source: ModelSource) -> str:
    """All that the first release recorded: a hub model's commit, or a digest of samples of a folder's files."""
    if not source.is_folder:
        config = source.find("config.json")
        return config.parent.name if config else source.name
    folder = Path(source.name)
    digest = hashlib.sha256((folder / "config.json").read_bytes())
    for path in sorted([*folder.glob("*.safetensors"), *folder.glob("pytorch_model*.bin")]):
        size = path.stat().st_size
        with path.open("rb") as file:
            for sample in range(_SAMPLES):
                file.seek(size * sample // _SAMPLES)
                digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()
