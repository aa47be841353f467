"""Stands in for the files through which the runs of a share tell each other of their demand."""

from episweep.core.shares import BEAT, SILENCE, ShareNote


class Board:
    is_alive = True

    def __init__(self, clock):
        self._clock, self._notes = clock, {}

    def read(self, name, reader):
        since = self._clock.now - SILENCE
        notes = self._notes.items()
        return [note for (run, share), (at, note) in notes if share == name and run is not reader and at > since]

    def write(self, run, name, note):
        self._notes[run, name] = self._clock.now, note

    def leave(self, run):
        self._notes = {key: value for key, value in self._notes.items() if key[0] is not run}

    def invite(self, neighbour):
        note = ShareNote([None] * 5, [1e9] * 5, [0.5] * 5)
        for beat in range(int(neighbour.seconds / BEAT)):
            self._clock.after(neighbour.start + beat * BEAT, self, self.write, neighbour, neighbour.share, note)
