"""The token folder in the cache of a source that is small enough to be tokenized whole."""

import logging
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from open_llama.data.cache import IN_USE_SECONDS, cached, note_use
from open_llama.data.documents import DocumentMaker, thread_count
from open_llama.data.records import Skipped
from open_llama.data.selection import with_copies
from open_llama.data.shards import confirmed_stamp
from open_llama.data.sizes import TextDigest
from open_llama.data.store import Store, open_files
from open_llama.data.token_folder import FileRecord, Manifest, TokenFolder, open_token_folder, write_documents
from open_llama.errors import UserError
from open_llama.tokenizer.run_tokenizer import RunTokenizer

if TYPE_CHECKING:
    from open_llama.data.text_source import TextSource

logger = logging.getLogger(__name__)

_ENCODING = 2  # to be raised when a text gives another document, since a resumed run looks its entry up by a stored key
_ANNOUNCED_BYTES = 8_000_000


@dataclass(frozen=True)
class Counted:
    """What the plan stores of a source that has been read whole. It names the source's entry in the cache."""

    digest: str  # of the documents, in order
    tokenizer: str  # its `cache_key` at the first launch. A resume has the same ids, if not the same files.
    text_bytes: int
    skipped: int  # blank and bad records


class CachedStore(Store):
    """The documents of a source of text. They are tokenized if the cache lacks them, also in the middle of a run."""

    def __init__(self, source: "TextSource", counted: Counted, tokenizer: RunTokenizer) -> None:
        self._source, self._counted, self._tokenizer = source, counted, tokenizer
        self._noted = time.monotonic()
        super().__init__(self._folder(), tokenizer.plain.eos)

    def read(self, shard: int, suffix: str, starts: Sequence[int], counts: Sequence[int]) -> bytes:
        if (now := time.monotonic()) > self._noted + IN_USE_SECONDS / 10:
            self._noted = now
            note_use(Path(self.folder.path))
        try:
            return super().read(shard, suffix, starts, counts)
        except UserError:  # the entry has been deleted or written to
            open_files.cache_clear()
            self.folder = self._folder()
            return super().read(shard, suffix, starts, counts)

    def _folder(self) -> TokenFolder:
        counted, end = self._counted, self._tokenizer.plain.eos
        rules = self._source.reading.model_dump(mode="json", exclude_defaults=True), self._source.skip_bad_rows
        key = [_ENCODING, counted.digest, counted.tokenizer, end, rules]
        return replace(cached("tokens", key, self._write, _verified), vocab_size=self._tokenizer.size, eos=(end,))

    def _write(self, folder: Path) -> None:
        if self._counted.text_bytes >= _ANNOUNCED_BYTES:
            logger.info("%s: tokenizing %.0f MB of text, once", self._source.name, self._counted.text_bytes / 1e6)
        folder.mkdir()
        documents = DocumentMaker.of(self._tokenizer, self._source.reading).each(
            with_copies(self._texts(), folder), thread_count()
        )
        written = write_documents(folder / "00000.ds", documents, self._tokenizer.size)
        files = {path.name: FileRecord.of(path) for path in sorted(folder.iterdir())}
        Manifest(**written._asdict(), files=files).save(folder)

    def _texts(self) -> Iterator[tuple[str, int]]:
        """Yield the source's text, and at its end refuse it unless it is the text that the entry is named after."""
        digest = TextDigest()
        for text, times in self._source.counted_texts(Skipped(quiet=True)):
            for _ in range(times):
                digest.add(text)
            yield text, times
        if digest.value != self._counted.digest:
            raise self._source.changed()


def _verified(path: Path) -> TokenFolder:
    """Open an entry whose checksums hold. Its files are known by their stamps from then on."""
    folder = open_token_folder(str(path))
    shards = tuple(replace(shard, stamp=confirmed_stamp(shard)) for shard in folder.shards)
    Manifest.load(path).verify(path)
    return replace(folder, shards=shards)
