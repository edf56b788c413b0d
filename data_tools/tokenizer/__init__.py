"""Audit, train, extend or trim a tokenizer."""
