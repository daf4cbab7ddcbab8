"""Turns messages and text into a prompt's tokens, for the commands and the server alike."""

from .endings import ending_ids
from .length import PromptTooLongError, encode_text
from .template import ChatEncoder, Message

__all__ = ["ChatEncoder", "Message", "PromptTooLongError", "encode_text", "ending_ids"]
