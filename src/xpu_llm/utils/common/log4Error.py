"""ipex-llm's scripts check their arguments with this."""


def invalidInputError(condition: object, errMsg: str, fixMsg: str | None = None) -> None:
    """Raise a `RuntimeError` unless `condition` holds."""
    if not condition:
        raise RuntimeError(f"{errMsg}\n{fixMsg}" if fixMsg else errMsg)
