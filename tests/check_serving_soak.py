"""2,000 mixed requests for each kind of state, with disconnects and a cache too small for them.

None may be lost, no page may leak, and each greedy answer must be the one that it gets alone.
"""

import argparse
import copy
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "scripts"))

import torch

from support.engines import MODELS, Soak, engine_for
from xpu_llm import optimize_model

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("kinds", nargs="*", default=list(MODELS))
parser.add_argument("--requests", type=int, default=2000)
parser.add_argument("--seed", type=int, default=0)
options = parser.parse_args()
torch.set_grad_enabled(False)
torch.set_num_threads(1)

for kind in options.kinds:
    model = optimize_model(MODELS[kind](), None)
    solo = copy.deepcopy(model)
    with engine_for(model, cache_tokens=768) as engine:
        stats = (soak := Soak(engine, solo, options.seed)).run(options.requests)
    print(kind, dict(soak.counts), stats, flush=True)
    assert (
        stats.preemptions and stats.cached_tokens and stats.drafted_tokens and soak.counts["left"]
    )
