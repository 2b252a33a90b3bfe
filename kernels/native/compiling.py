"""Whether Numba is at work, which nothing can interrupt."""

from numba.core.compiler_lock import global_compiler_lock


def is_compiling() -> bool:
    """On another thread. Loading from the cache counts too."""
    if is_free := global_compiler_lock._lock.acquire(blocking=False):
        global_compiler_lock._lock.release()
    return not is_free
