"""A local file that is open only while a block of it is read. A run may have thousands of lanes."""

import io
import os
from typing import IO, Any

_BLOCK = 1 << 18


class _Reopened(io.RawIOBase):
    def __init__(self, path: str) -> None:
        self._path, self._position, self._size = path, 0, os.path.getsize(path)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        with open(self._path, "rb", buffering=0) as file:
            if os.fstat(file.fileno()).st_size != self._size:
                raise OSError("the file changed while it was being read")
            file.seek(self._position)
            count = file.readinto(buffer)
        self._position += count
        return count


def open_without_descriptor(path: str) -> IO[bytes]:
    return io.BufferedReader(_Reopened(path), _BLOCK)
