"""What a run stores: its folder, checkpoints and metrics, and their copy on the Hub. Nothing here imports torch."""
