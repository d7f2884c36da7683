"""How many threads the "cpu" device uses. Results do not depend on it."""

from solvers.checks import Count, checked


def set_threads(count: int | None) -> None:
    """None means the cores that this process may use, within its container's quota, up to 16."""
    from solvers.compiler.cpu import pool

    pool.set_threads(checked("the number of threads", Count | None, count))


def get_threads() -> int:
    from solvers.compiler.cpu import pool

    return pool.threads()
