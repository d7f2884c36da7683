"""The calls on files that differ between operating systems.

No library of locks will do: ours must hold while their file is renamed, leave no file behind, and stay out of
forked children.
"""

import sys

if sys.platform == "win32":
    from .windows import inherit, open_locked, patiently, remove_if_abandoned, remove_locked, sync, sync_name
else:
    from .posix import inherit, open_locked, patiently, remove_if_abandoned, remove_locked, sync, sync_name

__all__ = ["inherit", "open_locked", "patiently", "remove_if_abandoned", "remove_locked", "sync", "sync_name"]
