"""The tools of the `open-llama` command, one a file. Their command lines are public; their Python is not."""
