"""What `xpu-llm serve` loads: models that only embed, and the other ranks."""

import asyncio
import json

import pytest
import torch
import torch.nn.functional as F
import transformers

from serving.test_engine_images import idefics3, picture
from support import EXACT, tiny
from support.batching import prompts_of
from support.chat import letter_tokenizer
from support.engines import ask
from xpu_llm.cli.model import ModelOptions
from xpu_llm.cli.serve_engine import open_engine
from xpu_llm.serving import engine_encoder
from xpu_llm.serving.engine import EngineOptions, Job

TEXTS = prompts_of(5, 30, 1, 17)
POOLED = {None: lambda x: x.mean(0), "cls_token": lambda x: x[0], "lasttoken": lambda x: x[-1]}


def embedder(folder, kind, mode, last="Normalize"):
    model = tiny(kind, transformers.AutoModel)
    model.save_pretrained(folder), letter_tokenizer().save_pretrained(folder)
    if mode:
        names = {"Transformer": "", "Pooling": "1_Pooling", last: "2"}
        modules = [{"type": f"sentence_transformers.models.{n}", "path": names[n]} for n in names]
        (folder / "modules.json").write_text(json.dumps(modules))
        (folder / "1_Pooling").mkdir()
        modes = {"pooling_mode_mean_tokens": False, f"pooling_mode_{mode}": True}
        (folder / "1_Pooling" / "config.json").write_text(json.dumps(modes))
    return model, open_engine(ModelOptions(str(folder), device="cpu"), EngineOptions())


@pytest.mark.parametrize(
    ("kind", "mode"), [("bert", None), ("bert", "cls_token"), ("llama", "lasttoken")]
)
def test_an_embedder_pools_as_its_files_say(kind, mode, tmp_path, runs, monkeypatch):
    monkeypatch.setattr(engine_encoder, "_BATCH_TOKENS", 64)
    stock, opening = embedder(tmp_path, kind, mode)
    with opening as engine:
        vectors = torch.tensor(asyncio.run(engine.embed(TEXTS)))
        with pytest.raises(ValueError, match="only embeds"):
            engine.prepare([Job([1])])
        with pytest.raises(ValueError, match="2049 tokens"):
            asyncio.run(engine.embed([[1] * 2049]))
    expected = torch.stack([POOLED[mode](stock(torch.tensor([ids]))[0][0]) for ids in TEXTS])
    assert runs.fused and (vectors - F.normalize(expected)).abs().max() < EXACT


@pytest.mark.parametrize(("mode", "last"), [("max_tokens", "Normalize"), ("cls_token", "Dense")])
def test_another_ending_is_refused(mode, last, tmp_path):
    with (
        pytest.raises(ValueError, match="can only pool"),
        embedder(tmp_path, "bert", mode, last)[1],
    ):
        pass


def test_ranks_need_a_card_each():
    opening = open_engine(ModelOptions("absent", device="meta"), EngineOptions(tp=2))
    with pytest.raises(ValueError, match="a card each"), opening:
        pass


def test_a_vision_language_model_comes_with_its_processor(tmp_path):
    model, processor, mark = idefics3("idefics3")
    processor.chat_template = "{{ messages }}"
    model.save_pretrained(tmp_path), processor.save_pretrained(tmp_path)
    chosen = ModelOptions(str(tmp_path), "none", device="cpu")
    with open_engine(chosen, EngineOptions(cache_tokens=128)) as engine:
        assert (engine.image_token, engine.tokenizer.chat_template) == (mark, "{{ messages }}")
        (answer,) = ask(engine, Job(engine.tokenizer.encode(mark), 1, images=[picture(0)]))
    assert answer.prompt.count(processor.image_token_id) == processor.image_seq_len
