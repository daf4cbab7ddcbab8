"""Answer a question with a GGUF file, whose weights keep their values and their size.

python examples/gguf_file.py [model.gguf]

Without a file, it downloads one of 390 MB from the Hugging Face Hub.
"""

import sys

import torch
from huggingface_hub import hf_hub_download
from transformers import TextStreamer

from xpu_llm import AutoModelForCausalLM, explain

on_the_hub = "HuggingFaceTB/SmolLM2-360M-Instruct-GGUF", "smollm2-360m-instruct-q8_0.gguf"
path = sys.argv[1] if len(sys.argv) > 1 else hf_hub_download(*on_the_hub)
device = "xpu" if torch.xpu.is_available() else "cpu"

# The file also holds the tokenizer and its chat template.
model, tokenizer = AutoModelForCausalLM.from_gguf(path, device_map=device)
print(explain(model), end="\n\n")

chat = [{"role": "user", "content": "What is the capital of France?"}]
inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
streamer = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
model.generate(**inputs.to(device), max_new_tokens=100, streamer=streamer)
