"""The pytest plugin at work: it runs in the process of pytest, and asks `shell/under_test` in each kernel."""
