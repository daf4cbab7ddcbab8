"""The APIs that the server speaks. Each is a `Body`, and the `Reply` that it makes."""

from .base import Body
from .chat import ChatBody
from .completions import CompletionBody
from .responses import ResponseBody

APIS: dict[str, type[Body]] = {
    "/v1/chat/completions": ChatBody,
    "/v1/completions": CompletionBody,
    "/v1/responses": ResponseBody,
}
