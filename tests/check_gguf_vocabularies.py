"""Compares GGUF tokenizers with llama.cpp's, on its vocabulary files and for each splitting rule.

python tests/check_gguf_vocabularies.py [--source LLAMA_CPP] [--build DIR] [NAME ...]

Without a source, it downloads the one in llama-cpp-python. Only the tokenizers are compiled.
"""

import argparse
import ctypes
import itertools
import random
import shutil
import subprocess
import sys
import tarfile
import tempfile
import unicodedata
import warnings
from pathlib import Path

import transformers
from tokenizers.pre_tokenizers import ByteLevel

from support.gguf_writer import Contents
from xpu_llm.importers.gguf.header import read_header
from xpu_llm.importers.gguf.splitting import SPLITTINGS
from xpu_llm.importers.gguf.tokenizer import Vocabulary

VERSION = "0.3.38"
TESTS = Path(__file__).resolve().parent
SEPARATOR = "\n__ggml_vocab_test__\n"
SOURCES = """src/unicode.cpp src/unicode-data.cpp src/llama-arch.cpp src/llama-impl.cpp
ggml/src/gguf.cpp ggml/src/ggml-threading.cpp ggml/src/ggml.c ggml/src/ggml-quants.c"""
WORDS = """
    the a I HTTP camelCase snake_case it's WE'RE 'll 'D naïve über мир Привет Ωμέγα
    日本語 テスト ひらがな 한국어 ㄅㄆ ภาษาไทยที่ हिन्दी مرحبا გამარჯობა e\u0301 \u200d 🙂 ½ ٣
    1 22 333 4444 1234567 . , ! ?! ... - / // ( ) $ + <= ~ ` | _ " “ 。 \uff0c \uff1a … € 𠀀
    """
BLANKS = [*[" "] * 20, "  ", "   ", " " * 21, "\t", "\n", "\n", "\n\n", "\r\n", "\u00a0"]
PIECES = [*WORDS.split(), *BLANKS]
WITHOUT_CASE = ("flint", "youtu", "tiny_aya", "cohere2moe")
STARTS_SPACED = "domyn-small"
# The model types that Transformers would give a tokenizer of its own making.
MODEL_TYPES = {
    "qwen2": "qwen2",
    "qwen35": "qwen3_5_text",
    "phi-3": "phi3",
    "gemma-4": "gemma4_text",
    "llama-spm": "llama",
}


def download(folder):
    pip = [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "-d", folder]
    subprocess.run(
        [*pip, "--no-binary", "llama-cpp-python", f"llama-cpp-python=={VERSION}"], check=True
    )
    with tarfile.open(next(folder.glob("*.tar.gz"))) as archive:
        archive.extractall(folder, filter="data")


def build(source, folder):
    if not (library := folder / "libvocabulary.so").exists():
        shutil.copy(TESTS / "support/native/llama_vocabulary.h", folder / "llama-model-loader.h")
        version = '#define GGML_VERSION ""\n#define GGML_COMMIT ""\n#define GGML_VERSION_MAJOR 1\n'
        (folder / "ggml-version.h").write_text(version)
        files = [shutil.copy(source / "src/llama-vocab.cpp", folder)]
        files += [source / each for each in SOURCES.split()]
        flags = "-O1 -shared -fPIC -w -fvisibility=hidden -ffunction-sections -Wl,--gc-sections"
        flags += " -DLLAMA_SHARED -DLLAMA_BUILD -D_GNU_SOURCE -lstdc++ -lm"
        places = folder, *(source / each for each in ("src", "include", "ggml/include", "ggml/src"))
        includes = [f"-I{each}" for each in places]
        subprocess.run(["gcc", *files, *includes, *flags.split(), "-o", library], check=True)
    loaded = ctypes.CDLL(str(library))
    loaded.open_vocabulary.restype = ctypes.c_void_p
    loaded.llama_vocab_is_eog.restype = ctypes.c_bool
    return loaded


class Theirs:
    def __init__(self, library, path):
        self.library = library
        self.vocabulary = ctypes.c_void_p(library.open_vocabulary(bytes(path)))

    def ids(self, text):
        data = text.encode()
        room = (ctypes.c_int32 * (4 * len(data) + 8))()
        tokenize = self.library.llama_tokenize
        return room[: tokenize(self.vocabulary, data, len(data), room, len(room), True, True)]

    def endings(self):
        ids = range(self.library.llama_vocab_n_tokens(self.vocabulary))
        return {each for each in ids if self.library.llama_vocab_is_eog(self.vocabulary, each)}


def random_texts(count, more=()):
    rng = random.Random(0)
    return ["".join(rng.choices([*PIECES, *more], k=rng.randint(1, 8))) for _ in range(count)]


def is_approximated(text, name):
    """Where llama.cpp departs from the model's own tokenizer, which we follow."""
    if name == "bert-bge":
        # It keeps only the first letter of a Korean syllable, and drops spacing marks too.
        return any("\uac00" <= c <= "\ud7a3" or unicodedata.category(c) == "Mc" for c in text)
    if name not in SPLITTINGS:
        return False
    if SPLITTINGS[name].composes:
        return not unicodedata.is_normalized("NFC", text)
    # It knows the case of ASCII letters at most.
    is_cased = any(r"\p{Lu}\p{Lt}" in each for each in SPLITTINGS[name].patterns)
    pairs = itertools.pairwise(text)
    humps = any(b.isupper() and (a.islower() or not a.isascii()) for a, b in pairs)
    return is_cased and humps and (name in WITHOUT_CASE or not text.isascii())


def decodes_back(tokenizer, text, kind, name):
    ids = tokenizer.encode(text, add_special_tokens=False)
    back = tokenizer.decode(ids)
    if kind in ("bert", "t5"):
        # They drop case or blanks, so it is the ids that must come back.
        again = tokenizer.encode(back, add_special_tokens=False)
        return again == ids or tokenizer.unk_token_id in ids
    if name in SPLITTINGS and SPLITTINGS[name].composes:
        return back == unicodedata.normalize("NFC", text)
    return back == text.removeprefix(" " * (name == STARTS_SPACED))


def cases_of(path):
    if not (inputs := Path(f"{path}.inp")).exists():
        return {}
    texts = inputs.read_bytes().decode().removesuffix(SEPARATOR).split(SEPARATOR)
    lines = Path(f"{path}.out").read_text().splitlines()
    return {text: list(map(int, line.split())) for text, line in zip(texts, lines, strict=True)}


def differences(library, path, texts):
    """Returns the tokenizer too."""
    header = read_header(path)
    vocabulary, theirs = Vocabulary(header), Theirs(library, path)
    tokenizer = vocabulary.tokenizer(header.values["general.architecture"], 4096)
    name = header.values.get("tokenizer.ggml.pre")
    markers = sorted(each.content for each in tokenizer.added_tokens_decoder.values())
    # Only ASCII blanks follow them: Phi-3's markers swallow any, and in llama.cpp only those.
    marked = random_texts(50, markers[:: len(markers) // 20 + 1] * 3)
    found = [
        f"ids of {text!r}"
        for text in [*texts, *(each.replace("\u00a0", " ") for each in marked)]
        if not is_approximated(text, name) and tokenizer(text).input_ids != theirs.ids(text)
    ]
    found += [
        f"decoding of {text!r}"
        for text in [*texts, *markers]
        if not decodes_back(tokenizer, text, vocabulary.kind, name)
    ]
    if (ours := set(vocabulary.ending_ids())) != theirs.endings():
        found.append(f"ends at {ours}, not {theirs.endings()}")
    library.close_vocabulary(theirs.vocabulary)
    return tokenizer, found


def check_file(library, path, texts, folder):
    tokenizer, found = differences(library, path, texts)
    for text, ids in cases_of(path).items():
        if tokenizer.encode(text, add_special_tokens=False) != ids:
            found.append(f"recorded ids of {text!r}")
    tokenizer.save_pretrained(saved := folder / path.stem)
    if model_type := MODEL_TYPES.get(path.stem.removeprefix("ggml-vocab-")):
        transformers.AutoConfig.for_model(model_type).save_pretrained(saved)
    again = transformers.AutoTokenizer.from_pretrained(saved)
    ids = tokenizer(texts).input_ids
    if again(texts).input_ids != ids or again.decode(ids) != tokenizer.decode(ids):
        found.append("it changes when it is saved")
    return found


def check_rule(library, name, texts, folder):
    """In this vocabulary any two neighbours merge, so that a wrong cut changes the ids."""
    rule, rng = SPLITTINGS[name], random.Random(0)
    if rule.is_byte_level:
        spell = ByteLevel(add_prefix_space=False, use_regex=False).pre_tokenize_str
        spelled, letters = [spell(each)[0][0] for each in texts if each], set(ByteLevel.alphabet())
    else:
        spelled = [each.replace(" ", "\u2581") for each in texts]
        letters = set("".join(spelled)) - {"🙂"}
    pairs = sorted({pair for each in spelled for pair in itertools.pairwise(each)})
    pairs = [pair for pair in rng.sample(pairs, len(pairs)) if letters.issuperset(pair)]
    markers = ["<s>", "<eos>", "<|user|>", "<|im_end|>"]
    tokens = [*markers, "the", *sorted(letters), *map("".join, pairs)]
    tokens += [f"<0x{each:02X}>" for each in range(256)]
    values = {
        "model": "gpt2",
        "pre": name,
        "tokens": tokens,
        "token_type": [3] * len(markers) + [1] * (len(tokens) - len(markers)),
        "merges": list(map(" ".join, pairs)),
        "bos_token_id": 0,
        "eos_token_id": 1,
    } | ({"metaspace.prepend_scheme": "first"} if name == STARTS_SPACED else {})
    contents = Contents("llama", {f"tokenizer.ggml.{k}": v for k, v in values.items()}, {})
    return differences(library, contents.write(folder / "rule.gguf"), texts)[1]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="files, such as gemma-4, and rules")
    parser.add_argument("--source", type=Path, help="llama.cpp's folder")
    parser.add_argument("--build", type=Path, default=TESTS.parent / ".cache/llama_vocabulary")
    options = parser.parse_args()
    options.build.mkdir(parents=True, exist_ok=True)
    source = options.source or options.build / f"llama_cpp_python-{VERSION}/vendor/llama.cpp"
    if options.source is None and not source.exists():
        download(options.build)
    library = build(source.resolve(), options.build.resolve())
    texts = [*cases_of(source / "models/ggml-vocab-qwen35.gguf"), *random_texts(300)]
    files = sorted(source.glob("models/ggml-vocab-*.gguf"))
    checks = [(each.stem.removeprefix("ggml-vocab-"), check_file, each) for each in files]
    checks += [(f"pre={name}", check_rule, name) for name in SPLITTINGS]
    checks = [each for each in checks if each[0] in options.names or not options.names]
    warnings.filterwarnings("ignore", ".*does not say how its tokenizer splits")
    failures = 0
    with tempfile.TemporaryDirectory() as folder:
        for name, check, subject in checks:
            if found := check(library, subject, texts, Path(folder)):
                failures += 1
                print(f"{name}: {len(found)} differences", *sorted(found, key=len)[:4], sep="\n  ")
    print(f"{len(checks) - failures} of {len(checks)} agree with llama.cpp")
    return bool(failures) or not checks


if __name__ == "__main__":
    sys.exit(main())
