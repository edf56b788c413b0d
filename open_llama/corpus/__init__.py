"""Text on disk or on the Hub, and the tokenizer that turns it into ids."""
