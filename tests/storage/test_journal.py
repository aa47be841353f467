from contextlib import closing

import pytest

from episweep.storage.files import StoreError
from episweep.storage.journal import Journal, JournalReader, sound_frames
from episweep.storage.records import Stepped

FRAMES = [[Stepped(f"e-{frame}", "key", "name", "x" * size) for size in range(frame + 1)] for frame in range(4)]


@pytest.fixture
def written(tmp_path):
    """The file, and where each of its frames ends."""
    ends = []
    with closing(Journal(tmp_path / "0.log")) as journal:
        for frame in FRAMES:
            journal.append(frame)
            ends.append(journal.size)
    return journal.path, ends


def read(path):
    with closing(JournalReader(path)) as reader:
        return list(reader)


def test_a_journal_cut_at_any_byte_keeps_its_whole_frames(written):
    path, ends = written
    content = path.read_bytes()
    for length in range(len(content) + 1):
        path.write_bytes(content[:length])
        assert read(path) == FRAMES[: sum(end <= length for end in ends)]


def test_zeros_left_by_a_power_cut_are_a_torn_end(written):
    path, ends = written
    path.write_bytes(path.read_bytes()[: ends[1] + 20] + bytes(4096))
    assert read(path) == FRAMES[:2]


def test_damage_at_any_byte_is_reported(written):
    path, ends = written
    content = path.read_bytes()
    for place in range(ends[-1]):
        path.write_bytes(content[:place] + bytes([content[place] ^ 0x40]) + content[place + 1 :])
        with pytest.raises(StoreError, match="damaged at byte"):
            read(path)
        assert len(list(sound_frames(path))) == len(FRAMES) - 1


def test_a_torn_end_is_damage_if_another_file_follows(written):
    path, ends = written
    path.write_bytes(path.read_bytes()[: ends[1] + 20])
    with closing(JournalReader(path, is_last=False)) as reader, pytest.raises(StoreError, match="cut off at byte"):
        list(reader)
