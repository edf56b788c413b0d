"""Learning a mixture from small runs: their design, the laws fitted to them, and the best shares."""
