"""An error in each API's form."""

from ..model import Json

_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}
_OPENAI_CODES = {401: "invalid_api_key", 429: "rate_limit_exceeded"}


def openai_error(status: int, message: str, is_too_long: bool = False) -> Json:
    kind = "invalid_request_error" if status < 500 else "server_error"
    # By this, and by Anthropic's first words, agents know that they must shorten their history.
    code = "context_length_exceeded" if is_too_long else _OPENAI_CODES.get(status)
    return {"error": {"message": message, "type": kind, "param": None, "code": code}}


def anthropic_error(status: int, message: str, is_too_long: bool = False) -> Json:
    kind = _ANTHROPIC_TYPES.get(status, "invalid_request_error" if status < 500 else "api_error")
    message = "prompt is too long: " * is_too_long + message
    return {"type": "error", "error": {"type": kind, "message": message}}
