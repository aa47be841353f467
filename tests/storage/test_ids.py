import duckdb
import pytest

from episweep.storage import ids

SETUP = "0123456789ab"


@pytest.mark.parametrize(
    ("case", "seed", "expected"),
    [
        ("", 0, "0123456789ab-0"),
        ("000000000012", 12, "0123456789ab-000000000012-12"),
        ("fedcba987654", 2**63 - 2, "0123456789ab-fedcba987654-9223372036854775806"),
    ],
)
def test_python_and_sql_take_an_id_apart_as_it_was_built(case, seed, expected):
    stem = ids.stem(SETUP, case)
    assert ids.episode_id(stem, seed) == expected
    assert ids.split(expected) == (stem, seed)
    query = f"SELECT {ids.setup_sql()}, {ids.stem_sql()}, {ids.seed_sql()} FROM (SELECT ? AS episode_id)"
    assert duckdb.execute(query, [expected]).fetchall() == [(SETUP, stem, seed)]
