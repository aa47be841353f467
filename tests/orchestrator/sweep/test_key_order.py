"""A mapping keeps the order that the user wrote, and two orders never pass for one in silence."""

import json

import pytest

from episweep.results.status import status
from support.sweeps import Sweep

FREE = ("task=kinds.py", "model=scripted/echo")
FIRST, SECOND = "{properties:{why:{},answer:{}}}", "{properties:{answer:{},why:{}}}"
FILE = "sampling:\n  response_format: {properties: {why: {}, answer: {}}}\n"


@pytest.mark.parametrize(
    "setting", [f"sampling.response_format={FIRST}", "plain.yaml", "composed.yaml", "sampling=strict", "named.yaml"]
)
def test_the_written_order_reaches_the_cell_and_its_spec(write, setting):
    write("plain.yaml", FILE + "out: runs/${task.name}")
    write("composed.yaml", "defaults: [plain, _self_]")
    write("conf/sampling/strict.yaml", FILE.partition("\n")[2])
    write("named.yaml", "models:\n scripted/echo:\n  " + FILE.replace("\n  ", "\n    "))
    [cell] = Sweep(*FREE, setting).cells
    for sampling in (cell.sampling["scripted/echo"], cell.spec["players"]["scripted/echo"]["sampling"]):
        assert list(sampling["response_format"]["properties"]) == ["why", "answer"]


def test_a_whole_mapping_has_the_users_order_and_a_part_has_the_defaults(lab, write):
    own = lab.task("""
        @dataclass
        class Params:
            shares: dict[str, int] = field(default_factory=lambda: {"a": 1, "b": 2})
        @task
        async def split(params: Params, episode): ...
    """)
    for given, order in [("{b:5,a:1}", ["b", "a"]), ("{b:5}", ["a", "b"])]:
        assert list(Sweep(own, FREE[1], f"task.shares={given}").values("shares")[0]) == order


@pytest.mark.parametrize(
    ("setting", "key"),
    [
        (f"sampling.response_format={FIRST},{SECOND}", "sampling.response_format.properties"),
        (f"sampling.tools=[{FIRST}],[{SECOND}]", "sampling.tools.properties"),
        ("task.weights={1:1,2:2},{2:2,1:1}", "task.weights"),
    ],
)
def test_two_orders_in_one_sweep_are_named(write, setting, key):
    [warning] = Sweep(*FREE, setting).warnings
    assert f"gives {key} with its keys in two orders" in warning


def test_the_order_of_the_settings_themselves_is_no_cause_for_a_warning(lab, write):
    lab.run(*FREE, "sampling.top_p=1", "sampling.temperature=0")
    lab.run(*FREE, "sampling.temperature=0", "sampling.top_p=1")
    assert not status(lab.out)["warnings"]


def test_a_run_keeps_the_order_that_it_has_and_the_remedy_gives_two_cells(lab, write):
    lab.run(*FREE, f"sampling.response_format={FIRST}")
    lab.run(*FREE, f"sampling.response_format={SECOND}", "seed=1")
    assert "in another order" in str(status(lab.out)["warnings"])
    assert list(
        json.loads(lab.one("SELECT sampling['scripted/echo'] FROM cells"))["response_format"]["properties"]
    ) == [
        "why",
        "answer",
    ]
    named = [
        f"models.{name}={{id:scripted/echo,sampling:{{response_format:{form}}}}}"
        for name, form in [("a", FIRST), ("b", SECOND)]
    ]
    assert len({cell.setup for cell in Sweep(FREE[0], "model=a,b", *named).cells}) == 2
