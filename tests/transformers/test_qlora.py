"""Training adapters on a low-bit model."""

import peft
import pytest
import torch

from support import ROUNDED, dequantized, error, greedy, ids_of, pair, same_tensors, tiny
from xpu_llm import AutoModelForCausalLM, optimize_model
from xpu_llm.quant import PackedWeight
from xpu_llm.transformers import qlora

pytestmark = [
    pytest.mark.grad,
    pytest.mark.filterwarnings("ignore:.*(training mode|autocast is on):xpu_llm.SlowPathWarning"),
]
IDS = ids_of(2, 11)


def trainable(model, **options):
    torch.manual_seed(3)
    options.setdefault("fan_in_fan_out", model.config.model_type == "gpt2")
    config = qlora.LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM", **options)
    return qlora.get_peft_model(model, config).train()


def gradients(model):
    torch.manual_seed(5)
    model(IDS, labels=IDS).loss.backward()
    return torch.cat([each.grad.flatten() for each in model.parameters() if each.requires_grad])


@pytest.mark.parametrize("checkpointing", [None, {"use_reentrant": False}, {"use_reentrant": True}])
@pytest.mark.parametrize("model_type", ["llama", "gpt2"])
def test_gradients_match_stock(model_type, checkpointing, runs):
    ours, stock = pair(tiny(model_type), "nf4")
    ours = qlora.prepare_model_for_kbit_training(ours, bool(checkpointing), checkpointing)
    ours, stock = (trainable(each, init_lora_weights=False) for each in (ours, stock))
    calls = []
    mlp = next(module for name, module in ours.named_modules() if name.endswith("mlp"))
    mlp.register_forward_pre_hook(lambda *_: calls.append(None))
    assert error(gradients(ours), gradients(stock)) < ROUNDED
    assert runs.backends == {"cpu"} and len(calls) == (2 if checkpointing else 1)


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("model_type", ["llama", "gpt2"])
def test_backward_keeps_no_dequantized_weight(model_type, autocast):
    model = trainable(optimize_model(tiny(model_type)))
    shapes = {each.shape for each in model.parameters() if isinstance(each, PackedWeight)}
    kept = []

    def keep(tensor):
        if tensor.shape in shapes or tensor.shape[::-1] in shapes:
            kept.append(type(tensor))
        return tensor

    with (
        torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor),
        torch.autocast("cpu", enabled=autocast),
    ):
        loss = model(IDS, labels=IDS).loss
    loss.backward()
    assert set(kept) == {PackedWeight}


@pytest.mark.parametrize("prepare", [qlora, peft])
def test_preparing_changes_no_weight(prepare):
    model = optimize_model(tiny().bfloat16())
    before = dequantized(model.float())
    model = prepare.prepare_model_for_kbit_training(model.bfloat16())
    assert same_tensors(dequantized(model), before)
    assert isinstance(model.lm_head.weight, PackedWeight)
    assert not any(each.requires_grad for each in model.parameters())


@pytest.mark.filterwarnings("ignore:.*pin_memory")
@pytest.mark.parametrize("bf16", [False, True])
def test_trainer(bf16, tmp_path, runs):
    from transformers import Trainer

    tiny().save_pretrained(tmp_path / "base")

    def load():
        return AutoModelForCausalLM.from_pretrained(tmp_path / "base", load_in_low_bit="nf4")

    model = trainable(qlora.prepare_model_for_kbit_training(load()), modules_to_save=["lm_head"])
    qlora.cast_lora_weight(model, torch.float32)
    arguments = qlora.TrainingArguments(
        tmp_path / "run",
        max_steps=6,
        learning_rate=0.02,
        save_steps=6,
        gradient_checkpointing=True,
        bf16=bf16,
        use_cpu=True,
        disable_tqdm=True,
    )
    rows = [{"input_ids": row, "labels": row} for row in IDS]
    Trainer(model, arguments, train_dataset=rows).train()

    reloaded = qlora.PeftModel.from_pretrained(load(), tmp_path / "run" / "checkpoint-6")
    with torch.no_grad():
        assert reloaded(IDS, labels=IDS).loss < 0.5 * load()(IDS, labels=IDS).loss
    runs.clear()
    assert torch.equal(greedy(reloaded, IDS, 3), greedy(model.eval(), IDS, 3))
    assert len(runs.fused) >= 3 * (1 if bf16 else 2)


def test_training_a_low_bit_weight_itself_is_an_error():
    model = optimize_model(tiny()).train().requires_grad_()
    model(IDS, labels=IDS).loss.backward()
    with pytest.raises(RuntimeError, match="train a LoRA adapter"):
        torch.optim.AdamW(model.parameters()).step()


def test_cast_lora_weight():
    model = trainable(optimize_model(tiny()))
    qlora.cast_lora_weight(model)
    assert {each.dtype for each in model.parameters() if each.requires_grad} == {torch.bfloat16}
    assert gradients(model).abs().sum() > 0


def test_training_modes_of_ipex_llm(tmp_path):
    qlora.LoraConfig(training_mode="qlora", r=3).save_pretrained(tmp_path)
    assert peft.LoraConfig.from_pretrained(tmp_path).r == 3
    with pytest.raises(ValueError, match="'qlora' or 'lora'"):
        qlora.LoraConfig(training_mode="qalora")
