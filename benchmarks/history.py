"""`%check_graph` after many cells, beside IPython's own work of reading the same cells."""

from __future__ import annotations

from benchmarks.measuring import ratio, run, shell, tell

ROUNDS = 5
EXPERIMENT = """
class Net(nn.Module):  # NUMBER
    def __init__(self):
        super().__init__()
        self.hidden, self.head = nn.Linear(2, 4), nn.Linear(4, 1)
    def forward(self, x):
        return self.head(self.hidden(x).relu())
# %%
model = Net()  # NUMBER
opt = torch.optim.SGD(model.parameters(), lr=0.1)
# %%
x, y = torch.ones(3, 2), torch.full((3, 1), NUMBER.0)
# %%
for epoch in range(2):  # NUMBER
    opt.zero_grad()
    loss = (model(x) - y).abs().mean()
    loss.backward()
    opt.step()
# %%
result_NUMBER = loss.item()
"""


def compile_all() -> None:
    for cell in cells:
        compile(shell().input_transformer_manager.transform_cell(cell), "cell", "exec")


run("import torch\nfrom torch import nn\n%load_ext ipy_torchenv")
cells: list[str] = []
for wanted in (500, 2_000):
    while len(cells) < wanted:
        for cell in EXPERIMENT.replace("NUMBER", str(len(cells))).split("# %%"):
            run(cell)
            cells.append(cell)
    figure = ratio(lambda: shell().run_line_magic("check_graph", "-q"), compile_all, ROUNDS)
    tell(f"after {wanted:,} cells, to transforming and compiling them", figure)
