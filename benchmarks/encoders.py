"""Times an embedder and Whisper beside stock float32, in alternating runs, and compares results.

python benchmarks/encoders.py                      # speaks with flite
python benchmarks/encoders.py --wav speech.wav     # 16 bits, 16 kHz, mono, up to 30 seconds
"""

import argparse
import copy
import re
import statistics
import subprocess
import tempfile
import time
import wave
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import torch
import transformers

from xpu_llm import explain, optimize_model

EMBEDDER, WHISPER = "sentence-transformers/all-MiniLM-L6-v2", "openai/whisper-tiny"
SENTENCES = [
    "The weather is nice today.",
    "We walked to the river in the morning, and watched the boats go by.",
    "My brother wanted to stay there all day, but we had to be home before dinner.",
    "On the way back, we stopped at the market to buy some bread, a little cheese and a bag of "
    "apples.",
    "It was a long walk.",
    "In the evening, we sat in the garden and talked about the things that we would do next "
    "summer.",
]


def compare(title, options, stock, ours, repeats=1):
    """Prints the median of the ratios, and returns both results."""
    clock, times = time.process_time if options.cpu_time else time.perf_counter, []
    for _ in range(options.runs):
        pair, results = [], []
        for work in (stock, ours):
            start = clock()
            for _ in range(repeats):
                result = work()
            pair.append((clock() - start) / repeats * 1000)
            results.append(result)
        times.append(pair)
    before, after = map(statistics.median, zip(*times, strict=True))
    ratio = statistics.median(a / b for a, b in times)
    print(f"{title:<44}{before:8.1f} ms {after:8.1f} ms {ratio:6.2f}x", end="  ")
    return results


def load(auto, name, options):
    stock = auto.from_pretrained(name, dtype=torch.float32).to(options.device)
    ours = optimize_model(copy.deepcopy(stock), options.low_bit)
    assert explain(ours).fused, explain(ours)
    return stock, ours


def embed(model, inputs):
    return (model(**inputs)[0] * inputs["attention_mask"][..., None]).sum(1).cpu()


def time_embedder(options):
    models = load(transformers.AutoModel, EMBEDDER, options)
    tokenizer = transformers.AutoTokenizer.from_pretrained(EMBEDDER)
    works = {
        "a query": (SENTENCES[:1], 20),
        "a passage": ([" ".join(SENTENCES)], 4),
        "a padded batch": ((SENTENCES * 6)[:32], 1),
    }
    for title, (texts, repeats) in works.items():
        inputs = tokenizer(texts, padding=True, return_tensors="pt").to(options.device)
        title = f"MiniLM, {title}, {list(inputs.input_ids.shape)} tokens"
        pair = compare(title, options, *(partial(embed, m, inputs) for m in models), repeats)
        print(f"lowest cosine {torch.cosine_similarity(*pair).min():.5f}")

    # The head is new, which does not change the time.
    models = load(transformers.AutoModelForSequenceClassification, EMBEDDER, options)
    works = (lambda m=m: m(**inputs).logits.cpu() for m in models)
    before, after = compare("MiniLM as a reranker, that batch", options, *works)
    print(f"logits within {(before - after).abs().max():.4f}")


def read_speech(path):
    with tempfile.TemporaryDirectory() as folder:
        if path is None:
            path = Path(folder) / "speech.wav"
            subprocess.run(["flite", "-voice", "rms", "-t", " ".join(SENTENCES), "-o", path])
        with wave.open(str(path)) as file:
            assert file.getparams()[:3] == (1, 2, 16_000), "not 16 bits, 16 kHz and mono"
            return np.frombuffer(file.readframes(file.getnframes()), np.int16) / 32768


def time_whisper(options):
    models = load(transformers.AutoModelForSpeechSeq2Seq, WHISPER, options)
    extractor = transformers.AutoFeatureExtractor.from_pretrained(WHISPER)
    tokenizer = transformers.AutoTokenizer.from_pretrained(WHISPER)
    speech = read_speech(options.wav)
    features = extractor(speech, sampling_rate=16_000, return_tensors="pt").input_features
    features = features.to(options.device)

    def encode(model):
        return model.model.encoder(features)[0].flatten().cpu()

    pair = compare("Whisper, the encoder", options, *(partial(encode, m) for m in models))
    print(f"cosine {torch.cosine_similarity(*pair, dim=0):.5f}")
    for beams in options.beams:
        works = (partial(m.generate, features, language="en", num_beams=beams) for m in models)
        pair = compare(
            f"Whisper, {len(speech) / 16_000:.0f} s of speech, {beams} beams", options, *works
        )
        texts = [tokenizer.decode(each[0], skip_special_tokens=True) for each in pair]
        words = [re.findall(r"\w+", text.lower()) for text in texts]
        same = "text" if texts[0] == texts[1] else "words" if words[0] == words[1] else None
        print(f"the same {same}" if same else f"other words: {texts}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", choices=["embedder", "whisper"])
    parser.add_argument("--wav", type=Path)
    parser.add_argument("--low-bit", default="sym_int8")
    parser.add_argument("--beams", type=int, nargs="*", default=[1, 4])
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--threads", type=int, default=psutil.cpu_count(logical=False))
    parser.add_argument("--device", default="cpu", help="cpu, xpu or xpu:N")
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine, on 1 thread")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    transformers.logging.set_verbosity_error()
    print(f"{'':<44}{'stock':>11} {options.low_bit:>11}")
    with torch.inference_mode():
        if options.only != "whisper":
            time_embedder(options)
        if options.only != "embedder":
            time_whisper(options)


if __name__ == "__main__":
    main()
