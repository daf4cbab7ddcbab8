"""The `xpu-llm` command. While $SPIED has a file `hold`, a step makes `held` there and waits."""

import os
import sys
import time
from pathlib import Path

from xpu_llm.cli import main
from xpu_llm.runtime.scheduler import Scheduler

FOLDER, step = Path(os.environ["SPIED"]), Scheduler.step


def held_step(scheduler):
    while (FOLDER / "hold").exists():
        (FOLDER / "held").touch()
        time.sleep(0.005)
    step(scheduler)


Scheduler.step = held_step
sys.exit(main())
