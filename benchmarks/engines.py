"""The programs that are compared. Each lives in a process of its own, with its own threads."""

import copy
import inspect
import json
import multiprocessing.spawn
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import psutil

PASSAGE = (
    "The lighthouse keeper climbed the stairs at dusk, trimmed the wick, and wrote the weather in "
    "his book. A fishing boat came round the point with its lamps already lit, and two gulls "
    "followed it into the harbour. By midnight the wind had turned to the north, rain beat on the "
    "glass, and he made a second pot of tea to see him through until the morning ferry."
)


@dataclass(frozen=True)
class Work:
    """Run `prompt` tokens after `context` cached ones, and then generate `new` tokens."""

    prompt: int = 1
    new: int = 1
    context: int = 0
    batch: int = 1
    sampled: bool = False
    kv_cache: str = "normal"
    method: str = "rate"
    """The engine's method that times it."""
    drafts: int | None = None
    ids: tuple[int, ...] = ()
    """What llama.cpp is fed, where that matters: it chooses no tokens itself."""

    @property
    def tokens(self):
        """Those that count towards the rate."""
        return self.batch * (self.prompt if self.new == 1 else self.new)


@dataclass(frozen=True)
class Cost:
    """Of one token."""

    weights: float
    """Those that it is multiplied by."""
    bytes: float
    """What it reads of them and of the cache, if it is decoded alone."""


def token_ids(count):
    return [100 + index * 7919 % 30000 for index in range(count)]


def peak_memory():
    """The most that this process has had resident, in bytes."""
    status = Path("/proc/self/status")
    if not status.exists():
        return psutil.Process().memory_info().peak_wset
    line = next(line for line in status.read_text().splitlines() if line.startswith("VmHWM"))
    return 1024 * int(line.split()[1])


class Engine:
    def __init__(self, path, threads, device):
        self.path, self.threads, self.device = str(path), threads, device
        self._prefixes = {}
        self._before = psutil.Process().memory_info().rss

    def memory_growth(self):
        """How far peak memory has risen since the imports."""
        return peak_memory() - self._before

    def load_from(self, path):
        """Changes the model, which is quicker than starting another process."""
        self.path, self.model, self._prefixes = str(path), None, {}
        self.load()

    def time_to_first_token(self):
        self.model = None
        start = time.perf_counter()
        self.load()
        self.rate(Work(prompt=8))
        return time.perf_counter() - start


class Stock(Engine):
    """Transformers, in the checkpoint's dtype, timed around the whole of `generate`."""

    def __init__(self, path, threads, device, dtype="auto"):
        import torch
        import transformers
        import transformers.models.llama.modeling_llama

        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        torch.set_num_threads(threads)
        self.torch, self.transformers, self.dtype = torch, transformers, dtype
        super().__init__(path, threads, device)

    def load(self):
        auto = self.transformers.AutoModelForCausalLM
        self.model = auto.from_pretrained(self.path, device_map=self.device, dtype=self.dtype)

    def new_cache(self, work):
        return self.transformers.DynamicCache(config=self.model.config)

    def _generate(self, ids, new, **options):
        mask = self.torch.ones_like(ids)
        return self.model.generate(
            ids, attention_mask=mask, max_new_tokens=new, eos_token_id=None, **options
        ).cpu()

    def _cached(self, work, ids):
        """The keyword that gives `generate` or a forward a cache as long as `ids`.

        It holds noise, which costs a decode step the same, and spares minutes of prefill.
        """
        is_renamed = "cache" in inspect.signature(self.model.forward).parameters
        name = "cache" if is_renamed else "past_key_values"
        if work not in self._prefixes:
            self._prefixes[work] = cache = self.new_cache(work)
            config = self.model.config
            shape = len(ids), config.num_key_value_heads, ids.shape[1], config.head_dim
            for layer in range(config.num_hidden_layers):
                noise = self.torch.randn(2, *shape).to(self.device, self.model.dtype)
                cache.update(*noise, layer)
        return {name: copy.deepcopy(self._prefixes[work])}

    def _time(self, work, ids, **options):
        start = time.perf_counter()
        self.output = self._generate(ids, work.new, do_sample=work.sampled, **options)
        seconds = time.perf_counter() - start
        assert self.output.shape[1] == ids.shape[1] + work.new
        return work.tokens / seconds

    def _ids(self, work):
        ids = self.torch.tensor(token_ids(work.context + work.prompt), device=self.device)
        return ids.repeat(work.batch, 1)

    def rate(self, work):
        ids = self._ids(work)
        options = {"top_k": 50, "top_p": 0.9, "repetition_penalty": 1.1} if work.sampled else {}
        if work.context:
            options |= self._cached(work, ids[:, : work.context])
        return self._time(work, ids, **options)


class Ours(Stock):
    def __init__(self, path, threads, device, low_bit="sym_int4", mixed_precision=False):
        import warnings

        import xpu_llm

        warnings.simplefilter("error", xpu_llm.SlowPathWarning)
        self.xpu_llm = xpu_llm
        self.options = {"load_in_low_bit": low_bit, "mixed_precision": mixed_precision}
        super().__init__(path, threads, device)

    def load(self):
        auto = self.xpu_llm.AutoModelForCausalLM
        if self.path.endswith(".gguf"):
            self.model, _ = auto.from_gguf(self.path, device_map=self.device)
        elif hasattr(
            self.transformers.AutoConfig.from_pretrained(self.path), "quantization_config"
        ):
            self.model = auto.from_pretrained(self.path, device_map=self.device)
        else:
            self.model = auto.from_pretrained(self.path, device_map=self.device, **self.options)

    def new_cache(self, work):
        return self.xpu_llm.kv.CACHES[work.kv_cache](config=self.model.config)

    def forward_milliseconds(self, work):
        """What assisted decoding pays to check its drafts: one forward, with all their logits."""
        context, new = self._ids(work).split([work.context, work.prompt], 1)
        seconds = []
        for cache in [self._cached(work, context) for _ in range(9)]:
            start = time.perf_counter()
            with self.torch.no_grad():
                self.model(new, **cache).logits.cpu()
            seconds.append(time.perf_counter() - start)
        return 1000 * median(seconds)

    def chat_ids(self, question):
        tokenizer = self.transformers.AutoTokenizer.from_pretrained(self.path)
        inputs = tokenizer.apply_chat_template(
            [{"role": "user", "content": question}], add_generation_prompt=True, return_tensors="pt"
        )
        return inputs["input_ids"].to(self.device)

    def copying_rate(self, work):
        """Decoding an answer that repeats its prompt, which must not depend on the drafts."""
        ids = self.chat_ids(f"Repeat this text exactly:\n\n{PASSAGE}")
        prefill = ids.shape[1] / self._time(Work(prompt=ids.shape[1]), ids)
        seconds = work.new / self._time(work, ids, prompt_lookup_num_tokens=work.drafts)
        if not self._prefixes.setdefault("answer", self.output).equal(self.output):
            raise RuntimeError("Prompt lookup changed the greedy answer.")
        return (work.new - 1) / (seconds - prefill)

    def prefill_memory(self, lengths):
        """How far each prompt takes peak memory above that of the loaded model. Linux only."""
        Path("/proc/self/clear_refs").write_text("5")
        loaded, growth = peak_memory(), {}
        for length in lengths:
            self.rate(Work(prompt=length))
            growth[length] = peak_memory() - loaded
        return growth

    def per_token(self, work):
        quant, chosen = self.xpu_llm.quant, getattr(self.model.config, "num_experts_per_tok", 0)
        head, weights, size = self.model.get_output_embeddings().weight, 0, 0
        # These are only looked up.
        tables = [each.weight for each in self.model.modules() if hasattr(each, "num_embeddings")]
        for each in self.model.parameters():
            if each.ndim == 1 or (each is not head and any(each is table for table in tables)):
                continue
            share = chosen / len(each) if isinstance(each, quant.PackedExperts) else 1
            # Only a prompt's last token meets the head.
            share *= work.batch * work.new / work.tokens if each is head else 1
            weights += share * each.numel()
            size += share * (each.packed if isinstance(each, quant.PackedWeight) else each).nbytes
        if work.context:
            config = self.model.config
            row = config.head_dim * self.model.dtype.itemsize
            row = row if work.kv_cache == "normal" else config.head_dim + 4
            size += 2 * row * config.num_key_value_heads * config.num_hidden_layers * work.context
        return Cost(weights, size)

    def describe(self):
        told = self.xpu_llm.explain(self.model)
        return told.weight_bytes, f"{told.backend} ({told.runs_on})"

    def package_folder(self):
        return Path(self.xpu_llm.__file__).resolve().parent

    def save(self, folder):
        self.model.save_low_bit(folder)


class LlamaCpp(Engine):
    """llama-cpp-python's bare `eval`: no sampling, and no Python between the layers."""

    def __init__(self, path, threads, device, length=1024, flash=False):
        import llama_cpp

        self.llama_cpp = llama_cpp
        self.options = {"n_ctx": length, "flash_attn": flash, "verbose": False}
        self.options |= {"n_threads": threads, "n_threads_batch": threads}
        self.options["n_gpu_layers"] = 0 if device == "cpu" else -1
        self._context = 0
        super().__init__(path, threads, device)

    def load(self):
        self.model = self.llama_cpp.Llama(self.path, **self.options)
        self._context = 0

    def rate(self, work):
        count = work.context + work.prompt + work.new - 1
        model, ids = self.model, work.ids[:count] or token_ids(count)
        if self._context != work.context:
            model.reset()
            model.eval(ids[: work.context])
        # This rewinds: `eval` drops whatever the cache holds past it.
        model.n_tokens = self._context = work.context
        end = work.context + work.prompt
        start = time.perf_counter()
        model.eval(ids[work.context : end])
        for token in ids[end:]:
            model.eval([token])
        return work.tokens / (time.perf_counter() - start)


_engine = None


def _start(kind, arguments, options):
    global _engine
    _engine = kind(*arguments, **options)


def _call(method, *arguments):
    return getattr(_engine, method)(*arguments)


@contextmanager
def _spawning_with(python):
    """A spawned process takes over our `sys.path`, and would import our xpu_llm from it."""
    asked = [python, "-c", "import json, sys; print(json.dumps(sys.path[1:]))"]
    theirs = json.loads(subprocess.check_output(asked))
    ours = multiprocessing.spawn.get_executable(), sys.path
    multiprocessing.set_executable(python)
    sys.path = [str(Path(__file__).parent), *theirs]
    try:
        yield
    finally:
        executable, sys.path = ours
        multiprocessing.set_executable(executable)


@contextmanager
def in_own_process(kind, *arguments, python=None, **options):
    """Gives `call(method, *arguments)`. `python` is another environment's interpreter."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with _spawning_with(python) if python else nullcontext():
            pool.submit(_start, kind, arguments, options).result()

        def call(*message):
            result = pool.submit(_call, *message).result()
            # OpenMP's threads spin for a while after their work, on the next engine's cores.
            time.sleep(0.1)
            return result

        yield call


def add_baseline_option(parser):
    parser.add_argument(
        "--baseline", metavar="PYTHON", help="also time the xpu_llm that this interpreter imports"
    )


def check_baseline(ours, baseline):
    if (folder := baseline("package_folder")) == ours("package_folder"):
        sys.exit(f"The baseline imports the same xpu_llm, in {folder}. Name another environment.")


def take_turns(runs, contestants):
    """Each run's result for each contestant, after one run that warms up."""
    return [{name: run() for name, run in contestants.items()} for _ in range(runs + 1)][1:]


def paired_ratio(results, name, other):
    """The median of each run's ratio, which drift in the machine's speed affects least."""
    return median(each[name] / each[other] for each in results)
