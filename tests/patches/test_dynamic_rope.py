"""A rope that changes with the length depends on nothing but the call's own positions."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
import torch

from support import EXACT, error, ids_of, pair, tiny

LONGROPE = {
    "rope_type": "longrope",
    "short_factor": [1.0] * 8,
    "long_factor": [4.0] * 8,
    "original_max_position_embeddings": 16,
    "factor": 4.0,
}
ROPES = {"longrope": (LONGROPE, 64), "dynamic": ({"rope_type": "dynamic", "factor": 4.0}, 16)}


def models(kind):
    rope, positions = ROPES[kind]
    rope = rope | {"rope_theta": 1e4}
    return pair(tiny(rope_parameters=rope, max_position_embeddings=positions))


@pytest.mark.filterwarnings("ignore:.*output_hidden_states")
@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("kind", ROPES)
def test_two_threads_get_their_serial_answers(kind, fused, runs):
    ours, stock = models(kind)
    prompts, both = [ids_of(1, 6), ids_of(1, 40)], threading.Barrier(2, timeout=0.2)

    class Meeting(torch.overrides.TorchFunctionMode):
        """Each waits to read the frequencies until the other has set its own, if it can."""

        def __torch_function__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            if func in (torch.Tensor.copy_, torch.max):
                with suppress(threading.BrokenBarrierError):
                    both.wait()
            return result

    def logits(ids):
        with torch.no_grad(), Meeting():
            return ours(ids, output_hidden_states=None if fused else [0]).logits

    runs.clear()
    with ThreadPoolExecutor(2) as pool:
        answers = list(pool.map(logits, prompts))
    assert len(runs.fused) == 2 * fused
    for ids, answer in zip(prompts, answers, strict=True):
        assert error(answer, stock(ids).logits) < EXACT


def test_a_dynamic_rope_forgets_a_longer_text():
    ours, stock = models("dynamic")
    ours(ids_of(1, 90))
    assert error(ours(ids_of(1, 30)).logits, stock(ids_of(1, 30)).logits) < EXACT
