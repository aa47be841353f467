from hypothesis import given
from hypothesis import strategies as st

from episweep.storage import seeds

SETS = st.sets(st.integers(0, 40))


@given(SETS, SETS)
def test_spans_behave_as_sets(one, other):
    spans, others = seeds.of(one), seeds.of(other)
    assert list(seeds.each(spans)) == sorted(one)
    assert seeds.count(spans) == len(one)
    assert seeds.union(spans, others) == seeds.of(one | other)
    assert seeds.minus(spans, others) == seeds.of(one - other)
