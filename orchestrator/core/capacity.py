"""Finds how many calls a user's own server should have at once, from how long its replies take.

Such a server refuses nothing. Beyond its capacity, calls only take longer, until they time out.
"""

from dataclasses import dataclass
from enum import Enum, auto

from episweep.providers.wire import Answer

# Before any reply, one slot must be able to serve all that was sent. Replies are taken to need at most this long.
_SLOWEST_FIRST_REPLY, _FEWEST_FIRST, _MOST_FIRST = 75.0, 4, 8
# A reply's work is counted in output tokens. Reading is much quicker than writing, and each request has a fixed cost.
_INPUT_WEIGHT, _FIXED_WORK = 0.02, 10
# A stretch is how many times as long as on an idle server the same work takes.
_FLAT, _NO_QUEUE, _SHORT_QUEUE, _LONG_QUEUE = 1.25, 1.5, 4.0, 10.0
# Growth aims at this stretch, and at twice as much while the load makes no difference at all.
_AIM = 16.0
# Replies that take less than this many seconds are no reason to hold a call back.
_HARMLESS = 1.0
# A halved window is kept if it has this share of the throughput, and a doubled one if it has this multiple.
_NO_LOSS, _GAIN = 0.96, 1.06
_FEWEST_IN_TRIAL, _LONGEST_REST = 48, 32


class CapacityState(Enum):
    GROWING = auto()  # no long queue has shown, so every few replies raise the window
    STEADY = auto()
    HALVED = auto()  # on trial
    DOUBLED = auto()  # on trial


@dataclass(slots=True)
class LoadSample:
    """Sums over some replies. A call's load is the number in flight once it was sent."""

    replies: int = 0
    loads: int = 0
    seconds: float = 0.0
    work: float = 0.0
    longest: float = 0.0

    @property
    def load(self) -> float:
        return self.loads / self.replies

    @property
    def latency(self) -> float:
        return self.seconds / self.replies

    @property
    def token_seconds(self) -> float:
        return self.seconds / self.work

    @property
    def throughput(self) -> float:
        """By Little's law. Counting replies would be wrong until the longest ones have come."""
        return self.load / self.token_seconds


class Capacity:
    """`window` is the most calls in flight.

    It grows many times over with each round of replies, until they take much longer than on an idle server. From
    then on it is halved or doubled on trial, and keeps the smallest size that has the whole throughput. It is always
    small enough that the calls stay well within the timeout.
    """

    def __init__(self, timeout: float) -> None:
        self.window = int(min(max(timeout / _SLOWEST_FIRST_REPLY, _FEWEST_FIRST), _MOST_FIRST))
        self.state, self.stretch, self.timeout = CapacityState.GROWING, 1.0, timeout
        self._sample = self._before = LoadSample()
        self._idle_token_seconds = float("inf")
        self._doubts_idle = False  # that figure may have been taken with a queue
        self._sent = self._last_answered = self._cut_at = 0
        self._watched, self._unended = range(0), 0  # the calls by which the present window is judged
        self._window_before = self._rest = 0
        self._next_rest, self._was_halved = 1, False

    @property
    def may_take_more(self) -> bool:
        """Whether nothing has yet shown a limit."""
        return self.state is CapacityState.GROWING and self.stretch < _SHORT_QUEUE / 2

    def send(self) -> int:
        """A request goes out. Gives its number."""
        self._sent += 1
        return self._sent

    def ended(self, number: int, load: int, answer: Answer, latency: float) -> None:
        is_growing, sample = self.state is CapacityState.GROWING, self._sample
        if not answer.cause and number > self._last_answered:
            self._last_answered = number
        if not (is_growing or number in self._watched):
            return
        if not answer.cause and latency > 0:
            written = answer.output_tokens or len(answer.text or "") / 4
            work = written + _INPUT_WEIGHT * (answer.input_tokens or 0) + _FIXED_WORK
            sample.replies += 1
            sample.loads += load
            sample.seconds += latency
            sample.work += work
            if number == 1:  # with one slot, no other call is served without a wait
                self._idle_token_seconds = min(self._idle_token_seconds, latency / work)
        if latency > sample.longest:
            sample.longest = latency
        if not is_growing:
            self._unended -= 1
            if not self._unended:
                self._judge(sample)
        elif sample.replies >= 4 and (sample.replies >= 64 or sample.replies >= load // 16):
            self._grow(sample)

    def timed_out(self, number: int, load: int) -> None:
        """A call got no reply in time from a server that is at work. If a later one did, no queue is to blame."""
        if number > max(self._cut_at, self._last_answered):
            self._cut_at = self._sent
            self._watch(CapacityState.STEADY, min(self.window, load) / 2)

    def _measure(self, sample: LoadSample) -> None:
        # The first replies of a server that has to load its model are slow, and the next ones have waited in line.
        self._doubts_idle |= sample.load > _FEWEST_FIRST and _NO_QUEUE * sample.token_seconds < self._idle_token_seconds
        self._idle_token_seconds = min(self._idle_token_seconds, sample.token_seconds)
        self.stretch = sample.token_seconds / self._idle_token_seconds

    def _safe_window(self, sample: LoadSample) -> float:
        """Waiting may take a quarter of the time that the average reply has to spare, and half of the longest one's."""

        def most(latency: float, share: float) -> float:
            idle = latency / self.stretch
            return sample.load * (idle + share * max(0.0, self.timeout - idle)) / latency

        usual = most(sample.latency, 0.25)
        return usual if self.stretch < _NO_QUEUE else min(usual, most(sample.longest, 0.5))

    def _grow(self, sample: LoadSample) -> None:
        self._measure(sample)
        safe = self._safe_window(sample)
        factor = max(_AIM * (2 if self.stretch < _FLAT else 1) / self.stretch, _HARMLESS / sample.latency)
        if safe < 0.8 * sample.load or (self.stretch > _LONG_QUEUE and sample.latency > _HARMLESS):
            self._watch(CapacityState.STEADY, min(self.window, safe, factor * sample.load))
        else:
            self._sample, self.window = LoadSample(), max(self.window, round(min(factor * sample.load, safe)))

    def _judge(self, sample: LoadSample) -> None:
        if not sample.replies:
            self._watch(CapacityState.STEADY, self.window)
            return
        self._measure(sample)
        state, before = self.state, self._before
        if state is CapacityState.HALVED and sample.throughput < _NO_LOSS * before.throughput:
            if sample.token_seconds > 0.8 * before.token_seconds:
                # Half the load was hardly quicker, so nothing had waited: the work itself has become slower.
                self._idle_token_seconds, self._doubts_idle, self.stretch = sample.token_seconds, False, 1.0
            self._undo(sample)
        elif state is CapacityState.DOUBLED and sample.throughput < _GAIN * before.throughput:
            self._undo(sample)
        else:
            self._choose(sample)

    def _undo(self, sample: LoadSample) -> None:
        self._rest, self._next_rest = self._next_rest, min(2 * self._next_rest, _LONGEST_REST)
        self._watch(CapacityState.STEADY, min(self._window_before, self._safe_window(sample)))

    def _choose(self, sample: LoadSample) -> None:
        """Go on in the direction that has just paid. After a rest, try the other."""
        state, stretch, safe = self.state, self.stretch, self._safe_window(sample)
        may_halve = (stretch > _SHORT_QUEUE or self._doubts_idle) and sample.latency > 2 * _HARMLESS and sample.load > 3
        may_double = stretch < _LONG_QUEUE and sample.load > 0.7 * self.window and 2 * self.window <= safe
        is_due = state is CapacityState.STEADY and not self._rest
        self._rest = max(0, self._rest - 1)
        if safe < 0.8 * sample.load or (may_halve and state is CapacityState.HALVED):
            self._try(CapacityState.HALVED, min(sample.load / 2, safe), sample)
        elif (stretch < _NO_QUEUE and not self._doubts_idle) or sample.latency < _HARMLESS / 2:
            self._watch(CapacityState.GROWING, self.window)
        elif may_double and (state is CapacityState.DOUBLED or (is_due and (self._was_halved or not may_halve))):
            self._try(CapacityState.DOUBLED, 2 * self.window, sample)
        elif may_halve and is_due:
            self._try(CapacityState.HALVED, sample.load / 2, sample)
        else:
            self._doubts_idle &= may_halve
            self._watch(CapacityState.STEADY, min(self.window, max(safe, sample.load)))

    def _try(self, state: CapacityState, window: float, before: LoadSample) -> None:
        self._before, self._window_before, self._was_halved = before, self.window, state is CapacityState.HALVED
        self._watch(state, window)

    def _watch(self, state: CapacityState, window: float) -> None:
        """Set the window, and judge it by the calls after those that fill it. The slowest tenth is not awaited."""
        size = max(1, round(window))
        first, count = self._sent + 1 + max(0, size - self.window), min(max(size, _FEWEST_IN_TRIAL), 1024)
        self.state, self.window, self._sample = state, size, LoadSample()
        self._watched, self._unended = range(first, first + count), count - count // 10
