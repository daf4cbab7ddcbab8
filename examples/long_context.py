"""Find one fact in a long text, with a normal cache and with an FP8 one of about half the size.

python examples/long_context.py
"""

import torch
from transformers import AutoTokenizer

from xpu_llm import AutoModelForCausalLM

name = "HuggingFaceTB/SmolLM2-135M-Instruct"
device = "xpu" if torch.xpu.is_available() else "cpu"
tokenizer = AutoTokenizer.from_pretrained(name)

log = ["The ferry left on time. The sea was calm. The crew washed the deck."] * 240
log.insert(len(log) // 2, "The code of the harbour gate is 7291. Remember it.")
inputs = tokenizer(" ".join([*log, "The code of the harbour gate is"]), return_tensors="pt")
length = inputs.input_ids.shape[1]
print(f"The text has {length:,} tokens.")

for kv_cache in ("normal", "fp8"):
    model = AutoModelForCausalLM.from_pretrained(
        name, load_in_low_bit="sym_int4", kv_cache=kv_cache, device_map=device
    )
    output = model.generate(**inputs.to(device), max_new_tokens=5, return_dict_in_generate=True)
    # Earlier versions of Transformers use the second name.
    cache = output["cache" if "cache" in output else "past_key_values"]
    answer = tokenizer.decode(output.sequences[0, length:]).strip()
    print(f"The {kv_cache} cache takes {cache.nbytes / 1e6:.0f} MB, and the code is {answer}")
