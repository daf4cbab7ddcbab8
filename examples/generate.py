"""Answer a question with a 4-bit model, on an Intel GPU if there is one.

python examples/generate.py ["a question"]
"""

import sys

import torch
from transformers import AutoTokenizer, TextStreamer

from xpu_llm import AutoModelForCausalLM, explain

name = "HuggingFaceTB/SmolLM2-135M-Instruct"
question = " ".join(sys.argv[1:]) or "What is the capital of France?"
device = "xpu" if torch.xpu.is_available() else "cpu"

model = AutoModelForCausalLM.from_pretrained(name, load_in_low_bit="sym_int4", device_map=device)
print(explain(model), end="\n\n")

tokenizer = AutoTokenizer.from_pretrained(name)
chat = [{"role": "user", "content": question}]
inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
streamer = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
model.generate(**inputs.to(device), max_new_tokens=100, streamer=streamer)
