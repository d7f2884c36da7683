"""The "cuda" back end."""


def is_usable() -> bool:
    return False
