"""Runs real clients against `xpu-llm serve` on this machine: LangChain, lm-eval and the agent Pi.

python tests/check_clients.py FOLDER [langchain] [lm-eval] [pi]

It installs each into FOLDER, once. Pi needs npm and Node.js 20.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

MODEL, FORMAT, KEY = "HuggingFaceTB/SmolLM2-135M-Instruct", "sym_int8", "a-key"
# The clients must reach nothing but this server.
QUIET = {
    "HF_DATASETS_OFFLINE": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "LANGSMITH_TRACING": "false",
    "NO_PROXY": "127.0.0.1",
    "OPENAI_API_KEY": KEY,
    "PI_OFFLINE": "1",
    "PI_SKIP_VERSION_CHECK": "1",
    "PI_TELEMETRY": "0",
}
FACTS = [
    ("The capital of France is", "Paris", "Rome", "a café in Kraków"),
    ("Two plus two equals", "four", "seven", "twenty-two"),
    ("Water freezes at zero degrees", "Celsius", "north", "of freedom"),
    ("The largest planet of the solar system is", "Jupiter", "Mars", "the Moon"),
    ("The author of Hamlet is", "William Shakespeare", "Jane Austen", "Homer"),
    ("The atomic number of tungsten is", "74", "47", "29"),
]
# A model this small does not choose to call a tool, so this has Pi's first request force a call.
FORCING = """export default (pi) => {
  let isFirst = true;
  pi.on("before_provider_request", ({ payload }) => {
    if (!isFirst) return;
    isFirst = false;
    const copy = JSON.parse(JSON.stringify(payload)), [tool] = copy.tools;
    const schema = tool.input_schema ?? (tool.function ?? tool).parameters;
    schema.properties = { path: { const: "note.txt" } };
    const named = tool.function ? { function: { name: "read" } } : { name: "read" };
    return { ...copy, tool_choice: { type: tool.input_schema ? "tool" : "function", ...named } };
  });
};"""


def install(folder, *packages):
    if not folder.exists():
        pip = [sys.executable, "-m", "pip", "install", "-q", "--target", folder]
        subprocess.run([*pip, *packages], check=True)
    # Last, so that the project's own packages stay as they are.
    sys.path.append(str(folder))


@contextmanager
def server(log):
    line = [sys.executable, "-m", "xpu_llm", "serve", MODEL, "--name=smol", "--port=0"]
    line += [f"--low-bit={FORMAT}", "--dtype=float32", "--device=cpu", f"--api-key={KEY}"]
    with log.open("w") as file, subprocess.Popen(line, stdout=file, stderr=file) as process:
        try:
            while not (found := re.search(r"at (http://127\.0\.0\.1:\d+)/v1\n", log.read_text())):
                assert process.poll() is None, log.read_text()
                time.sleep(0.2)
            yield found[1]
        finally:
            process.terminate()
            print(log.read_text())


def check_langchain(url, folder, scratch):
    install(folder, "langchain-openai==1.8.11", "langchain-anthropic==1.9.3")
    from langchain_anthropic import ChatAnthropic
    from langchain_core.tools import tool
    from langchain_openai import ChatOpenAI, OpenAI, OpenAIEmbeddings
    from pydantic import BaseModel

    class Capital(BaseModel):
        """A country's capital."""

        city: Literal["Paris", "Rome", "Oslo"]

    @tool
    def weather(city: Literal["Paris", "Oslo"]) -> str:
        """The weather in a city."""
        return f"It snows in {city}."

    shared = {"model": "smol", "api_key": KEY, "base_url": f"{url}/v1", "max_retries": 0}
    question = "What is the capital of France?"
    for model in (
        ChatOpenAI(**shared, max_tokens=40),
        ChatOpenAI(**shared, max_tokens=40, use_responses_api=True),
        ChatAnthropic(**shared | {"base_url": url}, max_tokens=40),
    ):
        answer = model.invoke(question)
        assert "Paris" in answer.text and answer.usage_metadata["output_tokens"]
        assert "".join(each.text for each in model.stream(question)) == answer.text
        for method in "json_schema", "function_calling":
            assert isinstance(
                model.with_structured_output(Capital, method=method).invoke(question), Capital
            )
        messages = ["What is the weather in Oslo?"]
        messages.append(model.bind_tools([weather], tool_choice="weather").invoke(messages))
        messages += map(weather.invoke, messages[-1].tool_calls)
        assert "It snows" in messages[2].text
        assert (
            model.bind_tools([weather])
            .invoke(messages)
            .usage_metadata["input_token_details"]["cache_read"]
        )
    texts = OpenAI(**shared, max_tokens=3, temperature=0).batch([FACTS[0][0], FACTS[3][0]])
    assert "Paris" in texts[0] and texts[0] != texts[1], texts
    vectors = OpenAIEmbeddings(**shared, check_embedding_ctx_length=False).embed_documents(texts)
    assert len(vectors) == 2 and vectors[0] != vectors[1]


def tasks_of(scratch):
    rows = [{"question": question, "choices": choices} for question, *choices in FACTS]
    (data := scratch / "facts.json").write_text(json.dumps(rows))
    shared = {
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(data)}, "cache_dir": str(scratch)},
        "test_split": "test",
        "doc_to_text": "{{question}}",
        "doc_to_target": "{{choices[0]}}",
    }
    own = {
        "multiple_choice": {"doc_to_choice": "choices", "doc_to_target": 0},
        "loglikelihood": {"doc_to_target": " {{choices[0]}}"},
        "loglikelihood_rolling": {
            "doc_to_text": "",
            "doc_to_target": "{{question}} {{choices[0]}}",
        },
        "generate_until": {"generation_kwargs": {"until": [".", "\n"], "max_gen_toks": 8}},
    }
    return [shared | more | {"task": kind, "output_type": kind} for kind, more in own.items()]


def leaves(value):
    return (
        [x for each in value for x in leaves(each)] if isinstance(value, list | tuple) else [value]
    )


def check_lm_eval(url, folder, scratch):
    install(folder, "lm-eval[api]==0.4.13")
    from lm_eval import simple_evaluate
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    from xpu_llm.cli.model import ModelOptions

    def evaluated(model, arguments=None):
        options = {"task_manager": TaskManager(include_defaults=False), "bootstrap_iters": 0}
        return simple_evaluate(model, arguments, tasks_of(scratch), **options)

    served = evaluated(
        "local-completions",
        f"model=smol,tokenizer={MODEL},tokenizer_backend=huggingface,"
        f"base_url={url}/v1/completions,batch_size=4",
    )
    model, tokenizer = ModelOptions(MODEL, FORMAT, device="cpu", dtype="float32").load()
    own = evaluated(HFLM(model, tokenizer=tokenizer, backend="causal"))
    for task, samples in own["samples"].items():
        expected, found = (
            leaves([s["resps"] for s in each]) for each in (samples, served["samples"][task])
        )
        gaps = [abs(a - b) for a, b in zip(expected, found, strict=True) if isinstance(a, float)]
        print(
            task, "largest gap", max(gaps, default=0), own["results"][task], served["results"][task]
        )
        exact = [[x for x in each if not isinstance(x, float)] for each in (expected, found)]
        assert expected and exact[0] == exact[1] and max(gaps, default=0) < 1e-3, (expected, found)


def check_pi(url, folder, scratch):
    if not folder.exists():
        npm = ["npm", "install", "--ignore-scripts", "--no-audit", "--no-fund", "--omit=optional"]
        subprocess.run(
            [*npm, "--prefix", folder, "@mariozechner/pi-coding-agent@0.73.1"], check=True
        )
    models = [{"id": "smol", "contextWindow": 8192, "maxTokens": 60, "reasoning": True}]
    apis = {"openai-completions": "/v1", "openai-responses": "/v1", "anthropic-messages": ""}
    providers = {
        api: {"baseUrl": url + path, "api": api, "apiKey": KEY, "models": models}
        for api, path in apis.items()
    }
    (scratch / "models.json").write_text(json.dumps({"providers": providers}))
    # It keeps more tokens free than this model's context has.
    (scratch / "settings.json").write_text(json.dumps({"compaction": {"enabled": False}}))
    (scratch / "note.txt").write_text("The word is marmalade.")
    (scratch / "forcing.js").write_text(FORCING)
    places = {"PATH": os.environ["PATH"], "HOME": scratch, "PI_CODING_AGENT_DIR": scratch}
    for api in apis:
        line = [folder / "node_modules/.bin/pi", "--offline", "--mode", "json", "--no-session"]
        line += ["--no-context-files", "--no-skills", "--tools", "read", "-e", "forcing.js"]
        line += ["--thinking", "off", "--model", f"{api}/smol", "-p", "What word is in note.txt?"]
        options = {
            "cwd": scratch,
            "env": QUIET | places,
            "stdin": subprocess.DEVNULL,
            "timeout": 120,
        }
        events = map(json.loads, subprocess.check_output(line, **options).splitlines())
        messages = [each["message"] for each in events if each["type"] == "message_end"]
        _, call, result, answer, *_ = messages
        print(api, answer["content"], answer["usage"])
        assert call["stopReason"] == "toolUse" and "marmalade" in result["content"][0]["text"], (
            messages
        )
        assert answer["stopReason"] != "error" and answer["usage"]["cacheRead"] > 0, answer


CHECKS = {"langchain": check_langchain, "lm-eval": check_lm_eval, "pi": check_pi}


def main():
    os.environ.update(QUIET)
    folder, names = Path(sys.argv[1]).resolve(), sys.argv[2:] or list(CHECKS)
    with tempfile.TemporaryDirectory() as scratch, server(Path(scratch, "log")) as url:
        for name in names:
            CHECKS[name](url, folder / name, Path(scratch))
            print(f"{name}: passed", flush=True)


if __name__ == "__main__":
    main()
