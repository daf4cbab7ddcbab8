"""Stands in for `ipex_llm.utils`."""
