"""Decoding an audio file a little at a time, since a few megabytes may hold hours."""

import io
from collections.abc import Iterator

import av
import numpy as np

from shardwise.errors import InvalidArgument
from shardwise.tensors.dtypes import Array

# FFmpeg also knows playlists, which would have it open other files and addresses.
_OPTIONS = {"format_whitelist": "aac,aiff,flac,matroska,mov,mp3,mpeg,ogg,wav", "protocol_whitelist": "none"}
_FORMATS = "flac, mp3, mp4, m4a, mpeg, ogg, wav, webm, aac or aiff"


class BadAudio(InvalidArgument):
    pass


def measure_seconds(data: bytes, most: float) -> float:
    """Decodes all of it, since a header may lack the length, and a fault should show before any model runs."""
    seconds = 0.0
    for frame in _frames(data):
        if (seconds := seconds + frame.samples / frame.sample_rate) > most:
            raise BadAudio(f"The audio is over the limit of {most:,.0f} seconds.")
    if not seconds:
        raise BadAudio("The file holds no sound.")
    return seconds


class Samples:
    """Mono float32 at `rate`, through a window that only moves forward."""

    def __init__(self, data: bytes, rate: int) -> None:
        self._chunks, self._held = _resampled(data, rate), np.zeros(0, np.float32)

    def peek(self, count: int) -> Array:
        parts, size = [self._held], len(self._held)
        while size < count and (chunk := next(self._chunks, None)) is not None:
            parts.append(chunk)
            size += len(chunk)
        self._held = np.concatenate(parts)
        return self._held[:count]

    def skip(self, count: int) -> None:
        self._held = self._held[count:]


def _resampled(data: bytes, rate: int) -> Iterator[Array]:
    """Through 16 bits, as Whisper's training data went, which also leaves no value that is not finite."""
    resampler, former = av.AudioResampler(), None

    def drain(frame: av.AudioFrame | None) -> Iterator[Array]:
        return (each.to_ndarray()[0].astype(np.float32) / 32768 for each in resampler.resample(frame))

    for frame in _frames(data):
        if (kind := (frame.format.name, frame.layout.name, frame.sample_rate)) != former:  # joined files may differ
            yield from drain(None)
            resampler, former = av.AudioResampler("s16", "mono", rate), kind
        yield from drain(frame)
    yield from drain(None)


def _frames(data: bytes) -> Iterator[av.AudioFrame]:
    try:
        with av.open(io.BytesIO(data), "r", container_options=_OPTIONS, metadata_errors="ignore") as container:
            if not container.streams.audio:
                raise BadAudio("The file has no audio track.")
            for frame in container.decode(container.streams.audio[0]):
                if frame.sample_rate < 1000:  # resampling would make gigabytes of one frame
                    raise BadAudio(f"The audio has {frame.sample_rate} samples a second, which is too few for speech.")
                yield frame
    except av.FFmpegError as error:
        raise BadAudio(f"The file is damaged, or is not {_FORMATS}: {error.strerror}.") from None
