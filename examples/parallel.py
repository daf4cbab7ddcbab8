"""Split a model over two processes, each on its own Intel GPU if there are any.

torchrun --standalone --nproc-per-node 2 examples/parallel.py
"""

import torch.distributed as dist
from transformers import AutoTokenizer
from transformers.distributed import DistributedConfig

from xpu_llm import AutoModelForCausalLM, explain

name = "HuggingFaceTB/SmolLM2-135M-Instruct"
# tp_size would have to divide this model's 9 heads.
split = DistributedConfig(pp_size=2)
model = AutoModelForCausalLM.from_pretrained(name, load_in_4bit=True, distributed_config=split)

tokenizer = AutoTokenizer.from_pretrained(name)
chat = [{"role": "user", "content": "What is the capital of France?"}]
inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
# Every rank makes the same call, and gets the same tokens.
output = model.generate(**inputs.to(model.device), max_new_tokens=20)

if dist.get_rank() == 0:
    print(explain(model), end="\n\n")
    print(tokenizer.decode(output[0, inputs.input_ids.shape[1] :], skip_special_tokens=True))
