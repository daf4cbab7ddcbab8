"""OpenAI's embeddings."""

import base64
from typing import Any, Literal

import numpy as np

from ..model import Json
from .base import Count, Fields, Texts


class EmbeddingBody(Fields):
    input: Texts
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Count | None = None

    def _encoded(self, vector: Any) -> Any:
        values = np.asarray(vector, "<f4")
        if self.dimensions and self.dimensions != len(values):
            if self.dimensions > len(values):
                raise ValueError(f"`dimensions` is more than the model's {len(values)}.")
            values = values[: self.dimensions]
            values = values / max(np.linalg.norm(values), np.finfo("f4").tiny)
        if self.encoding_format == "float":
            return values.tolist()
        return base64.b64encode(values.tobytes()).decode()

    def reply(self, name: str, vectors: list[Any], tokens: int) -> Json:
        data = [
            {"object": "embedding", "index": index, "embedding": self._encoded(each)}
            for index, each in enumerate(vectors)
        ]
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return {"object": "list", "model": name, "data": data, "usage": usage}
