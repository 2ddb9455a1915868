"""Following a run and gathering its result, whichever backend starts its nodes."""
