"""speech.ogg has ten sentences in about 40 seconds, synthesized with Piper's voice ljspeech."""

import io
import itertools
import os
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import av
import numpy as np
import openai
import pytest
import requests
from transformers import AutoProcessor, WhisperForConditionalGeneration

from shardwise.frontend.speech.audio import BadAudio, Samples, measure_seconds
from shardwise.frontend.speech.decoding import split_at_timestamps
from support.processes import eventually
from support.serving import KEY, serving

WHISPER = "openai/whisper-tiny"
SPEECH = Path(__file__).with_name("speech.ogg").read_bytes()
KEYWORDS = ["weather", "market", "football", "london", "window", "history", "garden", "coffee", "museum", "listening"]
CODECS = {"wav": "pcm_s16le", "flac": "flac", "mp3": "libmp3lame", "ipod": "aac", "webm": "libopus", "mpeg": "mp2"}


def samples(seconds):
    return Samples(SPEECH, 16000).peek(int(16000 * seconds))


def encoded(values, kind="wav", rate=16000, layout="mono"):
    with av.open(file := io.BytesIO(), "w", format=kind) as container:
        stream = container.add_stream(CODECS[kind], rate=rate, layout=layout)
        frame = av.AudioFrame.from_ndarray(values[None].copy(), format="flt", layout="mono")
        frame.sample_rate = 16000
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()


@pytest.fixture(scope="module")
def whisper():
    with serving(WHISPER, "--tp", "1") as server:
        yield server


def transcribe(server, audio, **options):
    return server.client.audio.transcriptions.create(model="m", file=("audio", audio), timeout=300, **options)


@pytest.mark.parametrize("kind", CODECS)
def test_each_format_is_read_at_any_rate(kind):
    original = samples(2)
    data = encoded(original, kind, 48000, "stereo")
    assert measure_seconds(data, 10) == pytest.approx(2, abs=0.1)
    read = Samples(data, 16000).peek(10**6)
    likeness = np.correlate(read, original[8000:16000]).argmax()  # some codecs add a delay
    assert np.corrcoef(read[likeness : likeness + 8000], original[8000:16000])[0, 1] > 0.9


def test_audio_has_a_limit_and_a_playlist_opens_no_other_file(tmp_path, monkeypatch):
    with pytest.raises(BadAudio, match="limit of 5 seconds"):
        measure_seconds(SPEECH, 5)
    monkeypatch.chdir(tmp_path)
    Path("own.wav").write_bytes(encoded(samples(1)))
    with pytest.raises(BadAudio, match="is not flac"):
        measure_seconds(b"ffconcat version 1.0\nfile own.wav\n", 5)


def test_tokens_are_split_at_their_timestamps():
    spans = split_at_timestamps([100, 1, 2, 105, 107, 3, 109, 109, 4], first_timestamp=100)
    assert spans == [(0, 5, [100, 1, 2, 105]), (7, 9, [107, 3, 109]), (9, None, [109, 4])]


@pytest.mark.slow
def test_long_audio_is_transcribed_whole_with_its_times(whisper):
    reply = transcribe(whisper, SPEECH, response_format="verbose_json")
    assert re.findall("|".join(KEYWORDS), reply.text.lower()) == KEYWORDS
    assert (reply.language, reply.duration) == ("english", pytest.approx(len(samples(99)) / 16000, abs=0.02))
    times = [time for each in reply.segments for time in (each.start, each.end)]
    assert times == sorted(times) and reply.duration - 2 < times[-1] <= reply.duration
    assert len({each.seek for each in reply.segments}) == 2


@pytest.mark.exhaustive
@pytest.mark.parametrize(("language", "prompt"), [(None, ""), ("en", "Hello, said Ada.")])
def test_the_text_is_that_of_transformers_on_two_ranks(language, prompt):
    processor, model = AutoProcessor.from_pretrained(WHISPER), WhisperForConditionalGeneration.from_pretrained(WHISPER)
    audio = encoded(samples(7.5))
    features = processor(Samples(audio, 16000).peek(10**6), sampling_rate=16000, return_tensors="pt").input_features
    prompt_ids = processor.get_prompt_ids(prompt, return_tensors="pt") if prompt else None
    ids = model.generate(features, return_timestamps=True, language=language, task="transcribe", prompt_ids=prompt_ids)
    with serving(WHISPER) as server:
        reply = transcribe(server, audio, language=language or openai.omit, prompt=prompt)
    assert reply.text == processor.decode(ids[0], skip_special_tokens=True).strip()


@pytest.mark.exhaustive
def test_every_format_of_reply_has_the_same_text(whisper):
    audio = encoded(samples(7.5), "mp3")
    whole = transcribe(whisper, audio, response_format="verbose_json", timestamp_granularities=["segment"])
    plain = transcribe(whisper, audio)
    assert (plain.text, plain.usage.seconds) == (whole.text, 8)
    assert transcribe(whisper, audio, response_format="text") == whole.text + "\n"
    first = whole.segments[0]
    cue = f"00:00:{first.start:06.3f} --> 00:00:{first.end:06.3f}"
    assert transcribe(whisper, audio, response_format="vtt").startswith(f"WEBVTT\n\n{cue}\n{first.text.strip()}\n\n")
    assert transcribe(whisper, audio, response_format="srt").startswith(f"1\n{cue.replace('.', ',')}\n")
    *deltas, done = transcribe(whisper, audio, stream=True)
    assert "".join(each.delta for each in deltas) == done.text == whole.text
    assert "weather" in whisper.client.audio.translations.create(model="m", file=("audio", audio)).text


@pytest.mark.slow
def test_silence_has_no_text(whisper):
    assert transcribe(whisper, encoded(np.zeros(16000 * 40, np.float32))).text == ""


@pytest.mark.exhaustive
def test_a_stream_that_waits_for_its_window_is_kept_alive(whisper):
    form = {"files": {"file": encoded(samples(3))}, "data": {"stream": "true"}, "headers": {"x-api-key": KEY}}
    os.kill(pid := whisper.rank_pids()[0], signal.SIGSTOP)
    try:
        with requests.post(f"{whisper.url}/v1/audio/transcriptions", **form, stream=True, timeout=20) as stream:
            assert next(stream.iter_lines()) == b": keep-alive"
    finally:
        os.kill(pid, signal.SIGCONT)


@pytest.mark.exhaustive
def test_a_short_file_overtakes_a_long_one_which_ends_when_its_client_leaves(whisper):
    long = transcribe(whisper, encoded(np.tile(samples(99), 20)), stream=True)
    with ThreadPoolExecutor(1) as thread:
        rest = thread.submit(lambda: list(itertools.islice(long, 3)))
        assert "weather" in transcribe(whisper, encoded(samples(3))).text
        rest.result()
    assert whisper.metric("sequences_admitted") > 20
    long.close()
    assert eventually(lambda: whisper.metric("sequences_admitted") == 0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("audio", "options", "named"),
    [
        (b"no audio", {}, "file"),
        (b"", {}, "file"),
        (SPEECH, {"language": "tlh"}, "language"),
        (SPEECH, {"temperature": 2}, "temperature"),
        (SPEECH, {"response_format": "diarized_json"}, "response_format"),
        (SPEECH, {"timestamp_granularities": ["word"]}, "timestamp_granularities"),
        (SPEECH, {"include": ["logprobs"]}, "include"),
        (SPEECH, {"stream": True, "response_format": "srt"}, "stream"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_bad_forms_name_the_field(whisper, audio, options, named):
    with pytest.raises(openai.BadRequestError) as caught:
        transcribe(whisper, audio, **options)
    assert caught.value.param.startswith(named)


@pytest.mark.slow
def test_the_route_has_the_guards_of_the_others(whisper):
    path, form = "/v1/audio/transcriptions", {"Content-Type": "multipart/form-data; boundary=b"}
    part = b'--b\r\nContent-Disposition: form-data; name="a[]"\r\n\r\n1\r\n'
    assert whisper.fetch(path, part, key="wrong", **form)[0] == 401
    assert whisper.fetch(path, b"", **form, **{"Content-Length": str(33 << 20)})[0] == 413
    assert "limit of 64 fields" in whisper.fetch(path, part * 65 + b"--b--\r\n", **form)[1]
    for body, headers in [(part, form), (b"nonsense", form), ({"file": "a"}, {})]:
        status, text = whisper.fetch(path, body, **headers)
        assert (status, "whole form" in text) == (400, True)
    assert whisper.fetch("/v1/embeddings", {"input": "a"})[0] == 400
