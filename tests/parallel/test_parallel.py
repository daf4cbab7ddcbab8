"""Tensor and pipeline parallelism on local gloo ranks, against one process."""

import json
from functools import partial

import numpy as np
import pytest
import torch
import transformers
from transformers.distributed import DistributedConfig

from support import DATA, EXACT, ROUNDED, error, needs_sycl, rank_jobs, tiny
from support.gguf_writer import Type, converted
from support.local_ranks import LocalRanks
from support.native_models import tiny_phi3small, tiny_qwen
from support.rank_jobs import load, observe
from support.simulated_xpu import needs_simulation
from xpu_llm import CheckpointError, LowBitConfig, optimize_model
from xpu_llm.families import CallSpec

LAYERS = 4
# Three heads of 16 make a block and a half, and there are fewer KV heads than four ranks.
SIZES = {"hidden_size": 192, "num_attention_heads": 12, "num_hidden_layers": LAYERS}
MODELS = {
    "llama": partial(tiny, tie_word_embeddings=True, **SIZES),
    "starcoder2": partial(tiny, "starcoder2", sliding_window=8, **SIZES),
    "opt": partial(tiny, "opt", ffn_dim=136, word_embed_proj_dim=64, **SIZES),
    "opt, norms after": partial(tiny, "opt", ffn_dim=136, do_layer_norm_before=False, **SIZES),
    "qwen": partial(tiny_qwen, **SIZES),
    "phi3small": partial(tiny_phi3small, dummy_token_indices=[5, 202], **SIZES),
}
IMPORTED = DATA / "imported"


@pytest.fixture(scope="module")
def ranks():
    with LocalRanks(2) as two, LocalRanks(4) as four:
        yield {2: two, 4: four}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    found = {name: tmp_path_factory.mktemp("model") for name in MODELS}
    for name, folder in found.items():
        MODELS[name]().save_pretrained(folder)
    return found


def assert_like_one_process(ranks, folder, tp, pp, tolerance, layers=LAYERS, **options):
    whole, shares = (
        observe(folder, **options),
        ranks[tp * pp].run(observe, folder, tp, pp, **options),
    )
    for share in shares:
        assert share.error_against(whole) < tolerance
        assert share.tokens == (whole if tolerance == EXACT else shares[0]).tokens
        assert np.array_equal(share.logits, shares[0].logits)
    assert sum(share.fused_layers for share in shares) == tp * layers
    return whole, shares


@pytest.mark.parametrize(
    ("name", "tp", "pp"),
    [
        *(("llama", *layout) for layout in [(2, 1), (1, 2), (4, 1), (1, 4), (2, 2)]),
        *((name, 2, 2) for name in ("starcoder2", "opt", "qwen")),
        ("opt, norms after", 2, 1),
        ("phi3small", 4, 1),
        ("phi3small", 1, 2),
    ],
)
def test_float_weights(name, tp, pp, ranks, folders):
    whole, shares = assert_like_one_process(ranks, folders[name], tp, pp, EXACT)
    if name == "llama":
        assert max(share.weight_bytes for share in shares) < 1.2 * whole.weight_bytes / (tp * pp)


@pytest.mark.parametrize(
    ("name", "tp", "pp", "options"),
    [
        ("starcoder2", 4, 1, {}),
        ("opt", 2, 1, {}),
        ("qwen", 2, 1, {}),
        ("llama", 2, 1, {"load_in_low_bit": "q4_k", "kv_cache": "int8"}),
        ("llama", 2, 1, {"load_in_low_bit": "fp16", "modules_to_not_convert": ["o_proj"]}),
        ("llama", 1, 2, {"load_in_low_bit": {"layers.3": "sym_int8", "*": "sym_int5"}}),
    ],
    ids=str,
)
def test_quantizing_while_loading(name, tp, pp, options, ranks, folders):
    assert_like_one_process(ranks, folders[name], tp, pp, ROUNDED, load_in_4bit=True, **options)


@pytest.mark.parametrize("calibration", [None, rank_jobs.IDS])
def test_a_share_is_rounded_as_the_whole_is(calibration, ranks, folders):
    # The first layer's input does not depend on how the later ones' sums are rounded.
    name = "model.layers.0.self_attn.query_key_value.weight"
    options = {"load_in_low_bit": "rot_int4", "calibration": calibration}
    whole = rank_jobs.weight_of(folders["phi3small"], name, **options).reshape(2, 8, 16, -1)
    shares = ranks[4].run(rank_jobs.weight_of, folders["phi3small"], name, 4, **options)
    for rank, share in enumerate(shares):
        heads = [*range(rank % 2 * 3, rank % 2 * 3 + 3), 6, 7]
        expected = whole[rank // 2, heads].reshape(share.shape)
        # Sums in another order can tip the last bit of a 16-bit scale.
        assert np.isclose(share, expected, rtol=2**-9, atol=0).mean() > 0.999


@pytest.mark.parametrize(
    ("name", "tp", "pp", "low_bit"),
    [("llama", 4, 1, "sym_int4"), ("phi3small", 2, 2, "q5_k"), ("opt", 1, 2, "asym_int4")],
)
def test_low_bit_checkpoints(name, tp, pp, low_bit, ranks, tmp_path):
    optimize_model(MODELS[name](), low_bit).save_low_bit(tmp_path)
    assert_like_one_process(ranks, tmp_path, tp, pp, ROUNDED)


def test_imported_checkpoints(ranks, tmp_path):
    path = converted(tiny(intermediate_size=160, **SIZES), Type.Q4_0).write(tmp_path / "model.gguf")
    assert_like_one_process(ranks, path, 2, 2, ROUNDED)
    folder = IMPORTED / "autogptq_act_order"
    layers = json.loads((folder / "config.json").read_text())["num_hidden_layers"]
    _, shares = assert_like_one_process(ranks, folder, 2, 1, ROUNDED, layers, dtype=torch.float32)
    assert any("act-order output projections" in note for note in shares[0].notes)


@pytest.mark.parametrize(("tp", "pp", "calls_mlp"), [(2, 2, False), (1, 2, True)])
def test_block_lists(tp, pp, calls_mlp, ranks, folders):
    whole = observe(folders["llama"])
    for share in ranks[tp * pp].run(
        rank_jobs.observe_as_blocks, folders["llama"], tp, pp, calls_mlp
    ):
        assert share.error_against(whole) < EXACT
        assert (share.tokens, share.fused_layers) == (whole.tokens, LAYERS // pp)
        assert share.weight_bytes < 1.2 * whole.weight_bytes / (tp * pp)


def _numbered_call(mlp):
    mlp.layer_idx = 0
    return CallSpec(mlp)


@pytest.mark.parametrize(
    ("description", "sizes", "message"),
    [
        ({"read_mlp": CallSpec}, (2, 1), "its LlamaMLP runs outside the kernels. Use pp_size"),
        ({"slopes": torch.ones(12)}, (2, 1), "have ALiBi slopes. Use pp_size"),
        ({"sinks": torch.ones(12)}, (2, 1), "computes values for its heads. Use pp_size"),
        ({"read_mlp": _numbered_call}, (1, 2), "may depend on its layer_idx"),
    ],
)
def test_block_lists_that_cannot_be_split(description, sizes, message, folders, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with rank_jobs.llama_as_blocks(**description), pytest.raises(ValueError, match=message):
        load(folders["llama"], *sizes)


def test_ipex_llms_name(ranks, folders):
    whole = observe(folders["llama"])
    for share in ranks[2].run(rank_jobs.in_ipex_style, folders["llama"], 2):
        assert (share.tokens, share.fused_layers) == (whole.tokens, LAYERS // 2)


@needs_sycl
@needs_simulation
@pytest.mark.parametrize(("tp", "pp"), [(2, 1), (1, 2)])
def test_each_rank_takes_its_own_card(tp, pp, ranks, folders):
    whole = load(folders["llama"], load_in_4bit=True)(rank_jobs.IDS, rank_jobs.MASK).logits
    shares = ranks[2].run(rank_jobs.on_simulated_cards, folders["llama"], tp, pp)
    for rank, (devices, logits) in enumerate(shares):
        assert devices == {f"xpu:{rank}"}
        assert error(torch.from_numpy(logits), whole[rank_jobs.MASK > 0]) < ROUNDED


def test_continuous_batching(ranks, folders):
    whole = rank_jobs.batched(folders["starcoder2"])
    assert ranks[4].run(rank_jobs.batched, folders["starcoder2"], 2, 2) == [whole] * 4


def test_ranks_of_a_manager_sample_pause_and_stop_together(ranks, folders):
    first, *others = ranks[4].run(rank_jobs.managed, folders["starcoder2"], 2, 2)
    assert [len(tokens) for _, tokens in first] == [6, 6, 0, 0] and others == [first] * 3
    assert first[0][1] != first[1][1]


def test_other_uses(ranks, folders):
    whole = rank_jobs.uses(folders["llama"])
    for share in ranks[4].run(rank_jobs.uses, folders["llama"], 2, 2):
        for name, value in whole.items():
            assert error(*map(torch.as_tensor, (share[name], value))) < EXACT, name


@pytest.mark.parametrize(
    ("what", "message"),
    [
        ("other tokens", "calls differ in the tokens"),
        ("another length", "calls differ in the number of tokens"),
        ("a hook on one rank", "calls differ in what runs fused"),
        ("a bad id", "outside the model's vocabulary"),
        ("hidden states", "no rank has all of output_hidden_states"),
        ("training", "is for inference"),
        ("saving", "cannot save it"),
        ("dequantizing", "cannot dequantize it"),
        ("resizing", "cannot resize"),
    ],
)
def test_every_rank_refuses(what, message, ranks, folders):
    for outcome in ranks[2].outcomes(rank_jobs.misuse, folders["llama"], 1, 2, what):
        assert message in str(outcome)


def test_every_rank_learns_of_a_damaged_tensor(ranks, tmp_path):
    optimize_model(MODELS["llama"]()).save_low_bit(tmp_path)
    data = bytearray((path := tmp_path / "model.safetensors").read_bytes())
    data[-100] ^= 1
    path.write_bytes(data)
    for outcome in ranks[2].outcomes(observe, tmp_path, 2):
        assert isinstance(outcome, CheckpointError) and "differs from its hash" in str(outcome)


@pytest.mark.parametrize(("tp", "pp"), [(2, 1), (1, 2)])
def test_every_rank_learns_of_a_missing_weight(tp, pp, ranks, tmp_path):
    model, name = MODELS["llama"](), "model.layers.3.mlp.down_proj.weight"
    state = {key: each for key, each in model.state_dict().items() if key != name}
    model.save_pretrained(tmp_path, state_dict=state)
    for outcome in ranks[2].outcomes(observe, tmp_path, tp, pp):
        assert isinstance(outcome, CheckpointError) and f"lacks {name}" in str(outcome)


def test_every_rank_refuses_an_edited_format(ranks, tmp_path):
    optimize_model(MODELS["llama"]()).save_low_bit(tmp_path)
    path = tmp_path / "config.json"
    path.write_text(path.read_text().replace("rot_int4", "iq4_xs"))
    for outcome in ranks[2].outcomes(observe, tmp_path, 2):
        assert isinstance(outcome, CheckpointError) and "was changed" in str(outcome)


@pytest.mark.parametrize(("tp", "pp", "victim"), [(2, 1, 0), (2, 2, 3)])
def test_the_others_raise_when_a_rank_dies(tp, pp, victim, folders):
    with LocalRanks(tp * pp) as group:
        outcomes = group.outcomes(
            rank_jobs.die_while_generating, folders["llama"], tp, pp, victim, then_end=True
        )
    assert isinstance(outcomes.pop(victim), EOFError)
    assert all("has lost touch with another rank" in str(each) for each in outcomes)


@pytest.mark.parametrize(
    ("model_type", "world", "config", "message"),
    [
        ("llama", 4, {"tp_size": 4}, "does not divide the 6 attention heads.*work: 1, 2, 3, 6"),
        ("llama", 3, {"pp_size": 3}, "more than this llama has layers.*work: 1 to 2"),
        ("llama", 1, {"tp_size": 2}, "needs 2 processes, and there is 1.*nproc-per-node 2"),
        ("llama", 6, {"tp_size": 2}, r"work: \(tp_size=3, pp_size=2\), \(tp_size=6, pp_size=1\)"),
        ("llama", 2, {"fsdp_size": 2}, "does not support fsdp_size"),
        ("llama", 2, {"tp_plan": {"lm_head": "colwise"}}, "tp_plan of your own"),
        ("qwen3_next", 3, {"tp_size": 3}, "the 32 delta net heads.*work: 1, 2"),
        ("jamba", 2, {"pp_size": 2}, "only partly fused. Pass a device_map"),
        ("gptj", 2, {"pp_size": 2}, "not among the fused families"),
    ],
)
def test_bad_sizes_fail_before_loading(model_type, world, config, message, tmp_path, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", str(world))
    tiny(model_type).config.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=message):
        rank_jobs.AutoModelForCausalLM.from_pretrained(
            tmp_path, load_in_4bit=True, distributed_config=DistributedConfig(**config)
        )
    assert not torch.distributed.is_initialized()


def test_a_device_map_cannot_spread_a_rank(folders, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(ValueError, match="this rank's own card"):
        load(folders["llama"], 2, device_map={"model": "cpu", "lm_head": "disk"})


def test_transformers_own_plans_are_refused(ranks, folders):
    options = {"quantization_config": LowBitConfig(), "distributed_config": DistributedConfig(2)}
    stock = transformers.AutoModelForCausalLM.from_pretrained
    for outcome in ranks[2].outcomes(stock, folders["llama"], **options):
        assert "cannot divide low-bit weights" in str(outcome)


@pytest.mark.parametrize("name", ["compressed_nvfp4", "transformers_fp8_hybrid"])
def test_imported_experts(name, ranks):
    folder = IMPORTED / "models" / name
    layers = json.loads((folder / "config.json").read_text())["num_hidden_layers"]
    assert_like_one_process(ranks, folder, 2, 1, ROUNDED, layers, dtype=torch.float32)
