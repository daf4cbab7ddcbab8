"""The server's engine starts a second rank, by `tp` or `pp`, and comes through a short soak."""

import argparse
import asyncio
import multiprocessing
import sys
import tempfile
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "scripts"))

import torch

from support import EXACT
from support.chat import letter_tokenizer
from support.engines import MODELS, Soak, ask
from xpu_llm.cli.model import ModelOptions
from xpu_llm.cli.serve_engine import open_engine
from xpu_llm.serving.engine import EngineOptions, Job

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("way", choices=["tp", "pp"])
    way = parser.parse_args().way
    torch.set_grad_enabled(False)
    stock, options = MODELS["hybrid"](), EngineOptions(cache_tokens=512, **{way: 2})
    stock.generation_config.eos_token_id = stock.config.eos_token_id = None
    with tempfile.TemporaryDirectory() as folder:
        stock.save_pretrained(folder), letter_tokenizer().save_pretrained(f"{folder}/tokenizer")
        chosen = ModelOptions(folder, "none", device="cpu", tokenizer=f"{folder}/tokenizer")
        with open_engine(chosen, options) as engine:
            (other,) = multiprocessing.active_children()
            print(stats := Soak(engine, stock, seed=0).run(40))
            assert stats.cached_tokens and ask(engine, Job([1], 2, logit_bias={7: 99}))[
                0
            ].tokens == [7, 7]
            (vector,) = asyncio.run(engine.embed([[3, 4, 5]]))
    state = stock.model(torch.tensor([[3, 4, 5]]))[0][0, -1]
    assert (torch.tensor(vector) - state / state.norm()).abs().max() < EXACT
    assert not other.is_alive()
