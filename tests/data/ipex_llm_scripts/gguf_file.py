import torch
from ipex_llm.transformers import AutoModelForCausalLM

model, tokenizer = AutoModelForCausalLM.from_gguf("model.gguf", low_bit="sym_int4")

chat = [{"role": "user", "content": "What is the capital of France?"}]
prompt = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
with torch.inference_mode():
    input_ids = tokenizer.encode(prompt, return_tensors="pt")
    output = model.generate(input_ids, max_new_tokens=12)
print(tokenizer.decode(output[0], skip_special_tokens=True))
