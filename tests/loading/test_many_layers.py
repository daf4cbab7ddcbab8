"""The work of loading grows no faster than the number of layers."""

import cProfile
import pstats
import re
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from support import tiny
from xpu_llm import AutoModelForCausalLM, internals, optimize_model

SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}


def patterns_for(names):
    model = SimpleNamespace(_get_dtype_plan=lambda dtype: {})
    internals.load_without_cast(model, names)
    return list(model._get_dtype_plan(None))


_NAMES = st.lists(st.sampled_from(["a", "ab", "1", "11", "a+"]), min_size=1, max_size=3)


@given(st.sets(_NAMES.map(".".join)), _NAMES.map(".".join))
def test_the_pattern_matches_just_the_names(names, other):
    patterns = patterns_for(names)
    for name in (*names, other, other.replace(".", "x")):
        assert any(re.search(each, name) for each in patterns) == (name in names)


def test_layers_share_one_pattern():
    # Transformers runs every pattern over every tensor's name, in C, where no calls are counted.
    parts = ["self_attn.q_proj", "self_attn.k_proj", "mlp.up_proj"]
    (pattern,) = patterns_for([f"layers.{i}.{part}.weight" for i in range(500) for part in parts])
    assert pattern.count("q_proj") == 1


@pytest.mark.parametrize("way", ["optimize_model", "from_pretrained", "load_low_bit"])
def test_each_further_layer_takes_as_many_calls(way, tmp_path_factory):
    def calls(layers):
        model, folder = tiny(**SIZES, num_hidden_layers=layers), tmp_path_factory.mktemp(way)
        profile = cProfile.Profile()
        if way == "optimize_model":
            profile.runcall(optimize_model, model, "sym_int4")
        elif way == "from_pretrained":
            model.save_pretrained(folder)
            profile.runcall(AutoModelForCausalLM.from_pretrained, folder, load_in_low_bit="q4_k")
        else:
            optimize_model(model, "sym_int4").save_low_bit(folder)
            profile.runcall(AutoModelForCausalLM.load_low_bit, folder)
        # Whether `re` compiles a name depends on what earlier tests have left in its cache.
        counts = pstats.Stats(profile).stats.items()
        return sum(each[1] for (file, *_), each in counts if re.search(r"torch|xpu_llm", file))

    _, few, more, most = map(calls, (1, 1, 4, 7))
    assert most - more < 1.02 * (more - few)
