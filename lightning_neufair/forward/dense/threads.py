"""Choosing between all threads and one. Threads that wait for each other are slower than one when a core is busy."""

import time

import numba

TRIAL_CALLS, CALLS_BETWEEN_TRIALS = 100, 3000


class ThreadChoice:
    """Times some calls each way, again and again. The kernels split the rows alike either way, so no result changes."""

    def __init__(self, threads: int) -> None:
        self.threads, self.calls = threads, 0
        self.times: list[float] = []

    def tick(self) -> None:
        trial, is_within = divmod(self.calls % CALLS_BETWEEN_TRIALS, TRIAL_CALLS)
        self.calls += 1
        if is_within or trial > 2:
            return
        self.times = [*self.times[:trial], time.perf_counter()]
        if trial < 2:
            numba.set_num_threads((1, self.threads)[trial])
        elif self.times[1] - self.times[0] < self.times[2] - self.times[1]:
            numba.set_num_threads(1)
