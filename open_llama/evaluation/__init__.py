"""What is scored, and the files that hold the scores. Nothing here imports torch."""
