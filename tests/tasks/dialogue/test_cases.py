import json
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from episweep import ConfigError
from episweep.tasks.dialogue.cases import example_file, labelled_examples, read_cases
from episweep.tasks.dialogue.domain import BUILT_IN, built_in, domain_text

BARGAINING, SUPPORT, TUTORING = map(built_in, BUILT_IN)


@pytest.mark.parametrize(
    ("name", "domain", "count"),
    [
        ("cb-valid.txt", BARGAINING, 188),
        ("cb-test.txt", BARGAINING, 188),
        ("esc-valid.txt", SUPPORT, 130),
        ("esc-test.txt", SUPPORT, 130),
        ("cima-train.txt", TUTORING, 909),
        ("cima-valid.txt", TUTORING, 113),
        ("cima-test.txt", TUTORING, 113),
        ("official-craigslist-sample.json", BARGAINING, 20),
        ("official-esconv-failed-sample.json", SUPPORT, 20),
        ("official-cima-sample.json", TUTORING, 20),
    ],
)
def test_every_published_file_loads_with_distinct_cases_and_known_labels(cases, name, domain, count):
    records = read_cases(cases / "dialogue" / name, domain)
    assert len(records) == len({record.id for record in records}) == count
    assert {example.label for example in labelled_examples(records, domain)} <= set(domain.labels)


def test_the_test_splits_give_the_published_numbers_of_examples(cases):
    files = {"cb-test.txt": BARGAINING, "esc-test.txt": SUPPORT, "cima-test.txt": TUTORING}
    counts = [len(labelled_examples(read_cases(cases / "dialogue" / name, d), d)) for name, d in files.items()]
    assert counts == [597, 1873, 113]


def test_official_cima_records_convert_to_lines_of_the_papers_splits(cases):
    def essentials(name):
        records = read_cases(cases / "dialogue" / name, TUTORING)
        return {(record.id, record.fields["target"], record.fields["strategy"]) for record in records}

    published = set().union(*(essentials(f"cima-{split}.txt") for split in ("train", "valid", "test")))
    assert essentials("official-cima-sample.json") <= published


def test_official_listings_convert_to_those_of_the_papers_split(cases):
    def listings(name):
        records = read_cases(cases / "dialogue" / name, BARGAINING)
        return [tuple(record.fields[field] for field in BARGAINING.fields) for record in records]

    assert sum(each in listings("cb-valid.txt") for each in listings("official-craigslist-sample.json")) >= 10


def test_the_main_esconv_layout_converts(tmp_path):
    turns = [
        {"speaker": "seeker", "content": " I feel\n lost. ", "annotation": {}},
        {"speaker": "supporter", "content": "Why?", "annotation": {"strategy": "Questions"}},
    ]
    case = {"emotion_type": "fear", "problem_type": "work", "situation": "No job.", "dialog": turns}
    (file := tmp_path / "ESConv.json").write_text(json.dumps([case], indent=2))
    [example] = labelled_examples(read_cases(file, SUPPORT), SUPPORT)
    assert (example.history, example.label) == (["Patient: I feel lost."], "Question")


@pytest.mark.parametrize("domain", [BARGAINING, SUPPORT, TUTORING])
def test_the_shipped_cases_are_marked_model_written_and_can_be_trained_on(domain):
    records = read_cases(example_file(domain), domain)
    assert {record.fields["written_by"] for record in records} == {"model"}
    assert len(labelled_examples(records, domain)) >= 6


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"seller_price": None}, "lacks seller_price"),
        ({"buyer_price": 150.0}, "are equal"),
        ({"buyer_price": "1,200"}, "buyer_price must be a number"),
        ({"buyer_price": float("nan")}, "finite number"),
        ({"item_name": ["lamp"]}, "item_name must be text"),
        ({"item_name": "x" * 100_001}, "longer than"),
        ({"dialog": [{"speaker": "buyer", "text": "Hi"}]}, "turn 1 of dialog"),
        ("{'item_name': 'lamp'}", "not valid JSON"),
        ("[1]", "must be a JSON object"),
        ('{"a":' * 100_000, "nests too deeply"),
    ],
    ids=lambda value: str(value)[:25],
)
def test_a_bad_line_is_refused_by_file_and_line(tmp_path, listing, change, cause):
    bad = change if isinstance(change, str) else json.dumps(listing() | change)
    (file := tmp_path / "mine.txt").write_text(f"{json.dumps(listing())}\n\n{bad}\n")
    with pytest.raises(ConfigError, match=rf"mine.txt, line 3: .*{cause}"):
        read_cases(file, BARGAINING)


def test_a_bad_record_of_a_json_list_is_refused_by_its_line(tmp_path, listing):
    (file := tmp_path / "list.json").write_text(json.dumps([listing(), {"scenario": {}, "events": []}], indent=1))
    with pytest.raises(ConfigError, match=r"list.json, line 9: .*CraigslistBargain record lacks 'kbs'"):
        read_cases(file, BARGAINING)


def test_an_unknown_label_is_refused_for_training(write_cases, listing):
    dialog = [{"speaker": "usr", "text": "Hi"}, {"speaker": "sys", "text": "Hi", "strategy": "wave"}]
    with pytest.raises(ConfigError, match="line 1: 'wave' is not a strategy"):
        labelled_examples(read_cases(write_cases([listing(dialog=dialog)]), BARGAINING), BARGAINING)


def test_a_case_keeps_its_id_however_the_file_is_saved_or_ordered(tmp_path, write_cases, listing):
    rows = [listing(item="caf\u00e9\u2028table"), listing()]
    clean = [record.id for record in read_cases(write_cases(rows), BARGAINING)]
    lines = [json.dumps(row, ensure_ascii=False) for row in (listing(listed=150.0), rows[0])]
    (file := tmp_path / "windows.txt").write_bytes("\r\n \r\n".join(lines).encode("utf-8-sig"))
    assert [record.id for record in read_cases(file, BARGAINING)] == clean[::-1]


KEYS = st.sampled_from(["scenario", "events", "kbs", "dialog", "content", "speaker", "past_convo", "prepDataset"])
VALUES = st.recursive(
    st.none() | st.integers() | st.text(max_size=3), lambda inner: st.lists(inner) | st.dictionaries(KEYS, inner)
)


@settings(suppress_health_check=list(HealthCheck), max_examples=60)
@given(st.sampled_from([BARGAINING, SUPPORT, TUTORING]), VALUES)
def test_any_other_json_is_refused_with_a_message(tmp_path, domain, value):
    (file := tmp_path / "any.json").write_text(json.dumps(value))
    with pytest.raises(ConfigError, match=r"any\.json"):
        read_cases(file, domain)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("goal:", "gaol:", "gaol"),
        ("{situation}", "{situation.__class__}", "plain name of a case field"),
        ("denial: same", "denial: equal", "'equal' is not one of the verdicts"),
        ("value: 0.5", "value: high", r"verdicts\[\.\.\.\]\.value"),
        ("success_above: 0.5", "success_above: 1", "no dialogue can succeed"),
        ("speaker: user", "speaker: agent", "must end with a turn of the user"),
        ("- worse|", "- (worse|", "not a regular expression"),
        ("name: support", "name: [support", "line"),
    ],
)
def test_a_bad_domain_file_is_refused_with_its_cause(tmp_path, old, new, cause):
    text = (Path(example_file(SUPPORT)).parents[1] / "domains/support.yaml").read_text()
    (file := tmp_path / "mine.yaml").write_text(text.replace(old, new))
    with pytest.raises(ConfigError, match=rf"(?s)mine.yaml is not a valid domain: .*{cause}"):
        domain_text(file)
