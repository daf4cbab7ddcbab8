"""Decoders that attend to an encoder, on Transformers' `EncoderDecoderCache`."""

import peft
import pytest
import torch
import transformers
from transformers import DynamicCache, EncoderDecoderCache

from census import tiny_model
from support import CACHE, EXACT, ROUNDED, cache_of, error, pair
from xpu_llm import SlowPathWarning, explain
from xpu_llm.kv import CACHES

SEQ2SEQ = ["bart", "blenderbot", "blenderbot-small", "m2m_100", "marian", "mbart", "pegasus"]
FRAMES = 6


def whisper(frames=FRAMES):
    model = tiny_model(
        "whisper", auto=transformers.AutoModelForSpeechSeq2Seq, max_source_positions=frames
    )
    model.generation_config.update(suppress_tokens=[3, 40, 900], begin_suppress_tokens=[7, 11])
    return model


def speech(rows=2, frames=FRAMES):
    return torch.randn(rows, 80, 2 * frames, generator=torch.Generator().manual_seed(0))


def ids_of(*shape):
    return torch.randint(8, 80, shape, generator=torch.Generator().manual_seed(0))


def in_steps(model, sizes, cache=None, frames=FRAMES, **call):
    ids, logits = ids_of(2, sum(sizes)), []
    call["encoder_outputs"] = model.get_encoder()(speech(frames=frames))
    for part in ids.split(sizes, 1):
        output = model(decoder_input_ids=part, use_cache=True, **call, **{CACHE: cache})
        logits.append(output.logits)
        cache = cache_of(output)
    return torch.cat(logits, 1)


def generated(model, *args, **options):
    options |= {"return_dict_in_generate": True, "output_scores": True, "max_new_tokens": 8}
    output = transformers.GenerationMixin.generate(model, *args, pad_token_id=0, **options)
    return torch.stack(output.scores).nan_to_num(neginf=-50)


@pytest.mark.parametrize("frames", [FRAMES, 150])
@pytest.mark.parametrize("low_bit", [None, "sym_int8"])
def test_steps_of_any_size_match_stock(frames, low_bit, backend, runs):
    ours, stock = pair(whisper(frames), low_bit, backend=backend)
    assert explain(ours).fused and explain(ours).fused_layers == 8
    # With few frames, the text outgrows the encoder's states.
    for sizes in ([3, 1, 1, 2, 1, 1], [9, 1]):
        runs.clear()
        actual, expected = (in_steps(each, sizes, frames=frames) for each in (ours, stock))
        assert error(actual, expected) < (ROUNDED if low_bit else EXACT)
        assert set(runs.fused) == {backend} and len(runs.fused) > len(sizes)


def test_a_step_is_one_native_call(runs):
    ours, _ = pair(whisper())
    explain(ours)
    runs.clear()
    in_steps(ours, [4, 1, 1, 1, 1])
    assert len(runs) == len(runs.fused) == 1 + 5


@pytest.mark.parametrize("rows", [1, 2])
@pytest.mark.parametrize("beams", [1, 3])
def test_generation_matches_stock(rows, beams, runs):
    actual, expected = (generated(m, speech(rows), num_beams=beams) for m in pair(whisper()))
    assert error(actual, expected) < EXACT and len(runs.fused) > len(actual)
    assert (actual[:, :, 40] == -50).all() and (actual[:2, 0, 7] == -50).tolist() == [True, False]


def test_reordering_copies_the_encoder_s_keys_only_across_sequences():
    def run(model):
        states = model.get_encoder()(speech())[0].repeat_interleave(2, 0)
        cache, logits, moved = None, [], []
        orders = [1, 1, 3, 2], [2, 1, 0, 3], [1, 0, 2, 3]
        for ids, order in zip(ids_of(3, 4, 1), orders, strict=True):
            output = model(encoder_outputs=[states], decoder_input_ids=ids, **{CACHE: cache})
            layer = (cache := cache_of(output)).cross_attention_cache.layers[0]
            keys = layer.keys
            cache.reorder_cache(torch.tensor(order))
            logits.append(output.logits)
            moved.append(layer.keys is not keys)
        return torch.cat(logits), layer.keys, moved

    ours, stock = map(run, pair(whisper()))
    assert error(ours[0], stock[0]) < EXACT and error(ours[1], stock[1]) < EXACT
    assert ours[2] == [False, True, True]


@pytest.mark.parametrize("name", CACHES)
def test_our_caches_can_hold_both_kinds_of_keys(name, backend, runs):
    ours, stock = pair(whisper(), backend=backend)
    cache = EncoderDecoderCache(CACHES[name](), CACHES[name]())
    actual = in_steps(ours, [3, 1, 30, 1, 1], cache)
    assert error(actual, in_steps(stock, [36])) < (EXACT if name == "normal" else ROUNDED)
    codes = CACHES[name].layer_class.code_dtype or torch.float32
    for part, length in ((cache.self_attention_cache, 36), (cache.cross_attention_cache, FRAMES)):
        assert {(each.pages.keys.dtype, each.length) for each in part.layers} == {(codes, length)}


def test_beams_on_an_8_bit_cache():
    ours, stock = pair(whisper(), kv_cache="int8")
    cache = EncoderDecoderCache(CACHES["int8"](), DynamicCache())
    expected = generated(stock, speech(), num_beams=2, **{CACHE: cache})
    assert error(generated(ours, speech(), num_beams=2), expected) < 0.002


@pytest.mark.parametrize("kind", [DynamicCache, CACHES["normal"]])
def test_both_tiers_take_turns_on_one_cache(kind):
    ours, stock = pair(whisper())
    ids, cache = ids_of(2, 6), EncoderDecoderCache(kind(), DynamicCache())
    logits = [
        model(speech(), decoder_input_ids=part, **{CACHE: cache}).logits
        for model, part in zip([ours, stock, ours], ids.split(2, 1), strict=True)
    ]
    assert error(torch.cat(logits, 1), in_steps(stock, [6])) < EXACT
    assert type(cache.self_attention_cache.layers[0]) is type(kind(config=ours.config).layers[0])


def test_a_padded_prompt_and_hidden_states_without_a_cache(runs):
    call = {"decoder_input_ids": ids_of(2, 5), "output_hidden_states": True, "use_cache": False}
    mask = call["decoder_attention_mask"] = torch.tensor([[0, 0, 1, 1, 1], [1] * 5])
    actual, expected = (each(speech(), **call).decoder_hidden_states for each in pair(whisper()))
    for ours, stock in zip(actual, expected, strict=True):
        assert error(ours[mask.bool()], stock[mask.bool()]) < EXACT
    assert runs.fused


@pytest.mark.parametrize("model_type", SEQ2SEQ)
def test_bart_and_its_like_on_padded_text(model_type, runs):
    model = tiny_model(model_type, auto=transformers.AutoModelForSeq2SeqLM)
    model.generation_config.decoder_start_token_id = 0
    ours, stock = pair(model)
    assert explain(ours).fused
    runs.clear()
    call = {"attention_mask": torch.tensor([[1] * 7, [1] * 3 + [0] * 4]), "num_beams": 2}
    assert error(*(generated(each, ids_of(2, 7), **call) for each in (ours, stock))) < EXACT
    assert runs.fused


def test_bert_as_a_decoder(runs):
    ours, stock = pair(tiny_model("bert", is_decoder=True, add_cross_attention=True))
    call = {"input_ids": ids_of(2, 4), "encoder_hidden_states": torch.randn(2, 5, 64)}
    assert error(ours(**call).logits, stock(**call).logits) < EXACT and runs.fused


def test_lora_on_every_linear(runs):
    names = ["q_proj", "k_proj", "v_proj", "out_proj", "fc1", "fc2"]
    config = peft.LoraConfig(target_modules=names, init_lora_weights=False)
    ours, stock = (peft.get_peft_model(each, config).eval() for each in pair(whisper()))
    ours.load_state_dict(stock.state_dict())
    assert error(in_steps(ours, [3, 1]), in_steps(stock, [4])) < EXACT and runs.fused


def test_an_assistant_s_drafts_are_checked_and_cropped(runs):
    (ours, stock), assistant = pair(whisper()), pair(whisper(), "sym_int4")[0]
    options = {"max_new_tokens": 12}
    tokens = ours.generate(speech(1), assistant_model=assistant, **options)
    assert torch.equal(tokens, stock.generate(speech(1), **options)) and runs.fused


def test_a_static_cache_goes_to_the_eager_path():
    ours, stock = pair(whisper())
    with pytest.warns(SlowPathWarning, match="StaticCache"):
        actual = generated(ours, speech(), cache_implementation="static")
    assert error(actual, generated(stock, speech())) < EXACT
