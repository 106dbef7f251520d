"""One file a check. Checks return results; they neither raise a verdict nor print."""
