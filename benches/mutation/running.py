"""Runs programs that may hang, or take all memory."""

import os
import resource
import signal
import subprocess
import time
from contextlib import suppress

FATAL = {signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT, signal.SIGILL, signal.SIGFPE, signal.SIGTRAP}
# Processor time, so that a busy machine keeps the same mutants. A workload takes a tenth of this, or less.
HANG_SECONDS = 0.4


def dies(command: list[str], memory: int = 16 << 30) -> bool:
    def limit() -> None:
        resource.setrlimit(resource.RLIMIT_AS, (memory, memory))
        signal.setitimer(signal.ITIMER_PROF, HANG_SECONDS)

    null = subprocess.DEVNULL
    try:
        ran = subprocess.run(
            command, stdin=null, stdout=null, stderr=subprocess.PIPE, preexec_fn=limit, timeout=30, check=False
        )
    except subprocess.TimeoutExpired:
        return False
    # Rust aborts on a second panic, and when memory is refused.
    return -ran.returncode in FATAL and b"panicked" not in ran.stderr and b"memory allocation of" not in ran.stderr


def always_dies(command: list[str]) -> bool:
    return all(dies([*prefix, *command]) for prefix in ([], ["setarch", "-R"]) for _ in range(3))


def timed(command: list[str], timeout: float, settings: dict[str, str] | None = None) -> tuple[str, float]:
    """What the command writes to stderr, and how long it takes. Its process group ends with it."""
    start, null = time.perf_counter(), subprocess.DEVNULL
    environment = os.environ | (settings or {})
    with subprocess.Popen(
        command, stdin=null, stdout=null, stderr=subprocess.PIPE, env=environment, process_group=0
    ) as child:
        try:
            errors = child.communicate(timeout=timeout)[1]
        except (subprocess.TimeoutExpired, KeyboardInterrupt) as stop:
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
            if isinstance(stop, KeyboardInterrupt):
                raise
            errors = child.communicate()[1] + b"\ntimed out"
    return errors.decode(errors="replace"), time.perf_counter() - start
