"""Whisper on its ranks, for audio of any length, in windows of 30 seconds as in its paper."""

import zlib
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from threading import Event
from typing import Any

import numpy as np

from shardwise.autoshard.api import load
from shardwise.config import Options
from shardwise.errors import InvalidArgument, ShardwiseError, explained
from shardwise.frontend.loaded_model import LoadedModel, load_arguments
from shardwise.frontend.speech.decoding import Sampler, log_softmax, split_at_timestamps
from shardwise.planning.sources import model_source, read_tokenizer
from shardwise.tensors.dtypes import Array

_TIMESTAMP_SECONDS = 0.02
# The paper's: a text that repeats itself or is improbable is drawn again, and an improbable one may be silence.
_TEMPERATURES = (0.0, 0.2, 0.4, 0.6, 0.8, 1.0)
_MOST_COMPRESSION, _LEAST_LOGPROB, _MOST_NO_SPEECH = 2.4, -1.0, 0.6
_SILENT = 2 / 32768  # Whisper hears words in pure silence


@dataclass(frozen=True)
class Segment:
    """With the fields of OpenAI's. The last four describe its whole window."""

    seek: int  # where the window starts, in hundredths of a second
    start: float
    end: float
    text: str
    tokens: list[int]
    temperature: float
    avg_logprob: float
    compression_ratio: float
    no_speech_prob: float


@dataclass
class Job:
    audio: bytes
    language: str | None = None  # a code, which is filled in once it is detected
    prompt: str = ""
    temperature: float = 0
    translates: bool = False  # into English
    cancelled: Event | None = None


class Transcriber(LoadedModel):
    """Takes LLM's options. Any thread may call it."""

    def __init__(self, model: str, **options: Any) -> None:
        from transformers import WhisperFeatureExtractor
        from transformers.models.whisper.tokenization_whisper import LANGUAGES

        for_load = load_arguments(options, ("tokenizer", "subfolder", "task"), f"{model} transcribes speech")
        source = model_source(model, checked := Options(**options))
        config = source.read_config(dict(checked.config_overrides or {}))
        self._tokenizer, self.max_context = read_tokenizer(source, config, checked), config.max_target_positions
        with explained(f"The preprocessor_config.json of {model} cannot be read"):
            self._extractor = source.whole.from_pretrained(WhisperFeatureExtractor)
        self._model = load(source.name, model_class="WhisperForConditionalGeneration", **for_load)
        with ExitStack() as on_failure:
            on_failure.callback(self.close)
            self._settings = settings = self._model.generation_config
            if self._tokenizer is None or getattr(settings, "no_timestamps_token_id", None) is None:
                raise ShardwiseError(f"{model} needs Whisper's tokenizer, and its generation_config.json.")
            self.is_multilingual = bool(getattr(settings, "is_multilingual", hasattr(settings, "lang_to_id")))
            tokens = settings.lang_to_id if self.is_multilingual else {"<|en|>": 0}
            self._language_ids = {name.strip("<|>"): token for name, token in tokens.items()}
            self.languages = {code: LANGUAGES.get(code, code) for code in self._language_ids}  # their English names
            on_failure.pop_all()

    def language_code(self, given: str) -> str | None:
        """From a code, a locale such as en-US, or a name. None if the model lacks it."""
        plain = given.lower().strip("<|>").replace("_", "-").partition("-")[0]
        return next((code for code, name in self.languages.items() if plain in (code, name)), None)

    def transcribe(self, job: Job) -> Iterator[list[Segment]]:
        """Each step runs one window, so that several jobs can take turns."""
        from shardwise.frontend.speech.audio import Samples

        rate, size = self._extractor.sampling_rate, self._extractor.n_samples
        samples, position, prompt = Samples(job.audio, rate), 0, self._prompt_ids(job.prompt)
        generator = np.random.default_rng(None if job.temperature else 0)
        stated = getattr(self._settings, "language", None) if self.is_multilingual else "en"  # a fine-tune's own
        job.language = job.language or (stated and self.language_code(stated))
        while len(ahead := samples.peek(size + 1)):
            window, segments, used = ahead[:size], list[Segment](), float(size)
            if np.abs(window).max() > _SILENT:
                segments, seconds = self._window(job, window, position / rate, len(ahead) <= size, prompt, generator)
                used = seconds * rate
            samples.skip(step := max(round(used), rate))
            position += step
            yield segments

    def _window(
        self, job: Job, window: Array, offset: float, is_last: bool, prompt: Any, generator: np.random.Generator
    ) -> tuple[list[Segment], float]:
        """With the seconds that they account for."""
        import torch

        features = self._extractor(window, sampling_rate=self._extractor.sampling_rate, return_tensors="pt")
        encoded = self._model.model.encoder(features.input_features.to(self._model.dtype))
        start = torch.tensor([[self._settings.decoder_start_token_id]])
        first = self._model(encoder_outputs=encoded, decoder_input_ids=start, use_cache=False).logits[0, 0]
        logprobs = log_softmax(first.float().numpy())
        no_speech = float(np.exp(logprobs[self._settings.no_timestamps_token_id - 1]))
        language = job.language or max(self._language_ids, key=lambda code: logprobs[self._language_ids[code]])
        length = len(window) / self._extractor.sampling_rate
        for temperature in [job.temperature] if job.temperature else _TEMPERATURES:
            sampler = Sampler(temperature, generator, job.cancelled)
            self._generate(encoded, language, job.translates, prompt, sampler)
            text, logprob = self._text(sampler.tokens).encode(), float(np.mean(sampler.logprobs))
            compression = len(text) / len(zlib.compress(text))
            if no_speech > _MOST_NO_SPEECH and logprob < _LEAST_LOGPROB:
                return [], length
            if compression <= _MOST_COMPRESSION and logprob >= _LEAST_LOGPROB:
                break
        job.language, has_ended = language, sampler.tokens[-1] == self._tokenizer.eos_token_id
        spans = split_at_timestamps(
            sampler.tokens[: -1 if has_ended else None], self._settings.no_timestamps_token_id + 1
        )
        used = length
        if len(spans) > 1 and spans[-1].end is None and not (is_last and has_ended):  # the next window has all of it
            spans.pop()
            used = (spans[-1].end or 0) * _TIMESTAMP_SECONDS

        def time(timestamp: int | None) -> float:
            return round(offset + (length if timestamp is None else min(timestamp * _TIMESTAMP_SECONDS, length)), 2)

        quality = temperature, logprob, compression, no_speech
        segments = [
            Segment(
                round(100 * offset), time(each.start), time(each.end), self._text(each.tokens), each.tokens, *quality
            )
            for each in spans
        ]
        return [each for each in segments if each.text.strip()], used

    def _generate(self, encoded: Any, language: str, translates: bool, prompt: Any, sampler: Sampler) -> None:
        from transformers import LogitsProcessorList

        task = {"language": f"<|{language}|>", "task": "translate" if translates else "transcribe"}
        self._model.generate(
            encoder_outputs=encoded,
            prompt_ids=prompt,
            return_timestamps=True,
            force_unique_generate_call=True,
            num_beams=1,
            logits_processor=LogitsProcessorList([sampler]),
            **(task if self.is_multilingual else {}),
        )

    def _prompt_ids(self, prompt: str) -> Any:
        """As with OpenAI, only its end counts: half of the decoder's context."""
        import torch

        if not prompt.strip():
            return None
        with explained("prompt is not text that the tokenizer can read", InvalidArgument):
            ids = self._tokenizer.encode(f" {prompt.strip()[-8192:]}", add_special_tokens=False, verbose=False)
        words = [each for each in ids if each < self._tokenizer.eos_token_id][1 - self.max_context // 2 :]
        return torch.tensor([self._tokenizer.convert_tokens_to_ids("<|startofprev|>"), *words])

    def _text(self, tokens: list[int]) -> str:
        """Whisper's special tokens and timestamps all come after the end of text."""
        words = [each for each in tokens if each < self._tokenizer.eos_token_id]
        return str(self._tokenizer.decode(words, clean_up_tokenization_spaces=False))
