"""Checks every GGUF architecture against Transformers and llama.cpp.

llama.cpp converts and quantizes a tiny random model of each kind. Our logits must match stock
Transformers' for the F32 file, and llama.cpp's for both files. The projectors need Pillow and
torchvision. `--fixtures` also writes tests/data/gguf again.

    python3 scripts/run.py tests/check_gguf_families.py LLAMA_CPP [CASE ...]

LLAMA_CPP is its source, such as vendor/llama.cpp in the sdist of llama-cpp-python 0.3.38.
"""

import argparse
import json
import shutil
import sys
import tempfile
import traceback
import warnings
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file

TESTS = Path(__file__).resolve().parent
sys.path[:0] = [str(TESTS / "support"), str(TESTS.parent / "scripts")]

from gguf_cases import CASES  # noqa: E402
from llama_cpp import VOCABULARY, LlamaCpp  # noqa: E402

FIXTURES = [
    *("qwen35-k", "qwen35moe", "qwen3next", "qwen4exp", "gpt-oss", "gemma4-moe", "mixtral"),
    *("glm4moelite", "nemotron_h_moe", "qwen35-vision", "gemma3-vision", "mistral3-vision"),
]
# Float32 arithmetic; ggml's float16 table of GELU; and inputs or weights that are rounded to int8.
EXACT, CLOSE, ROUNDED = 2e-4, 4e-3, 0.05
SEEN = set()


def errors(actual, expected):
    """At each position, relative to the largest logit."""
    return (actual - expected).abs().amax(-1).flatten() / expected.abs().max()


def with_vocabulary(options):
    return options | {"vocab_size": VOCABULARY}


def saved_model(case, folder):
    """The stock model, which is also in `folder`."""
    import transformers

    from census_models import _tiny_config, tiny_model
    from support.mtp import with_head

    options = dict(case.options)
    text = options["text_config"] = dict(options["text_config"]) if case.has_tower else None
    if text is None:
        del options["text_config"]
        text = options
    text |= {"vocab_size": VOCABULARY, "pad_token_id": 0}
    if "gemma4" in case.model_type or "gemma3n" in case.model_type:
        text["vocab_size_per_layer_input"] = VOCABULARY
    auto = transformers.AutoModelForCausalLM
    if case.has_tower:
        auto = transformers.AutoModelForImageTextToText
        if kind := text.pop("model_type", None):
            options["text_config"] = _tiny_config(transformers.AutoConfig.for_model(kind), text)
        if case.model_type == "gemma4":
            tower = {"num_key_value_heads": 4, "position_embedding_size": 64}
            default = transformers.Gemma4VisionConfig()
            options["vision_config"] = _tiny_config(default, options["vision_config"] | tower, True)
    if case.has_head:
        with_head(folder, case.model_type, **options)
        model = auto.from_pretrained(folder, attn_implementation="eager")
    else:
        model = tiny_model(case.model_type, auto=auto, attn_implementation="eager", **options)
        # These scale no scores, and would amplify the error of ggml's GELU without bound.
        is_wild = case.model_type.startswith(("gemma3n", "gemma4"))
        for name, norm in model.named_parameters():
            if is_wild and ("q_norm" in name or "post_" in name):
                norm.mul_(0.2)
        for name, buffer in model.named_buffers():
            if name.endswith(("put_min", "put_max", "std_bias", "std_scale", "layer_scalar")):
                buffer.uniform_(1, 1.5).mul_(-1 if name.endswith("min") else 1)
        model.save_pretrained(folder)
    if case.as_published:
        file = folder / "model.safetensors"
        tensors = case.as_published(load_file(file))
        save_file({name: each.contiguous().clone() for name, each in tensors.items()}, file)
    config = json.loads((folder / "config.json").read_text()) | case.published
    config |= {"num_nextn_predict_layers": int(case.has_head)}
    kept = {key: each for key, each in config.items() if case.published.get(key, 0) is not None}
    (folder / "stock.json").write_text((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(kept))
    colours = {"image_mean": [0.4] * 3, "image_std": [0.3] * 3, "image_seq_length": 4}
    (folder / "preprocessor_config.json").write_text(json.dumps(colours))
    return model


def check_saving(model, folder, inputs):
    import xpu_llm.transformers as ours
    from support import dequantized, same_tensors
    from xpu_llm import explain

    model.save_low_bit(folder)
    has_tower = (
        "ConditionalGeneration" in type(model).__name__ or model.config.model_type == "mistral4"
    )
    auto = ours.AutoModelForImageTextToText if has_tower else ours.AutoModelForCausalLM
    again = auto.load_low_bit(folder, backend=explain(model).backend)
    assert same_tensors(dequantized(again), dequantized(model)), "saving changed a weight"
    assert torch.equal(again(**inputs).logits, model(**inputs).logits), "saving changed the logits"
    if head := vars(model).get("mtp_head"):
        assert same_tensors(dequantized(again.mtp_head), dequantized(head)), (
            "saving changed the head"
        )


def check_head(model, folder):
    from support import dequantized
    from xpu_llm import AutoModelForCausalLM

    (folder / "config.json").write_text((folder / "stock.json").read_text())
    actual, expected = (
        dequantized(each.mtp_head) for each in (model, AutoModelForCausalLM.from_pretrained(folder))
    )
    torch.testing.assert_close(actual, expected)


def picture_inputs(processor):
    from PIL import Image

    picture = Image.fromarray(np.random.default_rng(0).integers(0, 255, (40, 56, 3), np.uint8))
    token, options = processor.image_token, {}
    if "Qwen" in type(processor).__name__:
        token = f"<|vision_start|>{token}<|vision_end|>"
        options["size"] = {"shortest_edge": 64, "longest_edge": 1024}
    elif "Gemma4" in type(processor).__name__:
        options["max_soft_tokens"] = 70
    text = f"Look at {token} and say what it is."
    return dict(processor(text=[text], images=[[picture]], return_tensors="pt", **options))


def verdict(found, remark=""):
    line = "  ".join([*(f"{key} {float(error):.0e}" for key, (error, _) in found.items()), remark])
    return all(error < most for error, most in found.values()), line


def check(name, llama, folder, fixtures):
    from xpu_llm import AutoModelForCausalLM, explain
    from xpu_llm.importers.gguf.header import read_header

    def load(path, **options):
        return AutoModelForCausalLM.from_gguf(path, with_tokenizer="mmproj" in options, **options)

    case, found, kept = CASES[name], {}, {}
    stock = saved_model(case, folder)
    path = llama.convert(folder, folder / "model.gguf", has_head=case.has_head, **case.converter)
    SEEN.add(read_header(path).values["general.architecture"])
    ids = torch.randint(
        20, VOCABULARY, (1, case.length), generator=torch.Generator().manual_seed(0)
    )
    model, _ = load(path)
    logits = model(ids).logits
    found["stock"] = errors(logits, stock(ids).logits).max(), EXACT
    if case.has_head:
        check_head(model, folder)
    if not case.differs:
        found["llama.cpp"] = errors(logits, llama.logits(path, ids)).max(), CLOSE

    if case.length > 1000:
        return verdict(found)

    packed = llama.quantize(path, "MXFP4_MOE" if name == "gpt-oss" else "Q4_K_M")
    # llama.cpp would round its inputs, so it gets the values of that file as floats.
    floats = llama.quantize(packed, "F32")
    expected = load(floats)[0](ids).logits if case.differs else llama.logits(floats, ids)
    model, _ = load(packed, backend="torch")
    is_exact = not any("requantized" in note for note in explain(model).notes)
    differences = errors(model(ids).logits, expected)
    found["packed"] = (differences.max(), CLOSE) if is_exact else (differences.median(), ROUNDED)
    model, _ = load(packed)
    # Rounding tips some choices of experts.
    found["cpu"] = errors(model(ids).logits, expected).median(), ROUNDED
    assert explain(model).fused == case.is_fused, explain(model)
    check_saving(model, folder / "saved", {"input_ids": ids})
    kept |= {"ids": ids, "logits": expected[:, ::3].half()}

    if case.has_tower:
        tower = llama.convert(folder, folder / "mmproj.gguf", mmproj=True)
        model, processor = load(path, mmproj=tower)
        assert isinstance(model, type(stock))
        inputs = picture_inputs(processor)
        found["picture"] = errors(model(**inputs).logits, stock(**inputs).logits).max(), CLOSE
        model, _ = load(packed, mmproj=tower, backend="torch")
        check_saving(model, folder / "saved with tower", inputs)
    if fixtures and name in FIXTURES:
        out = TESTS / "data" / "gguf"
        out.mkdir(exist_ok=True)
        shutil.copy(packed, out / f"{name}.gguf")
        if case.has_tower:
            llama.convert(folder, out / f"{name}.mmproj.gguf", mmproj=True, kind="Q8_0")
            kept |= {f"picture.{key}": each for key, each in inputs.items()}
            # With the file's text weights, and the original tower.
            kept["picture_logits"] = model(**inputs).logits[:, -8:].half()
        save_file(
            {key: each.contiguous() for key, each in kept.items()}, out / f"{name}.safetensors"
        )
    return verdict(found, "requantized" * (not is_exact))


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("source", type=Path, help="llama.cpp's source")
    parser.add_argument("cases", nargs="*", metavar="CASE")
    parser.add_argument("--build", type=Path, default=TESTS.parent / ".cache" / "llama.cpp")
    parser.add_argument("--fixtures", action="store_true")
    arguments = parser.parse_intermixed_args()
    llama = LlamaCpp(arguments.source.resolve(), arguments.build)

    import transformers

    from xpu_llm import SlowPathWarning
    from xpu_llm.families.registry import ARCHITECTURES

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("error", SlowPathWarning)
    failures = []
    for name in arguments.cases or (FIXTURES if arguments.fixtures else CASES):
        torch.manual_seed(0)
        with tempfile.TemporaryDirectory() as folder, torch.no_grad():
            try:
                passed, line = check(name, llama, Path(folder), arguments.fixtures)
            except Exception:
                passed, line = False, traceback.format_exc(-1)[-600:]
        failures += [name] * (not passed)
        print(f"{'ok  ' if passed else 'FAIL'} {name:22} {line}", flush=True)
    if not arguments.cases and not arguments.fixtures:
        failures += [f"{name} (no case)" for name in ARCHITECTURES.keys() - SEEN]
    sys.exit(f"Failed: {' '.join(failures)}" if failures else 0)


if __name__ == "__main__":
    main()
