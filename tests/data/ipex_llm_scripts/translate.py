import torch
from ipex_llm.transformers import AutoModelForSeq2SeqLM
from transformers import AutoTokenizer

model_path = "google/flan-t5-small"
model = AutoModelForSeq2SeqLM.from_pretrained(
    model_path, load_in_low_bit="sym_int8", optimize_model=False, modules_to_not_convert=["wo"]
)
tokenizer = AutoTokenizer.from_pretrained(model_path)

with torch.inference_mode():
    input_ids = tokenizer.encode(
        "Translate English to German: The house is small.", return_tensors="pt"
    )
    output = model.generate(input_ids, max_new_tokens=12)
print(tokenizer.decode(output[0], skip_special_tokens=True))
