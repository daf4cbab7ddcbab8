import torch
from ipex_llm.transformers import AutoModelForCausalLM
from transformers import AutoTokenizer

model_path = "HuggingFaceTB/SmolLM2-135M-Instruct"
model = AutoModelForCausalLM.from_pretrained(
    model_path, load_in_low_bit="sym_int5", mixed_precision=True
)
model.save_low_bit("low-bit")
AutoTokenizer.from_pretrained(model_path).save_pretrained("low-bit")

model = AutoModelForCausalLM.load_low_bit("low-bit", trust_remote_code=True)
tokenizer = AutoTokenizer.from_pretrained("low-bit")
chat = [{"role": "user", "content": "What is the capital of France?"}]
prompt = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
with torch.inference_mode():
    input_ids = tokenizer.encode(prompt, return_tensors="pt")
    output = model.generate(input_ids, max_new_tokens=12)
print(tokenizer.decode(output[0], skip_special_tokens=True))
