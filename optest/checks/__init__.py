"""One file a check, and its parts. Checks return results; they neither raise a verdict nor print."""
