"""How far low-bit models' predictions are from those of the float32 model.

python benchmarks/quality.py --text FILE FILE --formats auto 3.5 --llama-cpp model-Q2_K.gguf
"""

import argparse
import time
from functools import partial
from pathlib import Path

import gguf
import torch
import transformers
from transformers.pytorch_utils import Conv1D

import xpu_llm
from gguf_files import gguf_of
from xpu_llm.cli.scoring import logits_of, predictions, score
from xpu_llm.cli.text import read_text

WINDOW = 512
_MODIFIERS = {"self": {"calibration": "self"}, "mixed": {"mixed_precision": True}}


def ours(name, spec, kv_cache="normal"):
    """`spec` is a saved checkpoint, a number of bits, or a format with modifiers after a "+"."""
    auto, options = xpu_llm.AutoModelForCausalLM, {"dtype": torch.float32, "kv_cache": kv_cache}
    if spec and Path(spec).is_dir():
        model = auto.load_low_bit(spec, **options)
    else:
        low_bit, *modifiers = spec.split("+") if spec else [None]
        low_bit = float(low_bit) if low_bit and low_bit[0].isdigit() else low_bit
        for modifier in modifiers:
            if modifier not in _MODIFIERS:
                raise SystemExit(f"{spec}: a format takes only +{' and +'.join(_MODIFIERS)}.")
            options |= _MODIFIERS[modifier]
        model = auto.from_pretrained(name, load_in_low_bit=low_bit, **options)
    return logits_of(model), xpu_llm.explain(model).weight_bytes


def plainly_rounded(name):
    """Q4_0's rounding, for any architecture. The embedding and the head stay float32."""
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    kind, size = gguf.GGMLQuantizationType.Q4_0, xpu_llm.explain(model).weight_bytes
    for module in model.base_model.modules():
        if isinstance(module, torch.nn.Linear | Conv1D):
            rows = module.weight.T if isinstance(module, Conv1D) else module.weight
            packed = gguf.quantize(rows.contiguous().numpy(force=True), kind)
            rows.copy_(torch.from_numpy(gguf.dequantize(packed, kind)))
            size -= rows.nbytes - packed.nbytes
    return logits_of(model), size


def llama_cpp(name, kind):
    from llama_cpp import Llama

    path = Path(kind) if kind.endswith(".gguf") else gguf_of(name, kind)
    sizes = {"n_ctx": WINDOW, "n_batch": WINDOW, "n_threads": torch.get_num_threads()}
    model = Llama(str(path), logits_all=True, verbose=False, **sizes)

    def logits(ids):
        model.reset()
        model.eval(ids.tolist())
        return torch.tensor(model.scores[: len(ids)])

    return logits, path.stat().st_size


def plot(points, picture):
    import matplotlib.pyplot as plt

    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "xpu_llm"}
    texts = list(dict.fromkeys(text for text, *_ in points))
    shape = {"figsize": (4.5 * len(texts), 3.6), "layout": "constrained", "squeeze": False}
    figure, (panels,) = plt.subplots(1, len(texts), sharey=True, **shape)
    for text, axes in zip(texts, panels, strict=True):
        lines = {}
        for _, title, bits, divergence in (each for each in points if each[0] == text):
            is_peer = title.startswith("llama.cpp")
            is_calibrated = title[0].isdigit() or "+self" in title
            kind = "llama.cpp" if is_peer else "xpu_llm" + ", calibrated" * is_calibrated
            lines.setdefault(kind, []).append((bits, divergence))
            label = title.removeprefix("llama.cpp ")
            axes.annotate(label, (bits, divergence), (4, 4), textcoords="offset points", size=7)
        for kind, line in lines.items():
            axes.plot(
                *zip(*sorted(line), strict=True), "o-" if kind != "xpu_llm" else "o", label=kind
            )
        axes.set(title=text, xlabel="bits a weight", yscale="log")
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel("KL divergence from float32")
    panels[0].legend()
    figure.savefig(picture, metadata={"Date": None})


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--text", type=Path, required=True, nargs="+", help="text files")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument(
        "--formats",
        nargs="*",
        default=["auto", "sym_int8"],
        help="formats, with +self to calibrate or +mixed for mixed precision, bits, or folders",
    )
    parser.add_argument("--kv-cache", default="normal", help="for each of --formats")
    parser.add_argument("--caches", nargs="*", default=[], help="caches, with float32 weights")
    parser.add_argument("--llama-cpp", nargs="*", default=[], help="its files, or such as Q4_K_M")
    parser.add_argument("--plain", action="store_true", help="add plain rounding to 4 bits")
    parser.add_argument("--plot", type=Path, help="draw KL divergence against bits there")
    parser.add_argument("--tokens", type=int, default=2048)
    options = parser.parse_args()
    transformers.logging.disable_progress_bar()

    name, tokenizer = options.model, transformers.AutoTokenizer.from_pretrained(options.model)
    texts = {}
    for path in options.text:
        ids = tokenizer(read_text(path), verbose=False).input_ids
        if len(ids) < options.tokens:
            parser.error(f"{path} has only {len(ids)} tokens. Lower --tokens.")
        texts[path.stem] = torch.tensor(ids[: options.tokens]).split(WINDOW)
    stock = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    exact = {text: list(predictions(logits_of(stock), each)) for text, each in texts.items()}
    weights, points = stock.num_parameters(), []
    del stock

    def report(title, logits, size, seconds):
        for text, windows in texts.items():
            found, bits = (
                score(windows, predictions(logits, windows), exact[text]),
                8 * size / weights,
            )
            cells = (
                f"{found.kl_divergence:.4f} | {found.same_top_token:.1%} | {found.perplexity:.2f}"
            )
            print(f"| {title} | {text} | {bits:.2f} | {cells} | {seconds:.0f} |", flush=True)
            points.append((text, title, bits, found.kl_divergence))

    print("| Format | Text | Bits | KL divergence | Same top token | Perplexity | Loading, s |")
    print("|---|---|--:|--:|--:|--:|--:|")
    loaders = {
        Path(each).name: partial(ours, name, each, options.kv_cache) for each in options.formats
    }
    loaders |= {f"{kind} cache": partial(ours, name, None, kind) for kind in options.caches}
    loaders |= {
        f"llama.cpp {Path(each).stem.rpartition('-')[2]}": partial(llama_cpp, name, each)
        for each in options.llama_cpp
    }
    loaders |= {"plain rounding": partial(plainly_rounded, name)} if options.plain else {}
    for title, load in loaders.items():
        start = time.perf_counter()
        report(title, *load(), time.perf_counter() - start)
    if options.plot:
        plot(points, options.plot)


if __name__ == "__main__":
    main()
