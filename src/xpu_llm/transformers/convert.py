"""Stands in for `ipex_llm.transformers.convert`."""

__all__ = ["get_enable_ipex"]


def get_enable_ipex() -> bool:
    """Whether IPEX's traced CPU path generates, as `BIGDL_OPT_IPEX` asks there. We have none."""
    return False
