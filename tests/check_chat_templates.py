"""Holds the server's styles of reasoning and tool calls to real chat templates.

python tests/check_chat_templates.py LLAMA_CPP

LLAMA_CPP is its source, whose models/templates has those of many models. Each template writes
an answer with calls, which the server must read back and its grammar allow. The server must also
take an agent's history, and lose none of it.
"""

import sys
from pathlib import Path

from support.styles import (
    ARGUMENTS,
    QUESTION,
    TOOLS,
    allows,
    byte_tokenizer,
    model_of,
    read,
)
from xpu_llm.importers.gguf.header import read_header
from xpu_llm.importers.gguf.tokenizer import Vocabulary
from xpu_llm.prompts.tool_turns import fitted
from xpu_llm.serving.model import Chat

# By the start of a file's name.
EXPECTED = {
    "Bielik": "Hermes",
    "ByteDance-Seed": "Seed",
    "GLM-4.6": "GLM",
    "GLM-4.7": "GLM",
    "MiniMax-M2": "MiniMax M2",
    "Mistral-Small-3.2": "Mistral with ids",
    "NVIDIA-Nemotron-3": "Qwen XML",
    "NVIDIA-Nemotron-Nano-v2": "Nemotron Nano 2",
    "NousResearch-Hermes": "Hermes",
    "Qwen-Q": "Hermes",
    "Qwen3-Coder": "Qwen XML",
    "Qwen3.5": "Qwen XML",
    "StepFun3.5": "Qwen XML",
    # It writes calls only for a `content` of None, which Transformers never passes on.
    "deepseek-ai-DeepSeek-R1-Distill-Llama": None,
    "deepseek-ai-DeepSeek-R1-Distill-Qwen": "DeepSeek R1",
    "deepseek-ai-DeepSeek-V3.1": "DeepSeek V3.1",
    "deepseek-ai-DeepSeek-V3.2": "DeepSeek V3.2",
    "deepseek-ai-DeepSeek-V4": "DeepSeek V4",
    "google-gemma-2": None,
    "google-gemma-4": "Gemma",
    "HuggingFaceTB-SmolLM3": None,
    "ibm-granite-granite-4": "Hermes",
    "meta-llama": "Llama 3",
    "microsoft-Phi-3.5": None,
    "mistralai-Ministral-3": "Mistral",
    "mistralai-Mistral-Nemo": "Mistral list",
    "openai-gpt-oss": "gpt-oss",
    "unsloth-mistral-Devstral": "Mistral",
}
VOCABULARIES = {
    "google-gemma-4-31B-it": "gemma-4",
    "meta-llama-Llama-3.1-8B-Instruct": "llama-bpe",
    "Qwen-Qwen2.5-7B-Instruct": "qwen2",
    "Qwen3.5-4B": "qwen35",
}


def called(*calls, prefix="call_of_another_server_", **more):
    calls = [
        {"id": f"{prefix}{i}", "type": "function", "function": {"name": name, "arguments": values}}
        for i, (name, values) in enumerate(calls)
    ]
    results = [
        {"role": "tool", "tool_call_id": c["id"], "content": f"result_{c['id'][-1]}"} for c in calls
    ]
    return [{"role": "assistant", "content": "", "tool_calls": calls} | more, *results]


def check_history(model):
    messages = [{"role": "system", "content": "rule_1"}, QUESTION]
    calls = ("get", {"city": "city_1"}), ("get", {"city": "city_2"})
    messages += called(*calls, content="text", reasoning_content="thought")
    messages += [{"role": "assistant", "content": "answer_1"}]
    messages += [{"role": "developer", "content": "rule_2"}, {"role": "user", "content": "again"}]
    messages += [*called(("get_time", {}), prefix="later_"), {"role": "user", "content": "aside"}]
    text = model.engine.tokenizer.decode(model.chat_prompt(Chat(messages, TOOLS)).ids)
    words = "rule_1 rule_2 Well? city_1 city_2 result_0 result_1 answer_1 again aside get_time"
    lost = [each for each in words.split() if each not in text]
    assert not lost, lost


def check_answer(model):
    style, habits = model._style, model._encoder.habits
    calls = [("get", ARGUMENTS), ("get_time", {})][: 1 + habits.has_parallel_calls]
    messages = [QUESTION, *called(*calls, reasoning_content="Hm.")]
    text = habits.render(*fitted(messages, TOOLS, habits, style.calls.write), {})
    text = text[text.rindex("Well?") : text.index("result_0")]
    # From the first call to the last one's end.
    start = "<|channel|>analysis" if style.is_harmony else style.calls.trigger
    answer = text[text.index('{"name' if style.calls.is_bare else start) :]
    end = (style.calls.ending or style.calls.closing).rpartition("\n")[2] or "}"
    answer = answer[: answer.rindex(end, 0, answer.find("</s>")) + len(end)]
    for reasons in False, True:
        chat = Chat([QUESTION], TOOLS, reasons=reasons)
        prompt = model.chat_prompt(chat)
        thought = ""
        if prompt.decoder().part == "reasoning":
            thought = f"Hm.\n{style.think[1]}\n\n"
        found = read(model, prompt, thought + answer)
        assert found == ("Hm." * bool(thought or style.is_harmony), "", calls), (answer, found)
        forced = thought + answer
        if style.is_harmony:
            # Its template puts a call's recipient before the channel, and the model after it.
            forced = answer[: answer.index(" to=")] + style.calls.write("get", '{"city": "a"}')
        chat.tool_choice = "required"
        # Seed's template writes values as Python does.
        assert style.name == "Seed" or allows(model, model.chat_prompt(chat), forced), forced


def tokenizers_for(path, models):
    template = path.read_text("utf-8")
    yield "with tokens", byte_tokenizer(template)
    yield "without tokens", byte_tokenizer(template, has_tokens=False)
    if name := VOCABULARIES.get(path.stem):
        header = read_header(models / f"ggml-vocab-{name}.gguf")
        tokenizer = Vocabulary(header).tokenizer(header.values["general.architecture"], 4096)
        tokenizer.chat_template = template
        yield "with its vocabulary", tokenizer


def main():
    failures, models = 0, Path(sys.argv[1]) / "models"
    for start, expected in EXPECTED.items():
        paths = sorted(models.glob(f"templates/{start}*.jinja"))
        assert paths, start
        for path in paths:
            for kind, tokenizer in tokenizers_for(path, models):
                try:
                    model = model_of(tokenizer)
                    assert model._style.name == expected, model._style.name
                    check_history(model)
                    if expected:
                        check_answer(model)
                except Exception as error:
                    failures += 1
                    print(f"FAILED {path.stem}, {kind}: {error!r:.500}")
            print(f"{path.stem}: {expected}")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
