"""llama.cpp's own converter, quantizer and logits, from its source."""

import json
import logging
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from tokenizers.pre_tokenizers import ByteLevel

VOCABULARY = 288
_SPECIAL = [
    *(
        "<pad>",
        "<s>",
        "</s>",
        "<|image_pad|>",
        "<|video_pad|>",
        "<|vision_start|>",
        "<|vision_end|>",
    ),
    *(
        "[IMG]",
        "[IMG_BREAK]",
        "[IMG_END]",
        "<image_soft_token>",
        "<start_of_image>",
        "<end_of_image>",
    ),
    *("<|image|>", "<|image>", "<image|>", "<|video|>", "<|audio|>", "<|audio>", "<audio|>"),
]
_WORDS = [*_SPECIAL, *sorted(ByteLevel.alphabet()), "hi"]
TOKENS = _WORDS + [f"[PAD{index}]" for index in range(len(_WORDS), VOCABULARY)]
_OFF = "NATIVE AVX AVX2 FMA F16C BMI2 SSE42 OPENMP LLAMAFILE CPU_REPACK CCACHE"


def _run(*command):
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise RuntimeError(f"{Path(command[0]).name} failed: {done.stderr[-600:]}")


def _build(source, folder):
    """Without optimization it takes three minutes, and tiny models need none."""
    options = [f"-DGGML_{name}=OFF" for name in _OFF.split()]
    options += [
        f"-DLLAMA_BUILD_{x}=OFF" for x in ["COMMON", "TESTS", "TOOLS", "EXAMPLES", "SERVER", "APP"]
    ]
    _run("cmake", "-S", source, "-B", folder, "-DCMAKE_BUILD_TYPE=None", *options)
    _run("cmake", "--build", folder, "--target", "llama", "-j", 2)


def _file_type(kind):
    import gguf

    return gguf.LlamaFileType["ALL_F32" if kind == "F32" else f"MOSTLY_{kind}"]


class LlamaCpp:
    def __init__(self, source, build):
        """`build` is a folder for its libraries. This has to come before any `import gguf`."""
        assert "gguf" not in sys.modules
        sys.dont_write_bytecode = True
        sys.path[:0] = [str(source / "gguf-py"), str(source)]
        logging.getLogger("hf-to-gguf").setLevel(logging.ERROR)
        logging.getLogger("gguf").setLevel(logging.ERROR)
        libraries, self.program = build.resolve() / "bin", build / "llama_logits"
        if not (libraries / "libllama.so").exists():
            _build(source, build)
        if not self.program.exists():
            code = Path(__file__).parent / "native" / "llama_logits.cpp"
            headers = f"-I{source}/include", f"-I{source}/ggml/include"
            linking = f"-L{libraries}", f"-Wl,-rpath,{libraries}", "-lllama"
            _run("c++", "-w", code, *headers, *linking, "-o", self.program)

    def convert(self, folder, path, *, mmproj=False, kind="F32", splitting="gpt-2", **options):
        """Only the vocabulary is ours."""
        import conversion
        import gguf
        from conversion import base

        def set_vocab(converter):
            writer = converter.gguf_writer
            writer.add_tokenizer_model("gpt2")
            writer.add_tokenizer_pre(splitting)
            writer.add_token_list(TOKENS)
            writer.add_token_types([3 if each in _SPECIAL else 1 for each in TOKENS])
            writer.add_token_merges(["h i"])
            writer.add_pad_token_id(0)
            writer.add_bos_token_id(1)
            writer.add_eos_token_id(2)

        added = [{"id": index, "content": text} for index, text in enumerate(_SPECIAL)]
        words = {"model": {"vocab": TOKENS[len(added) :]}, "added_tokens": added}
        (folder / "tokenizer.json").write_text(json.dumps(words))
        (folder / "tokenizer_config.json").write_text("{}")
        config = json.loads((folder / "config.json").read_text())
        part = base.ModelType.MMPROJ if mmproj else base.ModelType.TEXT
        chosen = conversion.get_model_class(
            base.get_model_architecture(config, part), mmproj=mmproj
        )
        # Its classes keep state, so each conversion gets one of its own.
        chosen = type(chosen.__name__, (chosen,), {"model_arch": chosen.model_arch})
        chosen.no_mtp = not options.pop("has_head", False)
        # An architecture changes this table for all that follow.
        with torch.inference_mode(), patch.dict(gguf.TensorNameMap.block_mappings_cfg):
            converter = chosen(
                folder, _file_type(kind), path, hparams=config, eager=True, **options
            )
            converter = getattr(converter, "impl", converter)
            converter.set_vocab = lambda: set_vocab(converter)
            converter.write()
        return path

    def quantize(self, path, kind):
        out = path.with_name(f"{path.stem}-{kind}.gguf")
        _run(self.program, "--quantize", path, out, int(_file_type(kind)))
        return out

    def logits(self, path, ids):
        out = path.with_suffix(".logits")
        _run(self.program, path, out, *ids.flatten().tolist())
        return torch.from_numpy(np.fromfile(out, np.float32)).view(*ids.shape, -1)
