"""How much a source holds."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Size:
    tokens: float  # text tokens, and an EOS for each document
    pass_tokens: float  # what one pass yields, which is less under `window` and `pad`
    pass_rows: float
    shards: int | None = None  # None where the files were not looked at
    estimated: bool = False

    def declared(self, tokens: float | None) -> "Size":
        """The same source, at the size that the config states for it."""
        if tokens is None:
            return self
        scale = tokens / self.tokens
        return Size(tokens, self.pass_tokens * scale, self.pass_rows * scale, self.shards)
