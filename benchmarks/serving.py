"""Times `xpu-llm serve` over HTTP, in alternating runs.

    python benchmarks/serving.py --llama-server PATH --prepare
    python benchmarks/serving.py --llama-server PATH

`--prepare` only converts the models, which are kept on disk. Name rows to run only those.
"""

import argparse
import json
import socket
import subprocess
import sys
import tempfile
import threading
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from itertools import count, pairwise
from pathlib import Path
from statistics import median

import psutil
import torch
import transformers

import xpu_llm
from chat_text import QUESTIONS
from engines import PASSAGE
from gguf_files import FOLDER
from random_models import files_of

# Each with the fewest layers that have every kind in its share.
RANDOM = {"dense": ("qwen3", 4), "sliding": ("gemma3_text", 6), "hybrid": ("qwen3_5_text", 8)}
STORY = "Write a long story about a lighthouse keeper, in many chapters."
CHAPTER = {
    "type": "object",
    "properties": {"title": {"type": "string"}, "pages": {"type": "integer"}},
    "required": ["title", "pages"],
    "additionalProperties": False,
}
SCHEMA = {"name": "book", "schema": {"type": "array", "items": CHAPTER, "minItems": 50}}
_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def said(*texts):
    roles = "user", "assistant"
    return [{"role": roles[index % 2], "content": text} for index, text in enumerate(texts)]


class Server:
    def __init__(self, stack, *command):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        self._url = f"http://127.0.0.1:{port}"
        self._log = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        command = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
        self._process = subprocess.Popen(command, stdout=self._log, stderr=self._log)
        stack.enter_context(self._process), stack.callback(self._process.kill)

    def warm_up(self):
        while self._process.poll() is None:
            with suppress(OSError), _OPENER.open(f"{self._url}/health"):
                break
            time.sleep(0.2)
        else:
            self._log.seek(0)
            raise SystemExit(self._log.read().decode(errors="replace"))
        self.ask(said("Hello."), 8)

    def _post(self, messages, new, **fields):
        body = {
            "model": "timed",
            "messages": messages,
            "max_tokens": new,
            "temperature": 0,
        } | fields
        url, headers = f"{self._url}/v1/chat/completions", {"Content-Type": "application/json"}
        return _OPENER.open(urllib.request.Request(url, json.dumps(body).encode(), headers))

    def ask(self, messages, new, **fields):
        """The seconds, and the reply."""
        start = time.perf_counter()
        with self._post(messages, new, **fields) as reply:
            return time.perf_counter() - start, json.load(reply)

    def stream(self, new, usage, **fields):
        """When each piece of a story comes."""
        fields |= {"stream": True, "stream_options": {"include_usage": True}}
        with self._post(said(STORY), new, **fields) as reply:
            for line in filter(lambda line: line.startswith(b"data: {"), reply):
                chunk = json.loads(line[6:])
                usage |= chunk.get("usage") or {}
                if any(each["delta"].get("content") for each in chunk["choices"]):
                    yield time.perf_counter()

    def rate(self, new, **fields):
        first, *_, last = self.stream(new, usage := {}, **fields)
        return (usage["completion_tokens"] - 1) / (last - first)


def converted(name):
    folder = FOLDER / f"served-{Path(name).name}-sym_int4"
    if not folder.exists():
        FOLDER.mkdir(exist_ok=True)
        model = xpu_llm.AutoModelForCausalLM.from_pretrained(name, load_in_low_bit="sym_int4")
        model.save_low_bit(folder)
    return folder


def as_gguf(name):
    """Unlike the other benchmarks' files, it has a tokenizer, which must be of SmolLM2's kind."""
    if not (path := FOLDER / f"served-{Path(name).name}-Q4_0.gguf").exists():
        from to_gguf import write_gguf

        write_gguf(name, path, "Q4_0", "smollm")
    return path


class Rows:
    def __init__(self, options, stack):
        self.options, rows, self._numbers = options, set(options.rows), count(1000)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
        folder = converted(options.model) if rows - {"turns"} else None
        kinds = {each: each for each in options.turn_model or ()} if "turns" in rows else {}
        if "turns" in rows and not kinds:
            kinds = {kind: files_of(*RANDOM[kind])[0] for kind in RANDOM}
        if "eight" in rows and options.llama_server:
            options.gguf = options.gguf or as_gguf(options.model)
        if options.prepare:
            raise SystemExit

        def ours(model):
            place = "--device", options.device, "--threads", options.threads
            names = "--tokenizer", options.model, "--name", "timed"
            serve = sys.executable, "-m", "xpu_llm", "serve", model
            return Server(stack, *serve, *place, *names, "--cache-tokens", 8192)

        self.ours, self.llama = folder and ours(folder), None
        self.kinds = {kind: ours(model) for kind, model in kinds.items()}
        if "eight" in rows and options.llama_server:
            sizes = "--parallel", 8, "--ctx-size", 4096, "--threads", options.threads
            self.llama = Server(stack, options.llama_server, "--model", options.gguf, *sizes)
        if rows & {"one", "prompt"}:
            self.model = xpu_llm.AutoModelForCausalLM.from_pretrained(folder).to(options.device)
            self._generate(said("Hello."), 8)
        for server in filter(None, [self.ours, self.llama, *self.kinds.values()]):
            server.warm_up()

    def _text(self, tokens):
        """No cache has its start."""
        ids = self.tokenizer.encode(f"{PASSAGE}\n" * (tokens // 50))[: tokens - 40]
        return f"{next(self._numbers)}. {self.tokenizer.decode(ids)}"

    def _generate(self, messages, new):
        inputs = self.tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_tensors="pt"
        ).to(self.model.device)
        start = time.perf_counter()
        self.model.generate(**inputs, max_new_tokens=new, do_sample=False, eos_token_id=None).cpu()
        return time.perf_counter() - start

    def _compare(self, title, runs, goal, **ways):
        """The median of each way, and of its ratios to the last within a run."""
        names, results = list(ways), []
        for run in range(self.options.runs or runs):
            results.append({name: ways[name]() for name in names[:: -1 if run % 2 else 1]})
        print(f"{title} ({goal})")
        for name in names:
            ratios = sorted(each[name] / each[names[-1]] for each in results)
            spread = f"{median(ratios):.3f}x ({ratios[0]:.3f} to {ratios[-1]:.3f})"
            value = median(each[name] for each in results)
            print(f"  {name:16}{value:9.2f}  {spread * (name != names[-1])}", flush=True)

    def turns(self):
        for kind, server in self.kinds.items():
            runs = []
            for _ in range(self.options.runs or 2):
                text = self._text(self.options.history)
                first, _ = server.ask(said(text), 1)
                # Not the model's own answer, as when a template has rewritten it.
                second, reply = server.ask(said(text, "It is about a journey.", QUESTIONS[0]), 1)
                runs.append((second / first, first, second))
            (ratio, first, second), usage = max(runs), reply["usage"]
            cached = usage["prompt_tokens_details"]["cached_tokens"]
            print(
                f"First token, {kind} (at most 0.1x): {first:.2f} s, then {second:.3f} s,", end=" "
            )
            print(f"{ratio:.3f}x at worst, with {cached} of {usage['prompt_tokens']} tokens cached")

    def one(self):
        new = self.options.new

        def generate():
            return (new - 1) / (self._generate(said(STORY), new) - self._generate(said(STORY), 1))

        # A request with a seed gets no drafts.
        ways = {
            "served": lambda: self.ours.rate(new),
            "no drafts": lambda: self.ours.rate(new, seed=0),
        }
        self._compare("One client, tokens/s", 5, "at least 0.95x", **ways, generate=generate)

    def prompt(self):
        size = self.options.history // 6
        self._compare(
            f"A lone prompt of {size} tokens, seconds",
            2,
            "about 1x",
            served=lambda: self.ours.ask(said(self._text(size)), 1)[0],
            generate=lambda: self._generate(said(self._text(size)), 1),
        )

    def eight(self):
        def rate(server):
            chats = [said(f"{next(self._numbers)}. {each} Be thorough.") for each in QUESTIONS[:8]]
            start = time.perf_counter()
            with ThreadPoolExecutor(8) as pool:
                replies = list(pool.map(lambda chat: server.ask(chat, self.options.new)[1], chats))
            tokens = sum(each["usage"]["completion_tokens"] for each in replies)
            return tokens / (time.perf_counter() - start)

        others = {"llama-server": lambda: rate(self.llama)} if self.llama else {}
        title = "Eight clients, tokens/s with their prompts"
        self._compare(title, 3, "at least 1.5x", served=lambda: rate(self.ours), **others)

    def schema(self):
        new, form = self.options.new, {"type": "json_schema", "json_schema": SCHEMA}
        self.ours.ask(said(STORY), 1, response_format=form)
        self._compare(
            "A JSON schema, tokens/s",
            3,
            "at least 0.9x",
            schema=lambda: self.ours.rate(new, seed=0, response_format=form),
            free=lambda: self.ours.rate(new, seed=0),
        )

    def pause(self):
        text, moments, before = self._text(self.options.history), [], 24
        long = threading.Thread(target=lambda: taken.append(self.ours.ask(said(text), 1)[0]))
        taken, endless = [], {str(self.tokenizer.eos_token_id): -100}
        for moment in self.ours.stream(3000, {}, seed=0, logit_bias=endless):
            moments.append(moment)
            if len(moments) == before:
                long.start()
            if taken:
                break
        long.join()
        gaps = [after - earlier for earlier, after in pairwise(moments)]
        usual, longest = median(gaps[: before - 1]), max(gaps[before - 1 :])
        print(f"The longest pause (at most 10x): {longest:.3f} s, {longest / usual:.1f}x", end=" ")
        print(f"a usual token, while {self.options.history} tokens took {taken[0]:.1f} s")


def main():
    rows = ["one", "schema", "prompt", "eight", "turns", "pause"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", default=rows, help=", ".join(rows))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--turn-model", action="append", help="in place of the random models")
    parser.add_argument("--llama-server", help="the program's path")
    parser.add_argument("--gguf", help="for llama-server; by default, the model as Q4_0")
    parser.add_argument("--history", type=int, default=4000, help="tokens in a long prompt")
    parser.add_argument("--new", type=int, default=64, help="tokens in an answer")
    parser.add_argument("--runs", type=int, help="by default, from 2 to 5, by the row")
    parser.add_argument("--threads", type=int, default=psutil.cpu_count(logical=False))
    parser.add_argument("--device", default="cpu", help="cpu, xpu or xpu:N")
    parser.add_argument("--prepare", action="store_true")
    options = parser.parse_args()
    if set(options.rows) - set(rows):
        parser.error(f"The rows are {', '.join(rows)}.")
    torch.set_num_threads(options.threads)
    transformers.logging.disable_progress_bar()
    with ExitStack() as stack:
        timed = Rows(options, stack)
        for row in options.rows:
            getattr(timed, row)()


if __name__ == "__main__":
    main()
