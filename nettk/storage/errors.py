"""What goes wrong with files, and how names from them appear in messages."""


class FileFormatError(ValueError):
    """A file is damaged, foreign or too new."""


class DamagedFileError(FileFormatError):
    """A file of ours was cut short or changed after it was sealed."""


def quoted(name: str) -> str:
    """A name from a file, made short and free of control characters."""
    return repr(name if len(name) <= 200 else f"{name[:100]}...{name[-97:]}")
