"""A list that forked processes can append to, for tests that observe what happens within a run."""

import pickle


class CallLog:
    def __init__(self, path):
        self._path = path
        self.clear()

    def append(self, value):
        with self._path.open("ab") as file:
            pickle.dump(value, file)

    def clear(self):
        self._path.write_bytes(b"")

    def __iter__(self):
        with self._path.open("rb") as file:
            while file.peek(1):
                yield pickle.load(file)

    def __len__(self):
        return sum(1 for _ in self)
