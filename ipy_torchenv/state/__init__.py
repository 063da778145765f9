"""The only code that changes torch or the interpreter, and the registry that undoes it."""
