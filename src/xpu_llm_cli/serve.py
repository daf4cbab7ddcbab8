"""The options of `xpu-llm serve`."""

import re

from typer import BadParameter

from . import values
from .options import LoadedModel, flag, option


def _origin(text: str) -> str:
    if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/\s*]+/?", text):
        raise BadParameter(f"{text!r} is not an origin, such as http://localhost:3000, or *.")
    return text.removesuffix("/").lower()


def _adapter(text: str) -> str:
    if not re.fullmatch("[^=]+=.+", text):
        raise BadParameter(f"{text!r} is not a name, an equals sign and a folder.")
    return text


class Serve(LoadedModel):
    """Serve a model through OpenAI's and Anthropic's APIs."""

    panel = "The server"
    host: str = option("ADDRESS", "By default, only this machine can connect.", default="127.0.0.1")
    port: int = option("N", "0 takes a free one.", values.port, 8000)
    allowed_host: list[str] = option(
        "NAME",
        "A name that requests may have as their Host, such as a proxy's. Can be repeated.",
        values.host_name,
    )
    allowed_origin: list[str] = option(
        "URL", "A web page's origin, whose scripts may use the server. Can be repeated.", _origin
    )
    api_key: list[str] = option(
        "KEY", "What clients must send. Can be repeated. By default, $XPU_LLM_API_KEY, or none."
    )
    name: str | None = option("TEXT", "What requests call the model. By default, MODEL.")
    adapter: list[str] = option(
        "NAME=FOLDER",
        "A LoRA adapter, which requests choose as the model NAME. Can be repeated.",
        _adapter,
        names="--adapter --lora",
    )
    tp: int = option("N", "Split each layer over this many GPUs.", values.count, 1)
    pp: int = option("N", "Share the layers out among this many GPUs.", values.count, 1)
    max_model_len: int | None = option(
        "N",
        "The most tokens in a prompt and its answer. By default, the model's limit.",
        values.count,
        names="--max-model-len --ctx-size -c",
    )
    cache_tokens: int | None = option(
        "N",
        "The most tokens in the cache of all requests. By default, by the free memory.",
        values.count,
    )
    max_batch_tokens: int | None = option(
        "N",
        "The most tokens in one step. With fewer, a new prompt delays the others less.",
        values.count,
    )
    max_queue: int = option(
        "N", "The most requests that wait. More get status 429.", values.count, 256
    )
    no_speculation: bool = flag("--no-speculation", "Never draft tokens.")
    no_batching: bool = flag("--no-batching", "Run one request at a time.")
    ignore_generation_config: bool = flag(
        "--ignore-generation-config",
        "Take only the tokens that end an answer from the model's generation config.",
    )
