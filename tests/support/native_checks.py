"""What both of our own families must do. Each family's test file subclasses `Checks`."""

import copy
import json
import pickle

import pytest
import torch
import transformers

import xpu_llm
from support import (
    CACHE,
    EXACT,
    ROUNDED,
    cache_of,
    dequantized,
    error,
    greedy,
    ids_of,
    left_padded,
    pair,
    same_tensors,
)
from support.native_models import publish
from xpu_llm.kv import CACHES

load = xpu_llm.AutoModelForCausalLM.from_pretrained
may_fall_back = pytest.mark.filterwarnings("ignore::xpu_llm.SlowPathWarning")


def float64_weights(model):
    return {name: each.double() for name, each in model.state_dict().items()}


def linear(weights, name, x):
    return x @ weights[f"{name}.weight"].T + weights.get(f"{name}.bias", 0)


def turned(vector, position, frequencies, scale=1.0):
    """Rope on one head of one token, as a product of complex numbers."""
    pairs = len(frequencies)
    angles = position * torch.tensor(frequencies, dtype=torch.float64)
    z = torch.complex(vector[:pairs], vector[pairs : 2 * pairs]) * (1j * angles).exp() * scale
    return torch.cat([z.real, z.imag, vector[2 * pairs :]])


def in_steps(model, ids, ends, mask=None, cache=None):
    """The logits of all tokens, from a call for each of `ends`."""
    logits = []
    for start, end in zip([0, *ends], ends, strict=False):
        so_far = None if mask is None else mask[:, :end]
        output = model(ids[:, start:end], so_far, **{CACHE: cache})
        logits.append(output.logits)
        cache = cache_of(output)
    return torch.cat(logits, 1)


class Checks:
    """A subclass gives `tiny`, `oracle(model, ids, prompt)` and `published(model)`."""

    @pytest.fixture
    def model(self):
        return self.tiny()

    @pytest.fixture
    def folder(self, model, tmp_path, monkeypatch):
        monkeypatch.setattr("builtins.input", lambda *_: pytest.fail("asked about remote code"))
        return publish(tmp_path / "published", *self.published(model))

    @pytest.mark.parametrize("trust", [{}, *({"trust_remote_code": t} for t in (True, False))])
    def test_loads_the_published_layout_without_its_code(self, trust, model, folder):
        loaded, report = load(folder, output_loading_info=True, **trust)
        assert not any(report.values())
        ids = ids_of(1, 20)
        assert error(loaded(ids).logits[0], self.oracle(model, ids[0])) < EXACT
        assert type(transformers.AutoConfig.from_pretrained(folder, **trust)) is type(model.config)

    def test_stock_auto_classes_load_it_too(self, model, folder):
        (folder / "custom_generate" / "generate.py").unlink()
        stock = transformers.AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)
        decoder = transformers.AutoModel.from_pretrained(folder)
        ids = ids_of(1, 20)
        assert torch.equal(stock(ids).logits, model(ids).logits)
        assert torch.equal(decoder(ids)[0], model.base_model(ids)[0])

    def test_save_pretrained_keeps_the_names_and_needs_no_code(self, model, folder, tmp_path):
        load(folder).save_pretrained(tmp_path / "saved")
        saved = json.loads((tmp_path / "saved" / "config.json").read_text())
        assert saved["architectures"] == self.published(model)[0]["architectures"]
        assert "auto_map" not in saved
        ids = ids_of(1, 20)
        assert error(load(tmp_path / "saved")(ids).logits, model(ids).logits) < EXACT

    def test_low_bit_round_trip(self, model, folder, tmp_path):
        loaded = load(folder, load_in_4bit=True, trust_remote_code=True)
        ours, stock = pair(model, "auto")
        assert same_tensors(dequantized(loaded), dequantized(ours))
        ids = ids_of(2, 20)
        assert error(loaded(ids).logits, stock(ids).logits) < 2 * ROUNDED
        loaded.save_low_bit(tmp_path / "packed")
        again = xpu_llm.AutoModelForCausalLM.load_low_bit(tmp_path / "packed")
        assert torch.equal(again(ids).logits, loaded(ids).logits)

    def test_a_gptq_checkpoint_runs_no_code_either(self, model, tmp_path):
        config, tensors = self.published(model)
        name, module = next(
            each for each in model.named_modules() if isinstance(each[1], torch.nn.Linear)
        )
        rows, columns = tensors.pop(f"{name}.weight").shape
        # Every code is 1, and every zero point 8.
        tensors[f"{name}.qweight"] = torch.full((columns // 8, rows), 0x11111111).int()
        tensors[f"{name}.qzeros"] = torch.full((columns // 32, rows // 8), 0x77777777).int()
        tensors[f"{name}.scales"] = torch.full((columns // 32, rows), 2**-7).half()
        config["quantization_config"] = {"quant_method": "gptq", "bits": 4, "group_size": 32}
        loaded = load(publish(tmp_path, config, tensors), trust_remote_code=True)
        module.weight.fill_(-7 * 2**-7)
        ids = ids_of(1, 20)
        assert error(loaded(ids).logits, model(ids).logits) < ROUNDED

    @pytest.mark.parametrize("attention", ["sdpa", "eager"])
    def test_padded_rows_in_steps_match_the_oracle_alone(self, attention, model):
        model.set_attn_implementation(attention)
        lengths = [41, 26, 13]
        ids, mask = left_padded(lengths)
        logits = in_steps(model, ids, [35, 36, 41], mask)
        for row, length in enumerate(lengths):
            expected = self.oracle(model, ids[row, -length:], prompt=length - 6)
            assert error(logits[row, -length:], expected) < EXACT

    @may_fall_back
    @pytest.mark.parametrize("name", CACHES)
    def test_our_caches(self, name, model):
        ours, _ = pair(model, kv_cache=name)
        ids, mask = left_padded([26, 13])
        cache = CACHES[name](config=ours.config)
        actual = in_steps(ours, ids, [20, 21, 26], mask, cache)[mask.bool()]
        expected = in_steps(model, ids, [20, 21, 26], mask)[mask.bool()]
        assert error(actual, expected) < {"normal": EXACT, "int8": ROUNDED}.get(name, 0.4)
        output = greedy(ours, ids, 2, attention_mask=mask, return_dict_in_generate=True)
        assert type(cache_of(output)) is CACHES[name]

    def test_greedy_tokens_are_the_oracles(self, model):
        tokens = greedy(pair(model)[0], ids_of(1, 12))[0]
        assert torch.equal(self.oracle(model, tokens, prompt=12)[11:-1].argmax(-1), tokens[12:])

    @may_fall_back
    @pytest.mark.parametrize(
        "options", [{}, {"num_beams": 3}, {"cache_implementation": "static"}], ids=str
    )
    def test_a_padded_batch_generates_what_its_rows_do(self, options, model):
        lengths = [21, 7]
        ids, mask = left_padded(lengths)
        together = greedy(pair(model)[0], ids, 8, attention_mask=mask, **options)
        for row, length in enumerate(lengths):
            beams = options.get("num_beams", 1)
            alone = greedy(model, ids[row : row + 1, -length:], 8, num_beams=beams)
            assert torch.equal(together[row, -8:], alone[0, -8:])

    @pytest.mark.grad
    @pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
    def test_loss_and_checkpointed_gradients(self, model):
        ids = ids_of(1, 14)
        expected = torch.nn.functional.cross_entropy(self.oracle(model, ids[0])[:-1], ids[0, 1:])
        assert error(model(ids, labels=ids).loss, expected) < EXACT
        twin = copy.deepcopy(model)
        twin.gradient_checkpointing_enable()
        for each in (model, twin):
            torch.manual_seed(0)
            each.train()(ids, labels=ids).loss.backward()
        for plain, checkpointed in zip(model.parameters(), twin.parameters(), strict=True):
            assert error(checkpointed.grad, plain.grad) < EXACT

    @may_fall_back
    def test_the_other_inputs_and_outputs(self, model):
        ours, _ = pair(model)
        ids, unpickled = ids_of(2, 20), pickle.loads(pickle.dumps(ours))
        output = ours(ids, output_hidden_states=True, output_attentions=True, use_cache=False)
        assert [each.shape for each in output.hidden_states] == [(2, 20, 96)] * 3
        assert [each.shape for each in output.attentions] == [(2, 6, 20, 20)] * 2
        assert error(ours(ids, use_cache=False).logits, output.logits) < EXACT
        for each in (model, ours, unpickled):
            embeds = each.get_input_embeddings()(ids)
            logits, cache = each(inputs_embeds=embeds, logits_to_keep=2, return_dict=False)
            assert error(logits, output.logits[:, -2:]) < EXACT
            assert cache.get_seq_length() == 20

    def test_bfloat16(self, model, folder):
        ids = ids_of(1, 20)
        logits = load(folder, dtype=torch.bfloat16)(ids).logits
        assert logits.dtype == torch.bfloat16
        assert error(logits, model(ids).logits) < ROUNDED

    @pytest.mark.parametrize("name", ["cache", "past_key_values"])
    def test_the_cache_goes_by_both_names(self, name, model):
        cache = transformers.DynamicCache()
        model(ids_of(1, 3), **{name: cache})
        assert cache.get_seq_length() == 3
        with pytest.raises(ValueError, match="Pass a mask over both"):
            model(ids_of(1, 2), torch.ones(1, 2), **{name: cache})
