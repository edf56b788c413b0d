"""The cursor: where a run stands in its data. It is a few integers for each lane of each source."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from open_llama.data.packing import BlockStart, Position
from open_llama.errors import as_user_error
from open_llama.storage import read_versioned, write_versioned

CURSOR_FILE = "cursor.json"
CURSOR_VERSION = 3

Positions = dict[tuple[str, int], Position]  # by source and lane


@dataclass
class Cursor:
    step: int = 0  # steps completed
    positions: Positions = field(default_factory=dict)  # a lane that is absent has not begun

    def to_json(self) -> dict[str, Any]:
        lanes = [
            {"source": source, "lane": lane, **position._asdict()}
            | {"block": position.block._asdict() | {"others": list(map(list, position.block.others))}}
            | {"taken": list(map(list, position.taken))}
            for (source, lane), position in sorted(self.positions.items())
        ]
        return {"step": self.step, "lanes": lanes}

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> "Cursor":
        positions = {
            (lane["source"], lane["lane"]): Position(
                BlockStart(**lane["block"] | {"others": tuple(map(tuple, lane["block"].get("others", ())))}),
                lane["document"],
                lane["offset"],
                lane["tokens"],
                tuple(map(tuple, lane.get("taken", ()))),
            )
            for lane in saved["lanes"]
        }
        return cls(saved["step"], positions)

    def save(self, folder: Path) -> None:
        write_versioned(folder / CURSOR_FILE, CURSOR_VERSION, self.to_json())

    @classmethod
    def load(cls, folder: Path) -> "Cursor":
        saved = read_versioned(folder / CURSOR_FILE, CURSOR_VERSION)
        with as_user_error(f"{folder / CURSOR_FILE} is damaged"):
            return cls.from_json(saved)
