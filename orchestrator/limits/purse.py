"""The budget. A call reserves the most that it can cost, so the cap holds whatever the provider answers."""

import math
from dataclasses import dataclass


@dataclass
class Purse:
    """`spent` also holds the reservations of calls whose cost is unknown; `cost_usd` holds only what is known."""

    cap: float = math.inf
    spent: float = 0.0
    cost_usd: float = 0.0
    unpriced_calls: int = 0
    lost_calls: int = 0
    reserved: float = 0.0
    batched: float = 0.0  # reserved for providers' open batches
    _reservations: int = 0

    @property
    def left(self) -> float:
        return self.cap - self.spent

    def allows(self, amount: float) -> bool:
        """Money in flight stays under a quarter of what is left, so that one crash cannot use up the budget."""
        if self._reservations:
            return not amount or 4 * (self.reserved + amount) <= self.cap - self.spent - self.batched
        return not amount or amount <= self.cap - self.spent - self.batched + 1e-12

    def allows_batch(self, amount: float) -> bool:
        """A crash loses no batch, so batches may hold nearly all. The rest keeps other models going meanwhile."""
        free = self.cap - self.spent - self.reserved
        return self.batched + amount <= 0.9 * free or (self.batched < 1e-12 and amount <= free)

    def reserve(self, amount: float) -> None:
        self.reserved += amount
        self._reservations += amount > 0

    def settle(self, reserved: float, cost: float | None, lost: bool) -> float:
        """Gives what the call counts against the budget."""
        self._reservations -= reserved > 0
        self.reserved = self.reserved - reserved if self._reservations else 0.0
        if cost is not None:
            self.cost_usd += cost
        elif lost:
            self.lost_calls += 1
        else:
            self.unpriced_calls += 1
        self.spent += (charged := reserved if cost is None else cost)
        return charged
