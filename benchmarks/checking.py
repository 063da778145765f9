"""`%check_graph loss` on an unrolled RNN, beside a bare walk of its graph and the peers' walks."""

from __future__ import annotations

import gc
import tracemalloc

from benchmarks.measuring import MODELS, bare_walk, peer, ratio, run, shell, tell

ROUNDS = 9


def build(nodes: int) -> None:
    run("%reset -f")
    run(MODELS["IMPORTS"] + MODELS["RNN"].replace("STEPS", str(nodes // 10)))


def check() -> None:
    shell().run_line_magic("check_graph", "-q loss")


def walk() -> int:
    return bare_walk(shell().user_ns["loss"])


run("%load_ext ipy_torchenv")
for nodes in (10_000, 100_000):
    build(nodes)
    tell(f"{nodes:,} nodes, live, to a bare walk", ratio(check, walk, ROUNDS))
    run("loss.backward()")
    tell(f"{nodes:,} nodes, freed, to a bare walk", ratio(check, walk, ROUNDS))

for title, work, is_seen in (("bare walk", walk, False), ("first check", check, False), ("later check", check, True)):
    if not is_seen:
        build(100_000)
    tracemalloc.start()
    work()
    gc.collect()
    kept, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    tell(f"memory of a {title}, at its peak", peak / 100_000, " bytes a node")
    tell(f"memory of a {title}, afterwards", kept / 100_000, " bytes a node")

build(1_000)
if torchviz := peer("torchviz"):
    tell(
        "1,000 nodes, torchviz without layout, to a bare walk",
        ratio(lambda: torchviz.make_dot(shell().user_ns["loss"]), walk, ROUNDS),
    )
build(10_000)
if torchlens := peer("torchlens.debug"):
    figure = ratio(lambda: torchlens.walk_grad_fn(shell().user_ns["loss"]), walk, ROUNDS)
    tell("10,000 nodes, torchlens' walk, which checks nothing, to a bare walk", figure)
