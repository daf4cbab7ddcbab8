"""Writes a chat of everyday questions and a model's greedy answers, as a text for quality.py."""

import argparse
from pathlib import Path

import transformers

import xpu_llm

QUESTIONS = (
    "How do vaccines train the immune system?",
    "Write a Python function that merges two sorted lists, and explain it.",
    "Plan a weekend in Lisbon on a small budget.",
    "Why did the Western Roman Empire fall?",
    "Give me a recipe for lentil soup.",
    "Write a polite email that asks to move a deadline.",
    "Explain compound interest with an example.",
    "Tell a short story about a lighthouse keeper.",
    "What is the difference between TCP and UDP?",
    "How should a beginner train for a 10 km run?",
    "What causes the seasons?",
    "What are the arguments for and against working from home?",
)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="a new file")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    options = parser.parse_args()
    if options.out.exists():
        parser.error(f"{options.out} exists. Name another file.")

    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model, padding_side="left")
    model = xpu_llm.AutoModelForCausalLM.from_pretrained(options.model, load_in_low_bit="sym_int8")
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    inputs = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    ids = model.generate(**inputs, max_new_tokens=200, do_sample=False)
    answers = tokenizer.batch_decode(ids[:, inputs.input_ids.shape[1] :], skip_special_tokens=True)
    for chat, answer in zip(chats, answers, strict=True):
        chat.append({"role": "assistant", "content": answer})
    turns = [turn for chat in chats for turn in chat]
    options.out.write_text(tokenizer.apply_chat_template(turns, tokenize=False), encoding="utf-8")


if __name__ == "__main__":
    main()
