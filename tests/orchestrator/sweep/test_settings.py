"""What the command line and Python can say, and what they are told when it is wrong."""

import numpy as np
import pytest
from click.testing import CliRunner

from episweep import ConfigError
from episweep.cli import main
from support.server import Server
from support.sweeps import Sweep

pytestmark = pytest.mark.usefixtures("write")
BASE = ("task=kinds.py", "model=scripted/echo")


def test_commas_and_ranges_sweep_every_combination():
    models = ["ollama/llama3:8b", "vertex_ai/claude-3@20240229"]
    sweep = Sweep("task=kinds.py", f"model={','.join(models)}", "task.turns=5,10", "seed=range(3)")
    assert sweep.values("turns", "model", "seeds") == [(n, model, [0, 1, 2]) for n in (5, 10) for model in models]


def test_a_hundred_million_seeds_are_not_expanded():
    assert Sweep(*BASE, "seed=range(100000000)").cells[0].seeds == ((0, 100_000_000),)


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("label=1.10", "1.10"),
        ("label=no", "no"),
        ("label=null", "null"),
        ("label=007", "007"),
        ("answer=no", "no"),
        ("heat=1", 1.0),
        ("turns=1e1", 10),
        ("loud=True", True),
        ("mood=CROSS", "cross"),
        ("topics=[rent,'a, b']", ["rent", "a, b"]),
        ("weights={1:0.5}", {"1": 0.5}),
        ("weights.2=1", {"2": 1.0}),
        ("buyer.limit=9", {"limit": 9, "title": "buyer"}),
    ],
)
def test_a_parameter_is_read_as_its_type(override, expected):
    [value] = Sweep(*BASE, f"task.{override}").values(override.partition("=")[0].partition(".")[0])
    assert value == expected and type(value) is type(expected)


def test_hydras_prefixes_add_and_remove():
    sweep = Sweep(*BASE, "+sampling.top_p=0.5", "++sampling.temperature=1", "~sampling.top_p")
    assert sweep.values("sampling") == [{"temperature": 1.0}]


@pytest.mark.parametrize("section", ["models", "models.scripted/echo", "models.scripted/echo.sampling"])
def test_null_empties_a_section(section):
    given = ("models.scripted/echo.sampling.top_p=1", "sampling.top_k=1", "roles.speaker=openai/m")
    assert Sweep(*BASE, *given, f"{section}=null", "sampling=null", "roles=null").ids == Sweep(*BASE).ids


def test_python_can_give_mappings_ranges_and_arrays():
    sweep = Sweep(*BASE, {"task": {"turns": np.int64(2)}}, seed=range(2), sweep={"task.heat": np.linspace(0, 1, 3)})
    assert sweep.values("turns", "heat", "seeds") == [(2, heat, [0, 1]) for heat in (0, 0.5, 1)]


def test_a_parameter_applies_to_the_swept_tasks_that_have_it():
    sweep = Sweep("task=kinds.py,talk.py", "model=scripted/echo", "task.label=a,b", "task.turns=2")
    found = [(cell.task, cell.params["turns"], cell.params.get("label")) for cell in sweep.cells]
    assert found == [("kinds", 2, "a"), ("kinds", 2, "b"), ("talk", 2, None)]


def test_a_models_own_settings_beat_the_shared_ones():
    shared = ("sampling.temperature=1", "sampling.top_p=0.9", "api.rpm=10", "api.timeout=5")
    own = ("models.cold.id=openai/m", "models.cold.sampling.temperature=0", "models.openai/gpt-4.1.api.rpm=99")
    sweep = Sweep("task=talk.py", "model=cold,openai/gpt-4.1", *shared, *own)
    assert sweep.values("sampling") == [{"temperature": 0, "top_p": 0.9}, {"temperature": 1, "top_p": 0.9}]
    assert [(api.rpm, api.timeout) for api in map(sweep.project.api, ["cold", "openai/gpt-4.1"])] == [(10, 5), (99, 5)]


def test_only_the_sampling_that_is_set_is_sent_and_each_role_gets_its_model(lab):
    with Server() as server:
        lab.run(lab.talk, "model=openai/a", "roles.guest=openai/b", "sampling.top_p=0.5", *server.overrides())
    assert lab.sql("SELECT DISTINCT agent, model, sampling FROM calls ORDER BY ALL") == [
        ("guest", "openai/b", '{"top_p":0.5}'),
        ("host", "openai/a", '{"top_p":0.5}'),
    ]


def test_an_untaken_role_and_a_judge_that_follows_the_model_get_warnings(lab):
    judged = lab.task("@task(roles=['player', 'judge'], judges=['judge'])\nasync def t(params, episode): ...")
    untaken, judge = Sweep(judged, "model=openai/a,openai/b", "roles.jduge=openai/c").warnings
    assert "'jduge'" in untaken and "roles.judge=" in judge
    assert not Sweep(judged, "model=openai/a,openai/b", "roles.judge=openai/c").warnings


def test_operational_keys_persist_until_overridden(lab):
    lab.run(*BASE, "budget.usd=5", "concurrency=7")
    lab.resume("budget.usd=9")
    config = "SELECT config->>'$.budget.usd', config->>'concurrency' FROM launches ORDER BY started_at DESC LIMIT 1"
    assert lab.one(config) == ("9.0", "7")
    with pytest.raises(ConfigError, match="seed would be another sweep"):
        lab.resume("seed=4")


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ("modle=x", ["'modle'", "Did you mean 'model'"]),
        ("turns=2", ["task.turns"]),
        ("temperature=0", ["Did you mean 'sampling.temperature'"]),
        ("task.trns=2", ["'task.trns'", "Did you mean 'task.turns'"]),
        ("task.buyer.limt=2", ["Did you mean 'task.buyer.limit'"]),
        ("api.rmp=5", ["'api.rmp'", "Did you mean 'api.rpm'"]),
        ("api.price.inptu=5", ["Did you mean 'api.price.input'"]),
        ("budget.us=5", ["Did you mean 'budget.usd'"]),
        ("budget=5", ["budget must be a mapping with the keys usd"]),
        ("sampling.temprature=0", ["Did you mean 'sampling.temperature'"]),
        ("models.x.ap.rpm=5", ["Did you mean 'models.x."]),
        ("models.scripted/eko.sampling.top_p=1", ["Did you mean 'scripted/echo'"]),
        ("models.scripted/eko.api.rpm=1", ["Did you mean 'scripted/echo'"]),
        ("task=negotation", ["Did you mean 'negotiation'"]),
        ("task=talk", ["Did you mean 'talk.py'"]),
        ("task=absent.py", ["no task file", "absent.py"]),
        ("task=talk.py:tlak", ["Did you mean 'talk'"]),
        ("experiment=dmeo", ["Did you mean 'demo'"]),
        ("model=scripted/eko", ["Did you mean 'scripted/echo'"]),
        ("model=null", ["Name a model"]),
        ("model=", ["name is empty"]),
        ("out=", ["out is empty"]),
        ("task=[a,b]", ["task=a,b"]),
        ("task.name.x=1", ["task.name takes one value"]),
        ("sweep.seed=1,2", ["belongs in a sweep file"]),
        ("task.label=caf\udce9", ["task.label is not UTF-8"]),
        ("engine=rya", ["engine.name must be one of local, ray"]),
        ("engine.address=auto", ["engine=ray"]),
        ("task.turns=many", ["task.turns must be a whole number, not 'many'"]),
        ("task.turns=2.5", ["task.turns must be a whole number"]),
        ("task.turns=true", ["task.turns must be a whole number"]),
        ("task.turns=[2,3]", ["A list is one value", "task.turns=a,b"]),
        ("task.turns=0", ["turns must be at least 1"]),
        ("task.turns=13", ["under task", "KeyError"]),
        ("task.turns.x=1", ["task.turns must be"]),
        ("task.heat=nan", ["task.heat"]),
        ("task.loud=yes", ["task.loud must be true or false"]),
        ("task.mood=clam", ["one of calm, cross"]),
        ("task.topics=rent", ["task.topics must be a list"]),
        ("task.topics=[1.10]", ["task.topics[0] must be text", "quotes"]),
        ("task.weights={a:1}", ["task.weights.a must be a whole number"]),
        ("task.notes=absent.txt", ["task.notes", "absent.txt"]),
        ("task.label=${nothing}", ["nothing"]),
        ("sampling.temperature=hot", ["sampling.temperature must be a number"]),
        ("sampling.max_tokens=0", ["sampling.max_tokens must be above 0"]),
        ("sampling=3", ["Cannot set sampling"]),
        ("roles=x", ["Cannot set roles"]),
        ("seed=1.5", ["seed must be a whole number"]),
        ("seed=-1", ["seed takes"]),
        ("seed=range(0)", ["seed sweeps over no values"]),
        (f"seed=range({10**30})", ["seed sweeps over more than"]),
        ("task.turns=range(1,1000) task.heat=range(1000)", ["999,000 cells"]),
        ("concurrency=0", ["concurrency must be a number above 0"]),
        ("budget.usd=-1", ["usd must be"]),
        ("concurrency=1,2", ["concurrency", "cannot be swept"]),
        ("task.turns=1,2 api.pool=p${task.turns}", ["api.pool has one value", "task.turns"]),
        ("api.rpm=1,2", ["cannot be swept", "models.NAME.api.rpm"]),
        ("api.base_url=localhost:8000", ["http://"]),
        ("seed", ["seed", "An override needs `=`"]),
    ],
)
@pytest.mark.parametrize("command", ["run", pytest.param("plan", marks=pytest.mark.slow)])
def test_a_wrong_setting_exits_2_with_its_name_and_makes_no_folder(lab, command, overrides, words):
    result = CliRunner().invoke(main, [command, *BASE, f"out={lab.out}", *overrides.split()])
    assert result.exit_code == 2 and not result.stdout and not lab.out.exists()
    assert all(word in result.stderr for word in words), result.stderr


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("x = 1", "holds no task"),
        ("def broken(:", "SyntaxError"),
        ("import no_such_module", "no_such_module"),
        ("@task\ndef t(params, episode): ...", "async def t"),
        ("@task\nasync def t(params: int, episode): ...", "dataclass"),
        ("@task\nasync def t(params: 'Missing', episode): ...", "Missing"),
        ("@dataclass\nclass P:\n    x: 'Gone' = 1\n@task\nasync def t(params: P, episode): ...", "Gone"),
        ("@dataclass\nclass P:\n    x: int\n@task\nasync def t(params: P, episode): ...", "task.x has no default"),
        ("@task\nasync def a(params, episode): ...\n@task\nasync def b(params, episode): ...", "own.py:a"),
    ],
)
def test_a_wrong_task_file_is_explained(lab, code, words):
    with pytest.raises(ConfigError, match=words):
        Sweep(lab.task(code), "model=scripted/echo")


def test_a_key_that_is_typed_as_a_setting_is_not_repeated():
    for override in ("api.key_env=sk-secret-1", "api.key=sk-secret-1", "api.base_url=http://me:sk-secret-1@host/v1"):
        with pytest.raises(ConfigError) as caught:
            Sweep(*BASE, override)
        assert "secret" not in str(caught.value)
