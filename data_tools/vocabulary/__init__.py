"""The work behind the `tokenizer` tools."""
