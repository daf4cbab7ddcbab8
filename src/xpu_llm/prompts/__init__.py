"""Turns messages and text into a prompt's tokens, for the commands and the server alike."""

from .endings import ending_ids
from .habits import IMAGE, Message
from .length import PromptTooLongError, encode_text
from .template import ChatEncoder

__all__ = ["IMAGE", "ChatEncoder", "Message", "PromptTooLongError", "encode_text", "ending_ids"]
