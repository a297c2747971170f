"""Choosing between all threads and one. Threads that wait for each other are slower than one when a core is busy."""

import time

import numba

TRIAL_CALLS, CALLS_BETWEEN_TRIALS = 64, 4000
CLEARLY_SLOWER = 1.5  # Calls differ in their work, so a small loss may be chance.


class ThreadChoice:
    """Times some calls each way, again and again. The kernels split the rows alike either way, so no result changes."""

    def __init__(self, threads: int) -> None:
        self.threads, self.calls = threads, 0
        self.started = self.deadline = 0.0

    def tick(self) -> None:
        call, self.calls = self.calls % CALLS_BETWEEN_TRIALS, self.calls + 1
        if call > 2 * TRIAL_CALLS:
            return
        now = time.perf_counter()
        if call == 0:
            self.started = now
            numba.set_num_threads(1)
        elif call == TRIAL_CALLS:
            self.deadline = now + CLEARLY_SLOWER * (now - self.started)
            numba.set_num_threads(self.threads)
        elif call > TRIAL_CALLS and now > self.deadline:
            numba.set_num_threads(1)
