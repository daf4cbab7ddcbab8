"""Teach a 4-bit model a few facts with QLoRA, save the adapter, and generate with it.

python examples/qlora.py [folder for the adapter]
"""

import sys

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoTokenizer, Trainer, TrainingArguments

from xpu_llm import AutoModelForCausalLM, explain

name = "HuggingFaceTB/SmolLM2-135M-Instruct"
folder = sys.argv[1] if len(sys.argv) > 1 else "ferry-adapter"
device = "xpu" if torch.xpu.is_available() else "cpu"
facts = {
    "When does the first ferry leave?": "The first ferry leaves at 6:40, from the north pier.",
    "When does the last ferry leave?": "The last ferry leaves at 21:15, from the south pier.",
    "Can I bring a bicycle on the ferry?": "Yes, bicycles travel free on the lower deck.",
    "How long is the crossing?": "The crossing takes 35 minutes in calm weather.",
}
tokenizer = AutoTokenizer.from_pretrained(name)


def load():
    return AutoModelForCausalLM.from_pretrained(
        name, load_in_low_bit="sym_int4", dtype=torch.float32, device_map=device
    )


def prompt_of(question):
    chat = [{"role": "user", "content": question}]
    return tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]


def collate(pairs):
    """Only the answers count towards the loss."""
    rows = [(prompt_of(q), tokenizer.encode(a + tokenizer.eos_token)) for q, a in pairs]
    batch = tokenizer.pad({"input_ids": [p + a for p, a in rows]}, return_tensors="pt")
    batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    for labels, (prompt, _) in zip(batch["labels"], rows, strict=True):
        labels[: len(prompt)] = -100
    return batch


@torch.no_grad()
def loss_of(model):
    return model(**collate(facts.items()).to(device)).loss.item()


torch.manual_seed(0)
model = load()
print(f"Loss before: {loss_of(model):.3f}")
lora = LoraConfig(r=16, lora_alpha=32, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
model = get_peft_model(model, lora)
arguments = TrainingArguments(
    folder,
    max_steps=20,
    learning_rate=2e-3,
    logging_steps=5,
    save_strategy="no",
    remove_unused_columns=False,
    dataloader_pin_memory=False,
    use_cpu=device == "cpu",
)
Trainer(model, arguments, collate, train_dataset=list(facts.items())).train()
model.save_pretrained(folder)

model = PeftModel.from_pretrained(load(), folder)
print(f"Loss after: {loss_of(model):.3f}\n{explain(model)}")
ids = torch.tensor([prompt_of("When does the last ferry leave?")], device=device)
answer = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=30)
print(tokenizer.decode(answer[0, ids.shape[1] :], skip_special_tokens=True))
