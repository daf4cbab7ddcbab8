"""Stands in for `ipex_llm.utils.common`."""

from .log4Error import invalidInputError

__all__ = ["invalidInputError"]
