"""What the APIs share. A request's field is honoured, or makes no difference, or is refused."""

import json
from collections.abc import Iterable
from dataclasses import fields
from typing import Annotated, Any, ClassVar, Protocol, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from ...runtime.sampler import Sampling
from ..answer import Answers
from ..engine_types import Job
from ..events import Event
from ..model import Json, ServedModel

DEEPEST = 64
MOST_ANSWERS = 128
MOST_TEXTS = 2048
MOST_STOPS = 16
MOST_LOGPROBS = 20

Count = Annotated[int, Field(ge=1)]
TopCount = Annotated[int, Field(ge=0, le=MOST_LOGPROBS)]
Stops = Annotated[
    list[Annotated[str, Field(min_length=1)]],
    Field(max_length=MOST_STOPS, fail_fast=True),
    BeforeValidator(lambda stop: [stop] if isinstance(stop, str) else stop),
]
_Self = TypeVar("_Self", bound="Fields")
_TOO_DEEP = f"The request is nested more than {DEEPEST} levels deep. Flatten its schemas."


def _texts_of(given: Any) -> list[Any]:
    def is_text(text: Any) -> bool:
        is_ids = isinstance(text, list) and all(type(i) is int and 0 <= i < 2**31 for i in text)
        return bool(text) and (is_ids or isinstance(text, str))

    texts = [given] if is_text(given) else given
    if not (isinstance(texts, list) and texts and all(map(is_text, texts))):
        raise ValueError("Give a text, a list of token ids, or a list of those, and none empty.")
    if len(texts) > MOST_TEXTS:
        raise ValueError(f"It has more than {MOST_TEXTS} texts. Send them in several requests.")
    return texts


Texts = Annotated[list[Any], BeforeValidator(_texts_of)]
"""Each is a string, or a list of token ids."""


def sse(data: Json, name: str = "") -> str:
    # In ASCII, since some clients also split lines at U+2028 and the like.
    return f"event: {name}\n" * bool(name) + f"data: {json.dumps(data)}\n\n"


class Reply(Protocol):
    """The form of a request's answers: `whole`, or as a stream, whose chunks the others give."""

    def start(self) -> Iterable[str]: ...
    def add(self, index: int, event: Event) -> Iterable[str]: ...
    def keep_alive(self) -> str: ...
    def fail(self, message: str) -> Iterable[str]: ...
    def whole(self, answers: list[list[Event]]) -> Json: ...


def _described(fault: Any) -> str:
    name = f"`{'.'.join(map(str, fault['loc'])):.80}`"
    if fault["type"] == "missing":
        return f"{name} is missing."
    if fault["type"] == "value_error":
        return f"{name} is malformed. {fault['ctx']['error']}"
    lack = ", as this server has no other" if fault["type"] == "literal_error" else ""
    return f"{name} is {json.dumps(fault['input'], default=str):.60}. {fault['msg']}{lack}."


def _parsed(data: bytearray) -> Any:
    try:
        given = json.loads(data)
        json.dumps(given, ensure_ascii=False, allow_nan=False).encode()
    except UnicodeEncodeError:
        raise ValueError("The request holds half of a surrogate pair.") from None
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    except ValueError as error:
        raise ValueError(f"The request is not valid JSON: {error}") from None
    if not isinstance(given, dict):
        raise ValueError("The request must be a JSON object.")
    level = [given]
    for _ in range(DEEPEST):
        inner = (each.values() if type(each) is dict else each for each in level)
        level = [each for values in inner for each in values if type(each) in (dict, list)]
    if level:
        raise ValueError(_TOO_DEEP)
    return given


class Fields(BaseModel):
    """For a feature that the server lacks, a `Literal` has the values that do not ask for it.

    Lists and objects set `fail_fast`, or a large body could make millions of errors.
    """

    model_config = ConfigDict(strict=True)
    idle: ClassVar[frozenset[str]] = frozenset(
        [
            "user",
            "metadata",
            "client_metadata",
            "safety_identifier",
            "service_tier",
            "store",
            "cache_prompt",
            "prompt_cache_key",
            "prompt_cache_options",
            "prompt_cache_retention",
        ]
    )
    """Fields that label, route, bill or cache a request, and cannot change its answer."""
    remedies: ClassVar[dict[str, str]] = {}

    model: str | None = None

    @classmethod
    def read(cls: type[_Self], data: bytearray, model: ServedModel) -> _Self:
        """A null is as good as no field."""
        given = {k: v for k, v in _parsed(data).items() if v is not None and k not in cls.idle}
        if unknown := min(given.keys() - cls.model_fields.keys(), default=None):
            remedy = cls.remedies.get(unknown, "Leave it out.")
            raise ValueError(f"This server does not support `{unknown:.80}`. {remedy}")
        try:
            self = cls.model_validate(given)
        except ValidationError as error:
            raise ValueError(_described(error.errors(include_url=False)[0])) from None
        if self.model is not None and self.model not in model.names:
            names = " and ".join(map(repr, model.names))
            raise ValueError(f"This server is pinned to {names}, and has no {self.model!r:.80}.")
        return self

    def adapter(self, model: ServedModel) -> str | None:
        return None if self.model == model.name else self.model


class Body(Fields):
    """A request for answers."""

    stream: bool = False
    stream_options: Json = Field(default_factory=dict)
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1)
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    seed: int | None = None

    def job(self, model: ServedModel, max_tokens: int | None, **more: Any) -> Job:
        """All but its prompt."""
        names = {each.name for each in fields(Sampling)}
        sampling = self.model_dump(include=names, exclude_none=True)
        return Job([], max_tokens, sampling, adapter=self.adapter(model), **more)

    def answers(self, model: ServedModel) -> Answers:
        raise NotImplementedError

    def reply(self, name: str, answers: Answers) -> Reply:
        raise NotImplementedError
