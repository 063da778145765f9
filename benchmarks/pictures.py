"""`%show_graph`, layout included, beside torchviz (which needs a system `dot`) and a bare walk of the graph."""

from __future__ import annotations

import shutil

from IPython.utils.capture import capture_output

from benchmarks.measuring import MODELS, bare_walk, peer, ratio, run, shell, tell

ROUNDS = 9


def draw() -> object:
    with capture_output() as captured:
        shell().run_line_magic("show_graph", "loss")
    return captured.outputs[0].data["image/svg+xml"]


run(f"%load_ext ipy_torchenv\n{MODELS['IMPORTS']}{MODELS['TRANSFORMER']}")
variables = shell().user_ns
if not shutil.which("dot"):
    print("  (Graphviz's `dot` is not installed)")
elif torchviz := peer("torchviz"):
    names = dict(variables["model"].named_parameters())
    figure = ratio(draw, lambda: torchviz.make_dot(variables["loss"], names).pipe("svg"), ROUNDS)
    tell("12-layer transformer, to torchviz", figure)

run("%reset -f\n" + MODELS["IMPORTS"] + MODELS["RNN"].replace("STEPS", "10_000"))
tell("100,000-op RNN, to a bare walk", ratio(draw, lambda: bare_walk(variables["loss"]), ROUNDS))
