"""The APIs that the server speaks. Each is a `Body`, and the `Reply` that it makes."""

from .base import Body
from .chat import ChatBody
from .completions import CompletionBody
from .embeddings import EmbeddingBody
from .messages import MessageBody
from .responses import ResponseBody

APIS: dict[str, type[Body]] = {
    "/v1/chat/completions": ChatBody,
    "/v1/completions": CompletionBody,
    "/v1/responses": ResponseBody,
    "/v1/messages": MessageBody,
}
COUNTING = {"/v1/messages/count_tokens": MessageBody, "/v1/responses/input_tokens": ResponseBody}

__all__ = ["APIS", "COUNTING", "Body", "EmbeddingBody"]
