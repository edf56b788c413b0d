"""A run on the Hugging Face Hub. Nothing here imports torch, so a login node can push."""
