"""The `xpu-llm` command, noting in the folder $SPIED what the model's process does.

That process imports this file again, so the spies are not under the last line's condition.
"""

import json
import os
import sys
import threading
import time
from pathlib import Path

from xpu_llm.backends.cpu import CpuPlan
from xpu_llm.backends.ops import RopeAppend
from xpu_llm.cli import main

FOLDER = Path(os.environ["SPIED"])


def spy_on_steps():
    run = CpuPlan.run

    def spy(plan, step, *arguments):
        # Loading runs on the main thread, and a step for the head alone has no cache.
        if threading.current_thread() is not threading.main_thread() and step.kv.layers:
            is_fused = any(isinstance(op, RopeAppend) for op in plan.ops)
            is_paged = step.batch.block_table is not None
            with (FOLDER / "steps").open("a") as file:
                print(json.dumps([is_fused and is_paged, step.batch.sequences]), file=file)
            # A test holds the model here, while its requests gather or their clients leave.
            while (FOLDER / "hold").exists():
                time.sleep(0.005)
        return run(plan, step, *arguments)

    CpuPlan.run = spy


def spy_on_requests():
    from xpu_llm.serving.worker import BatchRunner

    def note(runner):
        while True:
            pages = runner.manager.scheduler.pager.used
            state = {"requests": len(runner.active_requests), "pages": pages}
            (FOLDER / "next").write_text(json.dumps(state))
            (FOLDER / "next").replace(FOLDER / "state")
            time.sleep(0.01)

    # The model's process runs this method on a thread of its own.
    BatchRunner.log_stats = note


if __name__ == "__main__":
    sys.exit(main())
spy_on_steps()
spy_on_requests()
