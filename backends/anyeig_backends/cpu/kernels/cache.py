"""numba's cache on disk, made proof against damage such as a full disk or a killed job leaves."""

import contextlib
import pickle
import zlib
from typing import Any

from numba.core.serialize import dumps


class CheckedFiles:
    """Wraps the index and data files of one kernel. An entry that is damaged counts as absent.

    A checksum is needed because damaged machine code can still unpickle, and then crashes.
    """

    def __init__(self, files: Any) -> None:
        self.files, self.flush = files, files.flush

    def load(self, key: Any) -> Any:
        try:
            checksum, entry = self.files.load(key)
            if zlib.crc32(entry) == checksum:
                own_key, data = pickle.loads(entry)
                # A new index reuses the names of the old one's files.
                return data if own_key == key else None
        except Exception:  # there is no entry, or garbage, on which pickle raises any error
            pass
        return None

    def save(self, key: Any, data: Any) -> None:
        entry = dumps((key, data))
        checked = zlib.crc32(entry), entry
        with contextlib.suppress(OSError):  # the kernel runs without its cache
            try:
                self.files.save(key, checked)
            except Exception:
                self.flush()
                self.files.save(key, checked)
