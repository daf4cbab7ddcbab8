import torch
from ipex_llm.transformers import AutoModelForCausalLM
from transformers import AutoTokenizer

model_path = "HuggingFaceTB/SmolLM2-135M-Instruct"
model = AutoModelForCausalLM.from_pretrained(
    model_path,
    optimize_model=True,
    torch_dtype=torch.bfloat16,
    load_in_low_bit="bf16",
    speculative=True,
    use_cache=True,
)
tokenizer = AutoTokenizer.from_pretrained(model_path)

chat = [{"role": "user", "content": "What is the capital of France?"}]
prompt = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
with torch.inference_mode():
    input_ids = tokenizer(prompt, return_tensors="pt").input_ids
    output = model.generate(input_ids, max_new_tokens=12, th_stop_draft=0.6, do_sample=False)
print(tokenizer.decode(output[0], skip_special_tokens=True))
print(f"{model.n_token_generated} tokens, the first after {model.first_token_time:.2f} s")
