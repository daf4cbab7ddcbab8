"""A tokenizer with chat markers, a model that says what it is told to, and a server for them."""

import string
from contextlib import contextmanager
from itertools import pairwise
from unittest import mock

import torch
import transformers
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

from support import tiny
from xpu_llm.cli.model import ModelOptions

SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|stop|>"]
UNFLAGGED = ["<think>", "</think>", "<tool_response>", "<|User|>", "<|Assistant|>", "<table>"]
CHATML = (
    "{% if tools %}<|im_start|>tools\n{{ tools | tojson }}<|im_end|>{% endif %}{{ note }}"
    "{% for m in messages if m.role in ('system', 'user', 'assistant', 'tool') %}"
    "<|im_start|>{{ m.role }}{{ m.name }}\n{{ '<tool_response>' if m.role == 'tool' }}"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for call in m.tool_calls %}{{ call.function | tojson }}{% endfor %}<|im_end|>"
    "{% endfor %}{{ '<|im_start|>assistant\n' }}"
)
# Like DeepSeek-R1's, it has no tools, and starts the reasoning itself.
REASONING = (
    "{% for m in messages %}{{ '<|User|>' if m.role == 'user' else '<|Assistant|>' }}"
    "{{ m.content }}{% endfor %}{{ '<|Assistant|><think>\n' }}"
)


def letter_tokenizer(template=CHATML, eos="<|im_end|>"):
    """SentencePiece's kind, with a token for each letter, and one for " later"."""
    letters = ["<unk>", "▁", "\n", *string.ascii_letters, *string.digits, *string.punctuation]
    merges = [("▁later"[:cut], "▁later"[cut]) for cut in range(1, 6)]
    names = [*letters, *map("".join, merges)]
    core = Tokenizer(models.BPE({name: i for i, name in enumerate(names)}, merges))
    core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    core.decoder = decoders.Metaspace(prepend_scheme="first")
    core.add_special_tokens(SPECIAL)
    core.add_tokens([AddedToken(each, normalized=False) for each in UNFLAGGED])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, chat_template=template, eos_token=eos
    )


def scripted(folder, chains=(), tokenizer=None, model_type="llama", **generation):
    """A model in which each token of a chain is followed by the next."""
    tokenizer = tokenizer or letter_tokenizer()
    model = tiny(model_type, eos_token_id=tokenizer.convert_tokens_to_ids("<|endoftext|>"))
    with torch.no_grad():
        for layer in model.model.layers:
            layer.self_attn.o_proj.weight.zero_(), layer.mlp.down_proj.weight.zero_()
        for chain in chains:
            for before, after in pairwise(tokenizer.convert_tokens_to_ids(chain)):
                model.lm_head.weight[after] += 3 * model.model.embed_tokens.weight[before]
    model.generation_config.update(**generation)
    model.save_pretrained(folder), tokenizer.save_pretrained(folder)
    # For some types, Transformers would otherwise build a tokenizer of its own.
    tokenizer.save_pretrained(folder / "tokenizer")
    return folder


def spelled(tokenizer, ids):
    """With each added token in angle quotes."""
    names = zip(ids, tokenizer.convert_ids_to_tokens(ids), strict=True)
    added = tokenizer.added_tokens_decoder
    return "".join(f"«{name}»" if i in added else name for i, name in names).replace("▁", " ")


@contextmanager
def recorded_prompts():
    """The tokens that reach `generate`, spelled."""
    prompts, load = [], ModelOptions.load

    def spy(self):
        model, tokenizer = load(self)
        generate = model.generate

        def record(input_ids, **options):
            prompts.append(spelled(tokenizer, input_ids[0].tolist()))
            return generate(input_ids, **options)

        model.generate = record
        return model, tokenizer

    with mock.patch.object(ModelOptions, "load", spy):
        yield prompts


@contextmanager
def tokenized_lengths():
    lengths, base = [], transformers.PreTrainedTokenizerBase
    tokenize = base.__call__

    def spy(self, text, **options):
        lengths.append(len(text))
        return tokenize(self, text, **options)

    with mock.patch.object(base, "__call__", spy):
        yield lengths


def engine_of(folder, **options):
    from xpu_llm.serving.engine import Engine, EngineOptions

    chosen = ModelOptions(str(folder), "none", device="cpu", tokenizer=str(folder / "tokenizer"))
    return Engine(*chosen.load(), EngineOptions(**{"cache_tokens": 512} | options))


@contextmanager
def http_of(engine, **access):
    """It reaches the server without a socket."""
    from fastapi.testclient import TestClient

    from xpu_llm.serving.app import app_of
    from xpu_llm.serving.guards import Access
    from xpu_llm.serving.model import ServedModel

    app = app_of(ServedModel(engine, "tiny"), Access(**access))
    with TestClient(app, "http://localhost") as http:
        yield http


def openai_of(http, key="unused"):
    import openai

    return openai.OpenAI(
        base_url="http://localhost/v1", api_key=key, max_retries=0, http_client=http
    )


def anthropic_of(http, key="unused"):
    import anthropic

    return anthropic.Anthropic(
        base_url="http://localhost", api_key=key, max_retries=0, http_client=http
    )


@contextmanager
def client_of(engine):
    with engine, http_of(engine) as http:
        yield openai_of(http)


def served(folder, **options):
    return client_of(engine_of(folder, **options))


@contextmanager
def saying(engine, text=None):
    """The model answers `text` to everything. This gives the prompts that it gets, as text."""
    tokenizer, prepare, prompts = engine.tokenizer, engine.prepare, []
    ids = tokenizer.encode(f"{tokenizer.eos_token}{text}{tokenizer.eos_token}")[1:]

    def scripted_prepare(jobs):
        prompts.extend(tokenizer.decode(each.prompt) for each in jobs)
        generation = prepare(jobs)
        for answer in generation.answers if text is not None else ():

            def force(tokens, scores, start=answer.prompt_length):
                token = ids[min(tokens.shape[1] - start, len(ids) - 1)]
                return scores.index_fill(1, torch.tensor(token), 1e4)

            answer.processors = [force]
        return generation

    with mock.patch.object(engine, "prepare", scripted_prepare):
        yield prompts
