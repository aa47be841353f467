import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from episweep import Case, ConfigError, read_cases

ROWS = [{"id": "a", "question": "Où, et quand?"}, {"id": "b", "question": 'Say "hi"\nnow'}]
CSV = 'id,question\na,"Où, et quand?"\nb,"Say ""hi""\nnow"\n'
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
QUIZ = """
@task
async def quiz(params, episode: Episode):
    return {"answer": await episode.agent("pupil").reply(episode.case.data["question"])}
"""


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("cases.csv", CSV),
        ("CASES.CSV", "\ufeff" + CSV.replace("\n", "\r\n")),
        ("cases.csv", "\n" + CSV + "\n,\n \n"),
        ("cases.csv", 'sep=;\nid;question\na;Où, et quand?\nb;"Say ""hi""\nnow"'),
        ("cases.csv", 'id , question,\na,"Où, et quand?",\nb,"Say ""hi""\nnow",\n'),
        ("cases.csv", 'id, question\na, "Où, et quand?"\nb, "Say ""hi""\nnow"\n'),
        ("cases.csv", ',id,question\n0,a,"Où, et quand?"\n1,b,"Say ""hi""\nnow"\n'),
        ("cases.tsv", 'id\tquestion\na\tOù, et quand?\nb\t"Say ""hi""\nnow"\n'),
        ("cases.jsonl", LINES),
        ("cases.jsonl", "\ufeff" + LINES.replace("\n", "\r\n\r\n")),
    ],
)
def test_a_file_as_people_save_it_gives_the_same_cases(write, name, content):
    assert read_cases(write(name, content)) == [Case(row["id"], row) for row in ROWS]


def test_a_spreadsheets_id_column_names_the_cases(write):
    assert [case.id for case in read_cases(write("cases.csv", "ID;n\na ;1\n;2"))] == ["a", "2"]


def test_parquet_keeps_its_types_and_rows_without_an_id_are_numbered(tmp_path):
    pq.write_table(
        pa.Table.from_pylist(rows := [{"n": 1, "tags": ["x"]}, {"n": None, "tags": []}]), tmp_path / "c.parquet"
    )
    assert read_cases(tmp_path / "c.parquet") == [Case("1", rows[0]), Case("2", rows[1])]


@settings(max_examples=40, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.text(' a,;\t"\né\u2028', min_size=1).filter(str.strip), min_size=1), st.sampled_from(",;\t"))
def test_any_quoted_text_survives_any_separator(write, texts, separator):
    rows = [f'{at}{separator}"' + text.replace('"', '""') + '"' for at, text in enumerate(texts)]
    file = write("cases.csv", "\r\n".join([f"id{separator}text", *rows]))
    assert [case.data["text"] for case in read_cases(file)] == texts


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("cases.csv", CSV.encode("cp1252"), "not UTF-8"),
        ("cases.csv", CSV.encode("utf-16-le"), "not UTF-8"),
        ("cases.csv", "My cases\n\n" + CSV, "line 3.*first row names the columns"),
        ("cases.csv", "id,question\na,Où, et quand?", "line 2: column 3 holds"),
        ("cases.csv", "id,id\na,b", "two columns are named 'id'"),
        ("cases.csv", 'id,question\na,"open', "line 2"),
        ("cases.jsonl", LINES + "[1]", "line 3.*one JSON object"),
        ("cases.jsonl", '{"a":' * 100_000, "line 1"),
        ("cases.parquet", "id\na", "Cannot read"),
        ("cases.xlsx", "", r"\.csv"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_wrong_file_is_refused_with_the_cause(write, name, content, words):
    with pytest.raises(ConfigError, match=words):
        read_cases(write(name, content))


@pytest.mark.parametrize(("content", "words"), [("id\na\na", "two cases with the id 'a'"), ("id\n", "no cases")])
def test_cases_must_exist_and_differ(lab, write, content, words):
    with pytest.raises(ConfigError, match=words):
        lab.run(lab.talk, "model=scripted/echo", f"task.cases={write('cases.csv', content)}")


def test_any_task_takes_cases_and_only_new_or_changed_ones_are_bought(lab, write):
    settings = (lab.task(QUIZ), "model=scripted/echo", "seed=0,1")
    lab.run(*settings, f"task.cases={write('cases.csv', CSV)}")
    answers = lab.sql("SELECT DISTINCT case_id, metrics.answer FROM episodes ORDER BY ALL")
    assert answers == [tuple(row.values()) for row in ROWS]
    changed = LINES.replace("now", "later") + '{"id": "c", "question": "Why?"}'
    assert lab.run(*settings, f"task.cases={write('other.jsonl', changed)}").scored == 6
    assert lab.one("SELECT count(*) FROM calls") == 4 + 4
