"""Results into text and HTML, and the diagnosis of a failure."""
