"""Checks, decodes and encodes sounds, through libsndfile."""

import io

import numpy as np
import soundfile
import soxr
from numpy.typing import NDArray

from regraft.core.errors import summarize
from regraft.core.media import Media
from regraft.data.cells import BadRow

MAX_SECONDS, MAX_BYTES = 4 * 3600, 1 << 30
FORMATS = ("WAV", "FLAC", "OGG", "MP3")
BLOCK_FRAMES = 1 << 18


def open_audio(media: Media, sample_rate: int) -> NDArray[np.float32]:
    """Decode a sound as mono at this rate. It is resampled in blocks, so the original is never held whole."""
    with soundfile.SoundFile(io.BytesIO(media.read_bytes())) as file:
        resampler, blocks = soxr.ResampleStream(file.samplerate, sample_rate, 1), []
        while len(block := file.read(BLOCK_FRAMES, "float32", always_2d=True)):
            mono = block.mean(1)
            blocks.append(mono if file.samplerate == sample_rate else resampler.resample_chunk(mono))
        blocks.append(resampler.resample_chunk(np.empty(0, np.float32), last=True))
    samples, length = np.concatenate(blocks), resampled_length(media, sample_rate)
    return np.pad(samples[:length], (0, max(length - len(samples), 0)))


def resampled_length(media: Media, sample_rate: int) -> int:
    return max(round(media.seconds * sample_rate), 1)


def checked_shape(content: bytes, title: str) -> tuple[int, int]:
    """A sound's count of frames, and their rate. An empty, damaged or overlong one is a bad row."""
    try:
        file = soundfile.SoundFile(io.BytesIO(content))
    except soundfile.SoundFileError:
        raise BadRow(f"{title} is not a sound in one of the formats {', '.join(FORMATS)}") from None
    with file:
        frames, max_frames = 0, MAX_SECONDS * file.samplerate
        if file.frames > max_frames and file.format != "OGG":  # An Ogg file that was cut short claims no end.
            raise BadRow(f"{title} is over the limit of {MAX_SECONDS // 3600} hours")
        try:
            while frames <= max_frames and len(block := file.read(BLOCK_FRAMES, "float32")):
                frames += len(block)
                if not np.isfinite(block).all():
                    raise BadRow(f"{title} has samples that are not finite")
        except soundfile.SoundFileError as error:
            raise BadRow(f"{title} cannot be read as a sound: {summarize(error)}") from None
        if not 0 < frames <= max_frames:
            raise BadRow(f"{title} is over the limit of {MAX_SECONDS // 3600} hours" if frames else f"{title} is empty")
        return frames, file.samplerate


def encode_samples(array: object, sample_rate: object, title: str) -> bytes:
    """Encode samples without loss. Any channels may come first or last."""
    try:
        samples = np.asarray(array)
        if samples.dtype.kind == "i":  # A list of whole numbers has lost its type, which is nearly always 16 bits.
            is_16_bits = samples.itemsize == 8 and np.abs(samples).max() <= 1 << 15
            samples = samples / (1 << (15 if is_16_bits else min(8 * samples.itemsize, 32) - 1))
        elif samples.dtype.kind != "f":
            raise ValueError(f"its samples are of the type {samples.dtype}")
        samples = samples.T if samples.ndim == 2 and len(samples) < samples.shape[1] else samples
        # Not WAV's float format, whose header holds the time at which it was written.
        soundfile.write(buffer := io.BytesIO(), samples.astype(np.float32), int(str(sample_rate)), "FLOAT", format="AU")
    except (ValueError, TypeError, soundfile.SoundFileError) as error:
        raise BadRow(f"{title} cannot be read as a sound: {summarize(error)}") from None
    return buffer.getvalue()
