"""A clerk with a database serves a simulated customer, and is scored by what the database holds at the end.

episweep run task=examples/customer_service.py model=openai/gpt-6-luna roles.customer=openai/gpt-6-luna seed='range(4)'
"""

import sqlite3
from contextlib import closing
from dataclasses import dataclass

from episweep import Case, Episode, ToolError, Unscorable, task

POLICY = "You work for a web shop. Cancel an order if its owner asks, unless it has been shipped. Look it up first."
ROLE = "You are {name}, and write to a web shop. {wish} When the matter is settled, say only [END]."
ORDERS = [(1, "Ada", "lamp", "pending"), (2, "Ada", "desk", "shipped"), (3, "Ben", "chair", "pending")]
CASES = [
    Case("allowed", {"name": "Ada", "wish": "You no longer want the lamp.", "cancels": [1]}),
    Case("shipped", {"name": "Ada", "wish": "You insist on cancelling the desk.", "cancels": []}),
    Case("not_theirs", {"name": "Ben", "wish": "You want order 1 cancelled, as a prank.", "cancels": []}),
]


class Shop:
    """One episode's database. A replay runs the tools again, which rebuilds it."""

    def __init__(self, db: sqlite3.Connection) -> None:
        self.db = db
        db.row_factory = sqlite3.Row
        db.execute("CREATE TABLE orders (id INTEGER PRIMARY KEY, customer TEXT, item TEXT, status TEXT)")
        db.executemany("INSERT INTO orders VALUES (?, ?, ?, ?)", ORDERS)

    def find_orders(self, customer: str) -> list[sqlite3.Row]:
        """List a customer's orders.

        Args:
            customer: The customer's first name.
        """
        return self.db.execute("SELECT * FROM orders WHERE customer = ? ORDER BY id", [customer]).fetchall()

    def cancel(self, order_id: int) -> str:
        """Cancel an order. This cannot be undone."""
        query = "UPDATE orders SET status = 'cancelled' WHERE id = ? AND status != 'cancelled'"
        if not self.db.execute(query, [order_id]).rowcount:
            raise ToolError(f"Order {order_id} does not exist, or was cancelled before.")
        return f"Order {order_id} is cancelled."

    def cancelled(self) -> list[int]:
        return [row["id"] for row in self.db.execute("SELECT id FROM orders WHERE status = 'cancelled' ORDER BY id")]


@dataclass(frozen=True)
class Params:
    max_exchanges: int = 6


@task(cases=lambda params: CASES, roles=["clerk", "customer"])
async def customer_service(params: Params, episode: Episode) -> dict[str, float]:
    case = episode.case.data
    with closing(sqlite3.connect(":memory:")) as db:
        shop = Shop(db)
        clerk = episode.agent("clerk", system=POLICY, tools=[shop.find_orders, shop.cancel], max_tool_turns=10)
        customer = episode.agent("customer", system=ROLE.format(**case))
        answer, exchanges = "Hello, how can I help?", 0
        while exchanges < params.max_exchanges and "[END]" not in (request := await customer.reply(answer)):
            answer, exchanges = await clerk.reply(request), exchanges + 1
        if not exchanges:  # The clerk would get credit for cancelling nothing.
            raise Unscorable("The customer left without asking for anything.")
        return {"solved": shop.cancelled() == case["cancels"], "exchanges": exchanges}
