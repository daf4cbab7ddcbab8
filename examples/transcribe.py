"""Transcribe a 16-bit WAV file of any length with an 8-bit Whisper.

python examples/transcribe.py speech.wav
"""

import sys
import wave

import numpy as np
import torch
from transformers import pipeline

from xpu_llm import explain, optimize_model


def read_wav(path, rate):
    """One channel, at `rate` samples a second."""
    with wave.open(path) as file:
        if file.getsampwidth() != 2:
            sys.exit(f"{path} has {8 * file.getsampwidth()}-bit samples. Save it with 16 bits.")
        samples = np.frombuffer(file.readframes(file.getnframes()), np.int16) / 32768
        mono = samples.reshape(-1, file.getnchannels()).mean(1)
        length = len(mono) * rate // file.getframerate()
    # Resampling through the spectrum drops the frequencies that would alias.
    return np.fft.irfft(np.fft.rfft(mono, norm="forward"), length, norm="forward")


if len(sys.argv) != 2:
    sys.exit(__doc__)
device = "xpu" if torch.xpu.is_available() else "cpu"
transcriber = pipeline("automatic-speech-recognition", "openai/whisper-tiny", device=device)
optimize_model(transcriber.model, low_bit="sym_int8")
print(explain(transcriber.model), end="\n\n")

speech = read_wav(sys.argv[1], transcriber.feature_extractor.sampling_rate)
# Whisper needs timestamps to go past 30 seconds.
print(transcriber(speech, return_timestamps=True)["text"].strip())
