"""A manager that is interrupted, copied with its model, or given a name again."""

import copy
import pickle
import threading

import pytest

from support import tiny
from support.batching import configs, finished, prompts_of
from xpu_llm import optimize_model
from xpu_llm.patches.batching.worker import Worker
from xpu_llm.runtime.scheduler import Scheduler

PROMPTS = prompts_of(3)


@pytest.fixture
def model():
    return optimize_model(tiny())


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))])
def test_a_copy_of_the_model_leaves_the_kept_manager_behind(model, clone):
    (expected,) = model.generate_batch(PROMPTS, **configs(), persistent_manager=True).values()
    kept, other = model.init_continuous_batching(), clone(model)
    (output,) = other.generate_batch(PROMPTS, **configs()).values()
    assert output.generated_tokens == expected.generated_tokens
    assert model.init_continuous_batching() is kept


def test_ctrl_c_does_not_wait_for_the_answers(model, monkeypatch):
    # No step ends before the manager has been told to stop.
    stopping, step, join = threading.Event(), Scheduler.step, Worker.join
    monkeypatch.setattr(Scheduler, "step", lambda self: stopping.wait() and step(self))
    monkeypatch.setattr(Worker, "join", lambda *given: stopping.set() or join(*given))
    with (
        pytest.raises(KeyboardInterrupt),
        model.continuous_batching_context_manager(**configs()) as manager,
    ):
        manager.add_request(PROMPTS[0], eos_token_id=-1)
        raise KeyboardInterrupt
    assert not manager.is_running()
    assert "stopped before" in manager.get_result().error


def test_outputs_wait_as_they_were_until_their_request_is_cancelled(model):
    with model.continuous_batching_context_manager(**configs(3)) as manager:
        manager.add_request(PROMPTS[0], "endless", max_new_tokens=200, streaming=True)
        for name in "ended", "kept":
            manager.add_request(PROMPTS[0], name, streaming=True)
        manager.add_request(PROMPTS[0], "last")
        manager.get_result("last", timeout=30)
        manager.cancel_request("endless"), manager.cancel_request("ended")
    left = [
        (e.request_id, len(e.generated_tokens), len(e.logprobs), e.is_finished()) for e in manager
    ]
    assert left == [("kept", 1, 1, False), ("kept", 2, 2, False), ("kept", 3, 3, True)]


def test_a_late_cancellation_spares_the_next_request_of_that_name(model, monkeypatch):
    manager = model.init_continuous_batching(**configs(1))
    scheduler = manager.scheduler
    step = scheduler.step

    def step_between_orders():
        monkeypatch.setattr(scheduler, "step", step)
        manager.cancel_request("a")
        step()
        manager.add_request(PROMPTS[0], "a", max_new_tokens=2, eos_token_id=-1)

    monkeypatch.setattr(scheduler, "step", step_between_orders)
    manager.add_request(PROMPTS[0], "a")
    manager.start()
    try:
        assert [len(finished(manager)["a"].generated_tokens) for _ in range(2)] == [1, 2]
    finally:
        manager.stop()
