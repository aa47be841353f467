"""Files of questions and of labels, as users save them."""

import pytest

from episweep import ConfigError
from episweep.judging.labels import read_labels
from episweep.judging.questions import read_questions
from episweep.storage.plan import Question

QUESTIONS = {"deal": Question("?", "yes_no"), "push": Question("?", "number"), "tone": Question("?", ["Warm", "none"])}
LABELS = {
    "deal": {"a-0": "yes", "a-1": "no"},
    "push": {"a-0": "7", "a-2": "2.5"},
    "tone": {"a-0": "Warm", "a-1": "none"},
}


def saved(folder, name, content):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder / name


def test_questions_are_text_as_they_were_written(tmp_path):
    text = "\ufeffquestions:\r\n  on:\r\n    ask: |\r\n      Is ${price} met?  \r\n    answer: [yes, no, 1.10]\r\n"
    assert read_questions(saved(tmp_path, "q.yaml", text)) == {
        "on": Question("Is ${price} met?", ["yes", "no", "1.10"])
    }


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "must have `questions:`"),
        ("questions: [a]", "must have `questions:`"),
        ("model: m\nquestions: {a: {ask: A, answer: number}}", "not 'model'"),
        ("questions: {a: Is it?}", "not valid YAML|needs `ask` and `answer`"),
        ("questions: {a: {ask: Well, is it, answer: yes_no}}", "a comma needs quotes"),
        ("questions: {a: {ask: '', answer: yes_no}}", "needs its text"),
        ("questions: {a: {ask: A, answer: bool}}", "Set `answer`"),
        ("questions: {a: {ask: A, answer: [x, X]}}", "2 to 50 choices"),
        ("questions: {a=b: {ask: A, answer: number}}", "cannot name a question"),
        ("questions:\n  a: {ask: A, answer: number}\n  a: {ask: B, answer: number}", "line 3.*'a' stands twice"),
        ("questions: " + "[" * 5000, "nests too deeply|not valid YAML"),
        (b"questions: {a: {ask: Caf\xe9, answer: number}}", "not UTF-8"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_file_of_questions_is_refused_with_its_cause(tmp_path, text, message):
    with pytest.raises(ConfigError, match=message):
        read_questions(saved(tmp_path, "q.yaml", text))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("clean.csv", "episode_id,deal,push,tone\na-0,yes,7,Warm\na-1,no,,none\na-2,,2.5,\n"),
        (
            "excel.csv",
            "\ufeffEpisode ID;Deal;Push;Tone;Notes\r\n a-0 ;TRUE;7,00;WARM ;x\r\n;;;;\r\n"
            "a-1;FALSE;#N/A;None;\r\na-2;;2,5;;\r\n",
        ),
        ("pandas.csv", ",episode_id,deal,push,tone\n0,a-0,1.0,7.0,warm\n1,a-1,0.0,NA,none\n2,a-2,,2.5,\n3,a-0,Y,,\n"),
        (
            "rows.jsonl",
            '{"episode_id": "a-0", "deal": true, "push": 7, "tone": "Warm"}\n'
            '{"episode_id": "a-1", "deal": 0, "tone": "none"}\n{"episode_id": "a-2", "deal": null, "push": 2.5}\n',
        ),
    ],
    ids=lambda value: value[:10],
)
def test_labels_read_alike_however_they_were_saved(tmp_path, name, text):
    assert read_labels(saved(tmp_path, name, text), QUESTIONS) == LABELS


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("id,deal\na-0,yes", "names the columns: episode_id"),
        ("episode_id,dael\na-0,yes", "one or more of deal"),
        ("episode_id,deal\na-0,", "no label yet"),
        ("episode_id,deal\na-0,yes\na-1,maybe", "row 2.*'maybe' is not yes or no"),
        ("episode_id,deal\na-0,yes\na-0,no", "another label"),
        ("episode_id,deal\n,yes", "no episode_id"),
        ('episode_id,push\na-0,"1,200"', "not a plain number"),
        ("episode_id;push\na-0;7,5\na-1;1.200", "one decimal mark"),
        ("episode_id,push\na-0,(5)", "not a plain number"),
        ("episode_id,push\na-0,2\na-1,none", "'none' is not a plain number"),
        ("episode_id,tone\na-0,cold", "not one of Warm, none"),
    ],
)
def test_a_doubtful_label_is_refused(tmp_path, text, message):
    with pytest.raises(ConfigError, match=message):
        read_labels(saved(tmp_path, "labels.csv", text), QUESTIONS)
