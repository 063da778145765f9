"""All that knows IPython: magics, completion and cell hooks."""
