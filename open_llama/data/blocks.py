"""One lane of a source as shuffled blocks of documents. A block follows from its start, so no buffer is ever saved."""

from collections.abc import Iterator
from dataclasses import dataclass

from open_llama.corpus.documents import Skipped, Texts
from open_llama.data.cursor import BlockStart
from open_llama.data.keys import key, permutation
from open_llama.data.lanes import lane_pieces
from open_llama.errors import UserError

# A process holds one block for each lane of each source. These are part of the data order: cursors depend on them.
_BLOCK_CHARACTERS = 1 << 20
_BLOCK_DOCUMENTS = 1 << 14
# Each pass deals the documents anew, so one empty pass of a lane proves nothing.
_MAX_EMPTY_PASSES = 32


@dataclass(frozen=True)
class Lane:
    texts: Texts
    seed: int
    index: int = 0
    count: int = 1
    passes: int | None = None  # None never ends

    def key(self, *parts: int | str) -> int:
        return key(self.seed, self.texts.name, *parts)

    def documents(self) -> Iterator[str]:
        for _, block in self.blocks(BlockStart()):
            yield from block

    def blocks(self, start: BlockStart) -> Iterator[tuple[BlockStart, list[str]]]:
        skipped, skipped_before = Skipped(), start.skipped
        empty_passes = 0
        while self.passes is None or start.epoch < self.passes:
            block: list[str] = []
            characters = 0
            empty_passes += 1
            for piece, record, text in self._rest_of_pass(start, skipped):
                block.append(text)
                characters += len(text)
                empty_passes = 0
                if characters >= _BLOCK_CHARACTERS or len(block) >= _BLOCK_DOCUMENTS:
                    yield start, self._shuffled(block, start)
                    start = BlockStart(start.epoch, start.number + 1, piece, record + 1, skipped_before + skipped.total)
                    block, characters = [], 0
            if block:
                yield start, self._shuffled(block, start)
            if empty_passes > _MAX_EMPTY_PASSES:
                raise UserError(
                    f"data.sources.{self.texts.name}: the source has no documents left; did its files change?"
                )
            start = BlockStart(epoch=start.epoch + 1, skipped=skipped_before + skipped.total)

    def _rest_of_pass(self, start: BlockStart, skipped: Skipped) -> Iterator[tuple[int, int, str]]:
        pieces = lane_pieces(self.texts.shards, self.index, self.count, self.key("pass", start.epoch))
        for piece in range(start.piece, len(pieces)):
            shard, stride = pieces[piece]
            reader = self.texts.reader(shard, start.record if piece == start.piece else 0, stride)
            for record, text in self.texts.documents(reader, skipped):
                yield piece, record, text

    def _shuffled(self, block: list[str], start: BlockStart) -> list[str]:
        order = permutation(len(block), self.key("block", start.epoch, self.index, start.number))
        return [block[index] for index in order]
