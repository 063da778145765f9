"""Real libraries: sound training gets no warning, a planted fault is found, and `%torch_params` counts right.

In a notebook here, `---` starts a cell, and a line with `-` or `+` is only in the faulty or only in the sound one.
"""

import re
from typing import NamedTuple

import pytest

from ipy_torchenv import torch_private

PRELUDE = """
import logging, warnings, torch.nn.functional as F
from torch.utils.data import DataLoader, TensorDataset
warnings.simplefilter("ignore")
logging.disable(logging.WARNING)
torch.manual_seed(0)
x, y = torch.randn(16, 4), torch.randn(16, 1)

def mlp():
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
"""
GPT = """
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments
model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", n_layer=2)
ids = torch.arange(16).view(2, 8)
"""


class Library(NamedTuple):
    rule: str
    subject: str
    source: str
    model: str = "model"


LIBRARIES = {
    "transformers Trainer": Library(
        "stale-optimizer",
        "opt",
        GPT
        + """
model.transformer.wte.requires_grad_(False)
opt = torch.optim.SGD(model.parameters(), lr=1e-3)
-model.transformer.h[1].mlp = __import__("copy").deepcopy(model.transformer.h[1].mlp)
---
settings = TrainingArguments("out", max_steps=2, gradient_checkpointing=True, save_strategy="no", use_cpu=True)
data = [{"input_ids": row, "labels": row} for row in ids]
trainer = Trainer(model, settings, train_dataset=data, optimizers=(opt, None))
trainer.train()
""",
    ),
    "transformers ModelOutput": Library(
        "graph-cut",
        "model",
        GPT
        + """
head = nn.Linear(768, 1)
opt = torch.optim.SGD([*model.transformer.h.parameters(), *head.parameters()], lr=1e-3)
for part in (model.transformer.wte, model.transformer.wpe, model.transformer.ln_f):
    part.requires_grad_(False)
---
for _ in range(2):
    opt.zero_grad()
    out = model.transformer(ids)
-    loss = head(out.last_hidden_state.detach()).pow(2).mean()
+    loss = head(out.last_hidden_state).pow(2).mean()
    loss.backward()
    opt.step()
""",
    ),
    "peft LoRA with checkpoints": Library(
        "checkpoint-frozen-input",
        "model",
        GPT
        + """
from peft import LoraConfig, get_peft_model
model = get_peft_model(model, LoraConfig(r=2, target_modules=["c_attn"], task_type="CAUSAL_LM"))
model.gradient_checkpointing_enable({"use_reentrant": True})
-model.disable_input_require_grads()
model.train()
opt = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=1e-3)
---
for _ in range(2):
    opt.zero_grad()
    out = model(input_ids=ids, labels=ids)
    out.loss.backward()
    opt.step()
""",
    ),
    "Lightning": Library(
        "unregistered-submodule",
        "model.blocks",
        """
import lightning

class Regressor(lightning.LightningModule):
    def __init__(self):
        super().__init__()
-        self.blocks = [nn.Linear(4, 4), nn.Linear(4, 4)]
+        self.blocks = nn.ModuleList([nn.Linear(4, 4), nn.Linear(4, 4)])
        self.head = nn.Sequential(nn.Dropout(0.1), nn.Linear(4, 1))

    def forward(self, x):
        for block in self.blocks:
            x = block(x).tanh()
        return self.head(x)

    def training_step(self, batch, _):
        loss = F.mse_loss(self(batch[0]), batch[1])
        self.log("loss", loss)
        return loss

    def validation_step(self, batch, _):
        self.log("error", F.l1_loss(self(batch[0]), batch[1]))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())

model, loader = Regressor(), DataLoader(TensorDataset(x, y), batch_size=4)
---
quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
trainer = lightning.Trainer(max_epochs=2, accumulate_grad_batches=2, accelerator="cpu", **quiet)
trainer.fit(model, loader, loader)
""",
    ),
    "Pyro SVI": Library(
        "pyro-stale-store",
        "net",
        """
import pyro, pyro.distributions as dist

def regression(x, y):
    pyro.module("net", net)
    noise = pyro.sample("noise", dist.LogNormal(0.0, 1.0))
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.Normal(net(x), noise).to_event(1), obs=y)

def fit():
    guide = pyro.infer.autoguide.AutoNormal(regression)
    svi = pyro.infer.SVI(regression, guide, pyro.optim.Adam({"lr": 0.01}), pyro.infer.Trace_ELBO())
    return [svi.step(x, y) for _ in range(3)]

net = mlp()
losses = fit()
---
+pyro.clear_param_store()
net = mlp()
losses = fit()
""",
        "net",
    ),
    "PyTorch Geometric": Library(
        "unregistered-submodule",
        "model.convs",
        """
from torch_geometric.data import Data
from torch_geometric.nn import GATConv, GCNConv, SAGEConv

class Net(nn.Module):
    def __init__(self):
        super().__init__()
-        self.convs = [GCNConv(-1, 4, cached=True), GATConv(4, 4)]
+        self.convs = nn.ModuleList([GCNConv(-1, 4, cached=True), GATConv(4, 4)])
        self.last = SAGEConv(4, 1)

    def forward(self, data):
        h = data.x
        for conv in self.convs:
            h = conv(h, data.edge_index).relu()
        return self.last(h, data.edge_index)

data, model = Data(x, torch.randint(16, (2, 40)), y=y), Net()
opt = torch.optim.Adam(model.parameters())
---
for _ in range(3):
    opt.zero_grad()
    loss = F.mse_loss(model(data), data.y)
    loss.backward()
    opt.step()
""",
    ),
    "torch.compile": Library(
        "stale-optimizer",
        "opt",
        """
model = mlp()
opt = torch.optim.SGD(model.parameters(), lr=0.1)
-model = mlp()
model = torch.compile(model, backend="aot_eager", fullgraph=True)
---
for _ in range(3):
    opt.zero_grad()
    loss = F.mse_loss(model(x), y)
    loss.backward()
    opt.step()
""",
    ),
    "TorchScript": Library(
        "graph-cut",
        "model",
        """
model, head = torch.jit.script(mlp()), torch.jit.trace(nn.Linear(1, 1), y)
opt = torch.optim.SGD([*model.parameters(), *head.parameters()], lr=0.1)
---
for _ in range(3):
    opt.zero_grad()
-    loss = F.mse_loss(head(model(x).detach()), y)
+    loss = F.mse_loss(head(model(x)), y)
    loss.backward()
    opt.step()
""",
    ),
    "GradScaler, whose first steps overflow": Library(
        "zero-grad",
        "opt",
        """
model, scaler = mlp(), torch.amp.GradScaler("cpu", init_scale=2.0**20)
opt = torch.optim.SGD(model.parameters(), lr=0.01)
---
for _ in range(20):
    with torch.autocast("cpu", torch.float16):
        loss = F.mse_loss(model(x), y)
    scaler.scale(loss).backward()
    scaler.unscale_(opt)
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    scaler.step(opt)
    scaler.update()
+    opt.zero_grad()
""",
    ),
    "torch.func": Library(
        "wrong-freeze",
        "model",
        """
from torch.func import functional_call, grad, vmap
model = mlp()
-model[0].requires_grad = False
+model[0].requires_grad_(False)
opt = torch.optim.SGD(model.parameters(), lr=0.1)

def loss_of(weights, row, target):
    return F.mse_loss(functional_call(model, weights, (row,)), target)
---
for _ in range(3):
    weights = {name: each.detach() for name, each in model.named_parameters() if each.requires_grad}
    gradients = vmap(grad(loss_of), (None, 0, 0))(weights, x, y)
    for name, each in gradients.items():
        model.get_parameter(name).grad = each.clamp(-1, 1).mean(0)
    opt.step()
""",
    ),
}
pytestmark = [
    pytest.mark.parametrize("name", LIBRARIES),
    pytest.mark.parametrize("level", ["on", "record"]),
]


def run(kernel, library, level, left_out):
    lines = [line for line in library.source.split("\n") if line == "---" or not line.startswith(left_out)]
    source = "\n".join(line if line == "---" else re.sub("^[-+]", "", line) for line in lines)
    kernel.ok(f"%torch_watch {level}{PRELUDE}")
    return [kernel.run(cell) for cell in source.split("\n---\n")]


def test_sound_training_gets_no_warning_and_is_counted_right(kernel, name, level):
    library = LIBRARIES[name]
    for reply in run(kernel, library, level, "-"):
        assert reply.status == "ok", reply.traceback
        assert not re.search(r"(warning|error)\[|ipy_torchenv:", reply.shown + reply.stderr)
    report = kernel.report()
    assert report["findings"] == []
    assert report["skipped"] == [] or not torch_private.can_read_saved_tensors()
    kernel.ok("placement = %torch_params -o -q")
    for kind, flag in (("trainable", True), ("frozen", False)):
        counted = f"sum(each.elements for each in placement[{library.model!r}].totals if each.kind == {kind!r})"
        real = f"sum(each.numel() for each in {library.model}.parameters() if each.requires_grad is {flag})"
        assert kernel.value(counted) == kernel.value(real)
    assert (
        kernel.value(f"{{each.kind for each in placement[{library.model!r}].totals}} & {{'unregistered'}} or None")
        is None
    )


def test_a_planted_fault_is_found_under_its_name(kernel, name, level):
    library = LIBRARIES[name]
    run(kernel, library, level, "+")
    (finding,) = kernel.report()["findings"]
    assert finding["rule"] == library.rule
    assert any(re.match(rf"{re.escape(library.subject)}($|[.\[])", each) for each in finding["subjects"]), finding
    for subject in (each for each in finding["subjects"] if each.startswith(library.subject)):
        kernel.ok(f"_ = {subject}")  # it can be typed
