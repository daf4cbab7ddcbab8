"""Loads thousands of seeded corruptions of a checkpoint and of a GGUF file, under a memory cap.

python tests/check_corruptions.py [--count 2000]

Each must raise a Python error, or give a model that runs. Ours must then have the saved weights.
"""

import argparse
import faulthandler
import json
import random
import resource
import struct
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import torch
import transformers
from gguf import GGMLQuantizationType, GGUFReader

from support import dequantized, ids_of, same_tensors, tiny
from support.gguf_writer import converted
from xpu_llm import AutoModelForCausalLM, optimize_model

SPARE_MEMORY = 2 << 30
SECONDS = 60
ODD_SIZES = (0, 1, 31, 33, 255, 1 << 16, 1 << 24, (1 << 31) - 1, 1 << 32, 1 << 40, (1 << 63) - 1)


def other_size(draw, size):
    return draw.choice([size + 1, max(size - 1, 0), size * 2, size // 2, draw.choice(ODD_SIZES)])


def truncated(draw, data, header):
    return data[: draw.randrange(draw.choice([header, len(data)]))]


def flipped(draw, data, end):
    data = bytearray(data)
    for _ in range(draw.choice([1, 1, 2, 8])):
        data[draw.randrange(end)] ^= draw.choice([1 << draw.randrange(8), draw.randrange(1, 256)])
    return bytes(data)


def with_other_number(draw, values):
    """Change one whole number, at any depth."""

    def places(holder):
        for key, value in holder.items() if isinstance(holder, dict) else enumerate(holder):
            if isinstance(value, dict | list):
                yield from places(value)
            elif type(value) is int:
                yield holder, key

    found = list(places(values))
    outermost = [place for place in found if place[0] is values]
    holder, key = draw.choice(draw.choice([found, outermost or found]))
    holder[key] = other_size(draw, holder[key])
    return json.dumps(values).encode()


class Checkpoint:
    def __init__(self, folder):
        model = optimize_model(tiny(), {"*": "sym_int4", "v_proj": "nf4", "o_proj": "fp16"})
        model.save_low_bit(folder, max_shard_size="80KB")
        self.folder, self.weights = folder, dequantized(model)
        self.files = sorted(folder.iterdir()) + [folder / "config.json"] * 2

    def corrupt(self, draw, path, data):
        is_json = path.suffix == ".json"
        header = len(data) if is_json else 8 + struct.unpack_from("<Q", data)[0]
        kind = draw.choice(["truncated", "header", "header", "anywhere", "shape", "shape"])
        if kind == "truncated":
            return truncated(draw, data, header)
        if kind != "shape":
            return flipped(draw, data, header if kind == "header" else len(data))
        if is_json:
            return with_other_number(draw, json.loads(data))
        text = with_other_number(draw, json.loads(data[8:header]))
        return struct.pack("<Q", len(text)) + text + data[header:]

    def load(self):
        model = AutoModelForCausalLM.load_low_bit(self.folder)
        if not same_tensors(dequantized(model), self.weights):
            sys.exit("The weights changed, and there was no error.")
        return model


class Gguf:
    def __init__(self, folder):
        kinds = GGMLQuantizationType
        model = tiny(hidden_size=256, intermediate_size=256, num_attention_heads=4)
        contents = converted(model, kinds.Q4_0, attn_v=kinds.Q6_K, ffn_up=kinds.Q4_K)
        tokens = {"model": "llama", "tokens": [f"t{index}" for index in range(203)]}
        tokens |= {"scores": [0.0] * 203, "token_type": [1] * 203, "eos_token_id": 2}
        contents.update({f"tokenizer.ggml.{key}": value for key, value in tokens.items()})
        self.files = [contents.write(folder / "model.gguf")]
        reader = GGUFReader(self.files[0])
        self.header = int(reader.data_offset)
        # Where each whole number of the metadata and of the tensor table is.
        self.numbers = []
        for field in [*reader.fields.values(), *(tensor.field for tensor in reader.tensors)]:
            offset = field.offset
            for part in field.parts[:6]:
                if part.dtype.kind in "iu" and part.itemsize >= 4:
                    steps = range(offset, offset + part.nbytes, part.itemsize)
                    self.numbers += [(start, part.itemsize) for start in steps]
                offset += part.nbytes

    def corrupt(self, draw, path, data):
        kind = draw.choice(["truncated", "header", "header", "anywhere", "shape", "shape"])
        if kind == "truncated":
            return truncated(draw, data, self.header)
        if kind != "shape":
            return flipped(draw, data, self.header if kind == "header" else len(data))
        start, size = draw.choice(self.numbers)
        new = other_size(draw, int.from_bytes(data[start : start + size], "little"))
        return data[:start] + (new % 256**size).to_bytes(size, "little") + data[start + size :]

    def load(self):
        return AutoModelForCausalLM.from_gguf(self.files[0])[0]


def outcome_of(subject):
    try:
        subject.load()(ids_of(1, 3))
    except MemoryError:
        raise
    except Exception as error:
        if "allocate memory" in str(error):
            raise
        return type(error).__name__
    return "runs"


def check(kind, seeds):
    """How often each outcome came."""
    outcomes = Counter()
    with tempfile.TemporaryDirectory() as folder:
        subject = kind(Path(folder))
        assert outcome_of(subject) == "runs"
        for seed in seeds:
            draw = random.Random(seed)
            path = draw.choice(subject.files)
            data = path.read_bytes()
            # A new file each time, since an earlier model may still have the old one mapped.
            path.unlink()
            path.write_bytes(subject.corrupt(draw, path, data))
            faulthandler.dump_traceback_later(SECONDS, exit=True)
            try:
                outcomes[outcome_of(subject)] += 1
            except BaseException:
                print(f"{kind.__name__}, seed {seed}, in {path.name}:", file=sys.stderr)
                raise
            path.unlink()
            path.write_bytes(data)
    faulthandler.cancel_dump_traceback_later()
    return outcomes


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--count", type=int, default=2000, help="of each kind")
    seeds = range(parser.parse_args().count)
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    torch.set_grad_enabled(False)
    faulthandler.enable()
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + SPARE_MEMORY,) * 2)
    for kind in (Checkpoint, Gguf):
        print(f"{kind.__name__}: {dict(check(kind, seeds).most_common())}", flush=True)


if __name__ == "__main__":
    main()
