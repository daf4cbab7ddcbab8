"""What the APIs share. A request's field is honoured, or makes no difference, or is refused."""

import json
from collections.abc import Iterable
from dataclasses import fields
from typing import Annotated, Any, Literal, Protocol

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from ...runtime.sampler import Sampling
from ..events import Event
from ..texts import Engine, Job

Json = dict[str, Any]
Count = Annotated[int, Field(ge=1)]


def error_of(status: int, message: str) -> Json:
    kind = "invalid_request_error" if status < 500 else "server_error"
    return {"error": {"message": message, "type": kind, "param": None, "code": None}}


def sse(data: Json) -> str:
    # In ASCII, since some clients also split lines at U+2028 and the like.
    return f"data: {json.dumps(data)}\n\n"


class Reply(Protocol):
    """The form of one answer: `whole`, or as a stream, whose chunks the other methods give."""

    def start(self) -> Iterable[str]: ...
    def add(self, event: Event) -> Iterable[str]: ...
    def fail(self, message: str) -> Iterable[str]: ...
    def whole(self, events: list[Event]) -> Json: ...


def _described(fault: Any) -> str:
    name = f"`{'.'.join(map(str, fault['loc'])):.80}`"
    if fault["type"] == "missing":
        return f"{name} is missing."
    if fault["type"] == "value_error":
        return f"{name} is malformed. {fault['ctx']['error']}"
    lack = ", as this server has no other" if fault["type"] == "literal_error" else ""
    return f"{name} is {json.dumps(fault['input']):.60}. {fault['msg']}{lack}."


class Body(BaseModel):
    """For a feature that the server lacks, a `Literal` has the values that do not ask for it.

    Lists and objects set `fail_fast`, or a large body could make millions of errors.
    """

    model_config = ConfigDict(strict=True)

    model: str | None = None
    stream: bool = False
    stream_options: Json = Field(default_factory=dict)
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    seed: int | None = None
    service_tier: Literal["auto", "default"] = "auto"
    store: Literal[False] = False
    # These only label a request.
    user: str | None = None
    metadata: Json | None = None
    prompt_cache_key: str | None = None
    safety_identifier: str | None = None

    @classmethod
    def read(cls, data: bytearray) -> "Body":
        """A null is as good as no field."""
        try:
            given = json.loads(data)
            json.dumps(given, ensure_ascii=False, allow_nan=False).encode()
        except UnicodeEncodeError:
            raise ValueError("The request holds half of a surrogate pair.") from None
        except (RecursionError, ValueError) as error:
            raise ValueError(f"The request is not valid JSON: {error}") from None
        if not isinstance(given, dict):
            raise ValueError("The request must be a JSON object.")
        given = {name: value for name, value in given.items() if value is not None}
        if unknown := given.keys() - cls.model_fields.keys():
            raise ValueError(f"This server does not support `{min(unknown):.80}`. Leave it out.")
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            raise ValueError(_described(error.errors(include_url=False)[0])) from None

    @property
    def sampling(self) -> Json:
        return self.model_dump(include={each.name for each in fields(Sampling)}, exclude_none=True)

    def job(self, engine: Engine) -> Job:
        raise NotImplementedError

    def reply(self, model: str) -> Reply:
        raise NotImplementedError
