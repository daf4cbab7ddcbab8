"""The classes, arguments and switches of ipex-llm."""

import copy

import peft
import pytest
import torch
import transformers

import xpu_llm.transformers as ours
from support import ROUNDED, cache_of, error, greedy, ids_of, tiny
from xpu_llm import SlowPathWarning, explain, llm_patch, llm_unpatch, optimize_model
from xpu_llm.kv import DynamicFp8Cache, DynamicNormalCache
from xpu_llm.quant import PackedWeight

IDS = ids_of(1, 6).repeat(1, 2)
load = ours.AutoModelForCausalLM.from_pretrained


@pytest.fixture(scope="module")
def floats(tmp_path_factory):
    folder = tmp_path_factory.mktemp("floats")
    tiny().save_pretrained(folder)
    return folder


def _stock_model(auto):
    kind = auto.removeprefix("AutoModel").removeprefix("For")
    if kind == "ImageTextToText":
        vision = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
        vision |= {"model_type": "clip_vision_model", "num_hidden_layers": 2}
        config = transformers.LlavaConfig(vision_config=vision, text_config=tiny().config)
        return transformers.AutoModelForImageTextToText.from_config(config).eval(), {}
    if kind == "SpeechSeq2Seq":
        sizes = {"decoder_attention_heads": 6, "decoder_layers": 1, "max_source_positions": 4}
        model = tiny("whisper", getattr(transformers, auto), decoder_start_token_id=1, **sizes)
        inputs = {"input_features": torch.randn(1, 80, 8), "decoder_input_ids": IDS}
        return model, inputs | {"input_ids": None}
    family = {"CausalLM": "llama", "Seq2SeqLM": "t5"}.get(kind, "bert")
    inputs = {
        "Seq2SeqLM": {"decoder_input_ids": IDS},
        "MultipleChoice": {"input_ids": ids_of(3, 2, 5)},
    }
    return tiny(family, getattr(transformers, auto)), inputs.get(kind, {})


@pytest.mark.parametrize("auto", [name for name in ours.__all__ if name.startswith("Auto")])
def test_each_auto_class(auto, tmp_path, runs):
    stock, inputs = _stock_model(auto)
    inputs = {k: v for k, v in ({"input_ids": IDS} | inputs).items() if v is not None}
    stock.save_pretrained(tmp_path / "floats")
    model = getattr(ours, auto).from_pretrained(
        tmp_path / "floats", load_in_low_bit="fp16", dtype="auto"
    )
    assert isinstance(model, type(stock))
    assert error(model(**inputs)[0], stock(**inputs)[0]) < ROUNDED and runs.backends == {"cpu"}
    model.save_low_bit(tmp_path / "saved")
    loaded = getattr(ours, auto).load_low_bit(tmp_path / "saved")
    assert torch.equal(loaded(**inputs)[0], model(**inputs)[0])


def test_arguments(floats):
    plain = load(floats, load_in_4bit=True, optimize_model=False, disable_optimize_pre=True)
    assert not explain(plain).fused and explain(plain).low_bit == "auto"
    assert load(floats, load_in_low_bit="FP16").dtype == torch.float16
    assert load(floats, load_in_low_bit="bf16", torch_dtype=torch.float32).dtype == torch.float32
    assert explain(load(floats, load_in_low_bit="fp8")).low_bit == "fp8_e5m2"
    model = load(floats, load_in_4bit=True, embedding_qtype="q4_k", replace_embedding=True)
    table = model.model.embed_tokens
    assert table.weight.matrix.format.name == "q4_k" and table.stays_on_host
    assert not load(floats, use_cache=False, model_hub="huggingface").config.use_cache


@pytest.mark.parametrize(
    ("name", "value"), [("model_hub", "modelscope"), ("imatrix", "file"), ("disk_embedding", True)]
)
def test_what_we_lack_is_an_error(name, value, floats):
    with pytest.raises(ValueError, match=f"does not support {name}"):
        load(floats, **{name: value})


def test_a_bitsandbytes_config(floats):
    config = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.bfloat16
    )
    model = load(floats, quantization_config=config)
    assert (explain(model).low_bit, model.dtype) == ("nf4", torch.bfloat16)
    assert not isinstance(model.lm_head.weight, PackedWeight)


@pytest.mark.parametrize(
    ("value", "option", "cache"),
    [
        ("1", "auto", DynamicFp8Cache),
        ("0", "auto", DynamicNormalCache),
        ("1", "normal", DynamicNormalCache),
    ],
)
def test_the_switch_for_the_cache(value, option, cache, monkeypatch):
    model = optimize_model(tiny(), kv_cache=option)
    monkeypatch.setenv("IPEX_LLM_QUANTIZE_KV_CACHE", value)
    assert type(cache_of(model(IDS))) is cache
    assert type(cache_of(greedy(model, IDS, 2, return_dict_in_generate=True))) is cache


def lengths_fed_to(model):
    lengths = []

    def record(module, args, kwargs):
        lengths.append(kwargs["input_ids"].shape[1])

    model.register_forward_pre_hook(record, with_kwargs=True)
    return lengths


def test_speculative(floats, tmp_path, runs):
    model = load(floats, speculative=True)
    expected = greedy(load(floats), IDS, 30)
    assert explain(model.draft_model).low_bit == "sym_int4"
    lengths = lengths_fed_to(model)
    runs.clear()
    output = greedy(model, IDS, 30, max_step_draft=3, th_stop_draft=0.0, hf_adjust=False)
    assert torch.equal(output, expected) and model.n_token_generated == 30
    assert len(lengths) < 25 and max(lengths[1:]) == 4 and len(runs.fused) > 30
    assert copy.deepcopy(model).half().draft_model.dtype == torch.float16
    assert model.state_dict().keys() == tiny().state_dict().keys()


def test_speculative_needs_floats(tmp_path):
    optimize_model(tiny()).save_low_bit(tmp_path)
    with pytest.raises(ValueError, match="needs float weights"):
        load(tmp_path, speculative=True)


@pytest.mark.parametrize("optimize_llm", [True, False])
def test_lookahead(optimize_llm):
    model = optimize_model(tiny(), None, optimize_llm)
    expected, lengths = greedy(model, IDS, 60), lengths_fed_to(model)
    assert torch.equal(greedy(model, IDS, 60, lookahead=3, max_matching_ngram_size=2), expected)
    assert max(lengths[1:]) == 4
    with pytest.raises(ValueError, match="number of tokens"):
        greedy(model, IDS, lookahead=-1)


@pytest.mark.parametrize(("ids", "options"), [(ids_of(2, 5), {}), (IDS, {"num_beams": 2})])
def test_drafts_give_way_with_a_warning(ids, options):
    model = optimize_model(tiny())
    with pytest.warns(SlowPathWarning, match="without drafts"):
        output = greedy(model, ids, lookahead=3, **options)
    assert torch.equal(output, greedy(model, ids, **options))


def test_llm_patch_and_unpatch(floats, tmp_path):
    owners = transformers.AutoModelForCausalLM, transformers.LlamaForCausalLM, peft
    before = [dict(vars(owner)) for owner in owners]
    try:
        llm_patch(), llm_patch(train=True), llm_patch()
        for cls in owners[:2]:
            assert explain(cls.from_pretrained(floats, load_in_low_bit="nf4")).low_bit == "nf4"
        load(floats, load_in_4bit=True).save_low_bit(tmp_path)
        assert explain(owners[0].from_pretrained(tmp_path, kv_cache="int8")).kv_cache == "int8"
        assert peft.LoraConfig(training_mode="qlora", r=3).r == 3
    finally:
        llm_unpatch()
    llm_unpatch()
    assert [dict(vars(owner)) for owner in owners] == before
    assert explain(owners[0].from_pretrained(floats)).backend is None
