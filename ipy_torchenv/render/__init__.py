"""Text and HTML of the result objects."""
