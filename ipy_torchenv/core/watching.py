"""How much is said without being asked."""

LEVELS = ("off", "errors", "on", "record")  # each includes the one before

SPOKEN_RULES = (
    *("stale-optimizer", "unregistered-submodule", "unregistered-tensor"),
    *("wrong-freeze", "loss-rewrapped", "nan-gradient"),
)
