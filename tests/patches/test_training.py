"""Training in 16 bits runs no product in them where the processor lacks the instructions."""

import copy
from unittest import mock

import peft
import pytest
import torch

from support import greedy, ids_of, pair, tiny
from support.products import recording
from xpu_llm import SlowPathWarning, internals

pytestmark = [
    pytest.mark.grad,
    pytest.mark.filterwarnings("ignore:.*training mode:xpu_llm.SlowPathWarning"),
]
IDS = ids_of(2, 11)


def adapted(model, reentrant=False):
    torch.manual_seed(3)
    model.activation_checkpointing_enable({"use_reentrant": reentrant})
    config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    return peft.get_peft_model(model, config).train()


def step(model, autocast):
    with torch.autocast("cpu", enabled=autocast):
        output = model(IDS, labels=IDS, use_cache=False)
    output.loss.backward()
    gradients = [each.grad.flatten() for each in model.parameters() if each.requires_grad]
    return output.logits, torch.cat(gradients)


@pytest.mark.parametrize(
    ("family", "dtype", "autocast", "reentrant"),
    [
        ("llama", torch.bfloat16, True, False),
        ("llama", torch.bfloat16, False, True),
        ("llama", torch.float32, True, True),
        ("starcoder2", torch.bfloat16, True, False),
    ],
    ids=str,
)
def test_products_are_widened_and_dtypes_stay(family, dtype, autocast, reentrant):
    ours, stock = pair(tiny(family).to(dtype), "bf16")
    exact = adapted(copy.deepcopy(stock).float(), reentrant)
    ours, stock = adapted(ours, reentrant), adapted(stock, reentrant)
    with recording() as work:
        logits, gradients = step(ours, autocast)
    with recording() as stock_work:
        expected, stock_gradients = step(stock, autocast)
    assert work.decoded and not work.slow and stock_work.slow
    assert logits.dtype == expected.dtype
    # Both round every result to bfloat16, and neither should be much further from float32.
    _, truth = step(exact, False)
    assert torch.dist(gradients, truth) < 1.5 * torch.dist(stock_gradients, truth)


def test_a_processor_with_the_instructions_uses_them():
    model = adapted(pair(tiny().bfloat16(), "sym_int8")[0])
    with recording() as work, mock.patch.object(internals, "CPU_HAS_BFLOAT16", True):
        step(model, True)
    assert any(each.startswith("mm") for each in work.slow)


def test_the_warning_names_training_and_the_model_is_fused_afterwards(runs):
    model = adapted(pair(tiny(), "sym_int8")[0])
    with pytest.warns(SlowPathWarning, match="training mode"):
        step(model, True)
    greedy(model.eval(), IDS, 1)
    runs.clear()
    greedy(model, IDS, 3)
    assert runs.fused == ["cpu"] * 3
