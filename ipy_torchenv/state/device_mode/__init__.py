"""The default device under which code written for the CPU runs unchanged."""
