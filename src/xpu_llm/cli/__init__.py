"""The work of each `xpu-llm` command. Their arguments are in `xpu_llm_cli`."""

from xpu_llm_cli import main

__all__ = ["main"]
