"""Taking a model out of its run folder: exported as a plain model or for llama.cpp, merged with others, or pushed."""
