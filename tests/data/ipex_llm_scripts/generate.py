import torch
from ipex_llm.transformers import AutoModelForCausalLM
from transformers import AutoTokenizer

model_path = "HuggingFaceTB/SmolLM2-135M-Instruct"
device = "xpu" if torch.xpu.is_available() else "cpu"
model = AutoModelForCausalLM.from_pretrained(
    model_path,
    load_in_4bit=True,
    optimize_model=True,
    trust_remote_code=True,
    use_cache=True,
    cpu_embedding=True,
)
model = model.half().to(device)
tokenizer = AutoTokenizer.from_pretrained(model_path, trust_remote_code=True)

chat = [{"role": "user", "content": "What is the capital of France?"}]
prompt = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
with torch.inference_mode():
    input_ids = tokenizer.encode(prompt, return_tensors="pt").to(device)
    output = model.generate(input_ids, max_new_tokens=12)
print(tokenizer.decode(output[0].cpu(), skip_special_tokens=True))
