import torch
from ipex_llm import optimize_model
from ipex_llm.optimize import load_low_bit, low_memory_init
from transformers import AutoModelForCausalLM, AutoTokenizer

model_path = "HuggingFaceTB/SmolLM2-135M-Instruct"
model = AutoModelForCausalLM.from_pretrained(model_path, torch_dtype="auto", low_cpu_mem_usage=True)
model = optimize_model(model, low_bit="sym_int8")
model.save_low_bit("low-bit")

with low_memory_init():
    model = AutoModelForCausalLM.from_pretrained("low-bit", torch_dtype="auto")
model = load_low_bit(model, "low-bit")
tokenizer = AutoTokenizer.from_pretrained(model_path)
chat = [{"role": "user", "content": "What is the capital of France?"}]
prompt = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
with torch.inference_mode():
    input_ids = tokenizer.encode(prompt, return_tensors="pt")
    output = model.generate(input_ids, max_new_tokens=12)
print(tokenizer.decode(output[0], skip_special_tokens=True))
