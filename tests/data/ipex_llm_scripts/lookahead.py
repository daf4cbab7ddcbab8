import os

import torch
from ipex_llm.transformers import AutoModelForCausalLM
from transformers import AutoTokenizer, TextStreamer

os.environ["IPEX_LLM_QUANTIZE_KV_CACHE"] = "1"
model_path = "HuggingFaceTB/SmolLM2-135M-Instruct"
model = AutoModelForCausalLM.from_pretrained(model_path, load_in_low_bit="fp8")
tokenizer = AutoTokenizer.from_pretrained(model_path)

chat = [{"role": "user", "content": "What is the capital of France?"}]
prompt = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
with torch.inference_mode():
    input_ids = tokenizer.encode(prompt, return_tensors="pt")
    streamer = TextStreamer(tokenizer, skip_prompt=True)
    model.generate(
        input_ids, lookahead=3, max_matching_ngram_size=2, max_new_tokens=12, streamer=streamer
    )
