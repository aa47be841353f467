"""A model server of the user's own. It refuses nothing: what finds no free slot waits in line."""

import heapq
import itertools
from collections import deque
from dataclasses import dataclass


@dataclass(eq=False)
class Job:
    client: object
    work: float
    on_end: object
    is_alive: bool = True
    is_running: bool = False


class ModelServer:
    """With a `knee`, all running requests slow down as the batch grows, so that throughput rises smoothly."""

    is_alive = True

    def __init__(self, clock, model, slots):
        self.slots, self.timeouts = slots, 0
        self._clock, self._model = clock, model
        self._line, self._running, self._batch = deque(), [], 0
        self._tickets = itertools.count()
        self._progress = self._at = 0.0  # the seconds of work that a request would have got by that time
        self._ready_at = None
        self._alarm = 0

    def speed(self, batch):
        """Of each request, where 1 is that of one alone."""
        knee = self._model.knee
        return (knee + 1) / (knee + batch) if knee else 1.0

    @property
    def capacity(self):
        """Seconds of work in a second."""
        return self.slots * self.speed(self.slots)

    def take(self, client, work, timeout, on_end):
        """Calls `on_end` with whether the request was served before its client hung up. A dead one loses its place."""
        if self._ready_at is None:
            self._ready_at = self._clock.now + self._model.cold_start
            self._clock.after(self._model.cold_start, self, self._advance)
        self._line.append(job := Job(client, work, on_end))
        self._clock.after(timeout, job, self._hang_up, job)
        self._advance()

    def _hang_up(self, job):
        self.timeouts += job.client.is_alive
        self._catch_up()
        self._end(job, False)
        self._advance()

    def _end(self, job, is_whole):
        job.is_alive = False
        self._batch -= job.is_running
        job.on_end(is_whole)

    def _catch_up(self):
        self._progress += (self._clock.now - self._at) * self.speed(self._batch)
        self._at = self._clock.now

    def _advance(self, alarm=None):
        if alarm not in (None, self._alarm) or self._clock.now < self._ready_at:
            return
        self._catch_up()
        while self._running and self._running[0][0] <= self._progress + 1e-9:
            if (job := heapq.heappop(self._running)[2]).is_alive:
                self._end(job, True)
        while self._line and self._batch < self.slots:
            if (job := self._line.popleft()).is_alive and job.client.is_alive:
                job.is_running, self._batch = True, self._batch + 1
                heapq.heappush(self._running, (self._progress + job.work, next(self._tickets), job))
        self._alarm += 1
        if self._running:
            seconds = (self._running[0][0] - self._progress) / self.speed(self._batch)
            self._clock.after(seconds, self, self._advance, self._alarm)
