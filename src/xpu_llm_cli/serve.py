"""The options of `xpu-llm serve`."""

from . import values
from .options import LoadedModel, flag, option


class Serve(LoadedModel):
    """Serve a model through an OpenAI-compatible API."""

    panel = "The server"
    host: str = option("ADDRESS", "By default, only this machine can connect.", default="127.0.0.1")
    port: int = option("N", "0 takes a free one.", values.port, 8000)
    allowed_host: list[str] = option(
        "NAME",
        "A name that requests may have as their Host, such as a proxy's. Can be repeated.",
        values.host_name,
    )
    name: str | None = option("TEXT", "What requests call the model. By default, MODEL.")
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
    no_batching: bool = flag("--no-batching", "Run one request at a time.")
    ignore_generation_config: bool = flag(
        "--ignore-generation-config",
        "Take only the tokens that end an answer from the model's generation config.",
    )
