"""Trains a tiny model with TRL's own `SFTTrainer` and its defaults, and checks how it ran.

python tests/check_trl.py

It needs the `train` extra.
"""

import os

os.environ.setdefault("OMP_NUM_THREADS", "1")

import tempfile
import warnings
from contextlib import ExitStack

import peft
import torch
import transformers
from datasets import Dataset
from tokenizers import Tokenizer, models
from trl import SFTConfig, SFTTrainer

from support import ROUNDED, error, pair, tiny
from support.products import recording
from xpu_llm import SlowPathWarning

# More than one of the chunks in which TRL scores the head, and not a whole number of tiles.
VOCABULARY = 40_003


def train(model):
    """The first step's loss and gradient, and its work."""
    core = Tokenizer(models.WordLevel({"<end>": 0}, "<end>"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>")
    transformers.set_seed(0)
    data = Dataset.from_dict({"input_ids": torch.randint(1, VOCABULARY, (8, 12)).tolist()})
    found, step = {}, ExitStack()

    class Watch(transformers.TrainerCallback):
        def on_step_begin(self, *args, **kwargs):
            found["work"] = step.enter_context(recording())

        def on_pre_optimizer_step(self, *args, model, **kwargs):
            step.close()
            trained = (each for each in model.parameters() if each.requires_grad)
            found["gradient"] = torch.cat([each.grad.flatten() for each in trained])

    with tempfile.TemporaryDirectory() as folder:
        config = SFTConfig(folder, use_cpu=True, max_steps=1, disable_tqdm=True)
        options = {"processing_class": tokenizer, "peft_config": peft.LoraConfig()}
        trainer = SFTTrainer(model, config, train_dataset=data, callbacks=[Watch()], **options)
        return trainer.train().training_loss, found["gradient"], found["work"]


def main():
    warnings.simplefilter("error", SlowPathWarning)
    warnings.filterwarnings("ignore", ".*training mode", SlowPathWarning)
    for dtype in (torch.bfloat16, torch.float32):
        ours, stock = pair(tiny(vocab_size=VOCABULARY).to(dtype), "sym_int4")
        loss, gradient, work = train(ours)
        expected_loss, expected, stock_work = train(stock)
        assert stock_work.slow
        assert not work.slow, f"These ran in 16 bits: {set(work.slow)}"
        of_head = [rows for rows, _ in work.decoded if rows > 1000]
        assert of_head and max(of_head) < VOCABULARY and sum(of_head) <= 2 * VOCABULARY, of_head
        assert abs(loss / expected_loss - 1) < 0.01 and error(gradient, expected) < ROUNDED
        print(f"{dtype}: loss {loss:.3f}, stock's {expected_loss:.3f}; rows decoded: {of_head}")


if __name__ == "__main__":
    main()
