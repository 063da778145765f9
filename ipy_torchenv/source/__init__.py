"""What the code that ran says: from a name to its line, and from a value to where it came from."""
