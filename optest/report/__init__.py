"""Results into text and HTML. Nothing here calls a kernel."""
