"""The stages from raw text to token folders. `pipeline` puts them in order."""
