"""Limits on memory and CPU time for the fuzzers. They require Linux."""

import resource
import signal
from contextlib import contextmanager
from pathlib import Path


def limit_memory(extra_bytes):
    """Lets this process allocate `extra_bytes` more address space. Start JAX's threads first: they reserve some."""
    used_bytes = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used_bytes + extra_bytes,) * 2)


def _raise_timeout(*_):
    raise TimeoutError("the CPU time limit was exceeded")


@contextmanager
def limit_cpu_time(seconds):
    """Raises `TimeoutError` in a block that takes more than `seconds` of CPU time."""
    signal.signal(signal.SIGPROF, _raise_timeout)
    signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
