"""docs/api.md has every public name and argument, with the signatures that the code has."""

import dataclasses
import importlib
import inspect
import re

import pytest

from support.docs_pages import ROOT, text_of
from xpu_llm import families, optimize_model
from xpu_llm.backends import BACKEND_NAMES
from xpu_llm.kv import CACHE_NAMES, SteppedCache
from xpu_llm.quant import FORMATS
from xpu_llm.transformers import arguments

PAGE = text_of("docs/api.md") + text_of("docs/development/family-api.md")
MODULES = [
    f"xpu_llm{name}"
    for name in ("", ".kv", ".optimize", ".transformers", ".transformers.qlora", ".families")
]
MODULES += ["xpu_llm.transformers.convert", "xpu_llm.utils.common"]
NAMES = [(module, name) for module in MODULES for name in importlib.import_module(module).__all__]
PUBLIC = {name for _, name in NAMES}
# These have no underscore only because other modules of ours call them.
INTERNAL = {
    "advance",
    "batch",
    "check",
    "get_compression_tail",
    "update_compressed_states",
    "fits",
    "keeps_all_keys",
    "layer_class",
    "of",
    "reserve",
    "rules",
    "settings",
    "stock",
}


def chapter(title):
    return re.search(rf"^## {re.escape(title)}\n(.*?)(?=^## |\Z)", PAGE, re.S | re.M)[1]


def entry(module, name):
    """The section whose heading has the name, or else the row of a table that starts with it."""
    named = rf"`{name}[`(]"
    found = re.search(rf"^### [^\n]*{named}.*?(?=^### |\Z)", chapter(module), re.S | re.M)
    found = found or re.search(rf"^\| [^|\n]*{named}.*", chapter(module), re.M)
    return found and found[0]


def code_words(text):
    return set(re.findall(r"\w+", " ".join(re.findall(r"`+([^`]+)`+", text))))


def signature(name, function):
    found = inspect.signature(function)
    bare = [
        each.replace(annotation=each.empty)
        for each in found.parameters.values()
        if each.name not in ("self", "cls")
    ]
    return name + str(inspect.Signature(bare)).replace("'", '"')


def is_ours(value):
    return getattr(value, "__module__", "").startswith("xpu_llm")


def members(cls):
    """Those that we define, but for a public base's, which has an entry of its own."""
    bases = [each for each in cls.__mro__[1:] if each.__name__ not in PUBLIC]
    for owner in filter(is_ours, [cls, *bases]):
        for key in vars(owner).keys() - INTERNAL:
            if key == "__init__" or not key.startswith("_"):
                yield key, getattr(owner, key)


def problems(name, value, text):
    """The signatures, fields and properties that `text` lacks."""
    functions = [(name, value)] if inspect.isfunction(value) else []
    words = set()
    if inspect.isclass(value):
        fields = vars(value).get("__dataclass_fields__", {})
        words |= fields.keys()
        for key, member in members(value):
            if key == "__init__":
                functions += [] if fields else [(name, member)]
            elif callable(member) and key not in fields:
                functions.append((key, member))
            else:
                words.add(key)
    written = " ".join(text.split())
    signatures = (signature(*each) for each in functions)
    return [each for each in signatures if each not in written] + sorted(words - code_words(text))


@pytest.mark.parametrize(("module", "name"), NAMES)
def test_a_public_name_is_described(module, name):
    value = getattr(importlib.import_module(module), name)
    if module != "xpu_llm" and getattr(importlib.import_module("xpu_llm"), name, None) is value:
        assert f"`{name}`" in chapter(module)
        return
    text = entry(module, name)
    assert text, f"{module}.{name} has no entry"
    if name.startswith(("AutoModel", "Qwen2VL")):
        # They share their methods, which the first one's entry has.
        text = entry("xpu_llm", "AutoModelForCausalLM") + chapter(module)
    assert not is_ours(value) or not problems(name, value, text)


def test_the_options_have_a_row_each():
    rows = re.findall(r"^\| `(\w+)` \|", entry("xpu_llm", "optimize_model"), re.M)
    assert ["model", *rows] == list(inspect.signature(optimize_model).parameters)


def test_no_field_is_stale_and_the_required_ones_are_bold():
    records = [each for each in vars(families).values() if dataclasses.is_dataclass(each)]
    assert records
    for record in records:
        text, fields = entry("xpu_llm.families", record.__name__), dataclasses.fields(record)
        cells = " ".join(re.findall(r"^\| ([^|]*)", text, re.M))
        required = {field.name for field in fields if field.default is dataclasses.MISSING}
        assert code_words(cells) == {field.name for field in fields}, record
        assert set(re.findall(r"\*\*`(\w+)`", cells)) == required, record


def test_the_values_of_options_are_listed():
    assert {*BACKEND_NAMES, *CACHE_NAMES} <= code_words(entry("xpu_llm", "optimize_model"))
    assert FORMATS.keys() <= code_words(text_of("docs/quantization.md"))


def test_ipex_llms_arguments_are_listed():
    listed = code_words(chapter("xpu_llm.transformers"))
    values = {name: default for name, (default, _) in arguments._ABSENT.items()}
    values |= dict.fromkeys([*arguments._RENAMED, "disable_optimize_pre"], True)
    values |= {"torch_dtype": "auto", "embedding_qtype": "q6_k"}
    assert values.keys() <= listed
    assert not values.keys() & arguments.translated(values).keys()


def test_the_environment_variables_that_are_read_are_listed():
    sources = " ".join(map(text_of, ROOT.glob("src/**/*.py")))
    ours = r"(?:XPU|IPEX)_LLM_\w+"
    listed = re.findall(rf"`({ours})`", chapter("Environment variables"))
    assert set(re.findall(rf'"({ours})"', sources)) == set(listed)


def test_a_missing_argument_or_member_is_found():
    text = entry("xpu_llm.kv", "SteppedCache")
    text = text.replace("data=None, ", "").replace("`nbytes`", "")
    expected = ["SteppedCache(data=None, config=None)", "nbytes"]
    assert problems("SteppedCache", SteppedCache, text) == expected
