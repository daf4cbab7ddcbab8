import torch
from ipex_llm.transformers import AutoModel
from transformers import AutoTokenizer

model_path = "openai-community/gpt2"
model = AutoModel.from_pretrained(model_path, load_in_low_bit="asym_int4")
tokenizer = AutoTokenizer.from_pretrained(model_path)


def embed(text):
    with torch.inference_mode():
        return model(**tokenizer(text, return_tensors="pt")).last_hidden_state[0, -1]


query = embed("She adopted a small puppy")
texts = ["Interest rates rose by three percent", "He brought home a young dog"]
print(min(texts, key=lambda text: torch.dist(embed(text), query)))
