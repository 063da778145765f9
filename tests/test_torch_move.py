"""`%torch_move`: a run that moves halfway must match one that never moved."""

import pytest

MOVE = "%torch_move $DEVICE"

TRAINING = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.tied, self.last = nn.Linear(3, 3), nn.Linear(3, 3), nn.Linear(3, 3)
        self.tied.weight = self.first.weight
        self.hidden = {"layers": [filled(nn.Linear(3, 3))]}
        self.register_buffer("calls", torch.zeros(()))
        self.shift = torch.arange(3.0)
    def forward(self, x):
        self.calls += 1
        return self.last(self.hidden["layers"][0](self.tied(self.first(x).tanh())) + self.shift)

model = filled(Net())
scale = torch.ones(3, requires_grad=True)
batches = [(torch.from_numpy(array(4, 3, seed=n)), {"y": torch.from_numpy(array(4, 3, seed=9))}) for n in range(2)]
opt = <optimizer>([*model.parameters(), *model.hidden["layers"][0].parameters(), scale], lr=0.01)
schedule = torch.optim.lr_scheduler.StepLR(opt, 1, 0.9)

def train():
    global loss
    for x, target in batches:
        loss = F.mse_loss(model(x) * scale, target["y"])
        loss.backward()  # on top of the last gradients, so that those matter too
        opt.step()
    schedule.step()
train()
"""


def stayed(kernel, line=MOVE):
    kernel.ok(f"_move = {line} -o -q")
    return {each["name"]: each["reason"] for each in kernel.value("_move.to_dict()")["stayed"]}


@pytest.mark.parametrize(
    "optimizer",
    [
        *(f"torch.optim.{name}" for name in ("Adam", "NAdam", "RMSprop", "Adagrad", "ASGD", "Rprop")),
        "lambda *given, lr: torch.optim.SGD(*given, lr=lr, momentum=0.9)",
    ],
)
def test_train_move_and_train_on(on_device, optimizer):
    code = TRAINING.replace("<optimizer>", f"({optimizer})")
    on_device.ok(code + "train(); train(); expected = on_cpu([model.state_dict(), scale])")
    on_device.ok(code + "pending = model(batches[0][0]); model.calls -= 1")
    assert set(stayed(on_device)) == {"loss", "pending"}
    on_device.ok("train(); assert_there(*model.parameters(), scale, scale.grad, loss)")
    on_device.ok("assert model.tied.weight is model.first.weight and type(model.tied.weight) is nn.Parameter")
    on_device.ok("%torch_move cpu\ntrain(); assert loss.is_cpu; assert_same([model.state_dict(), scale], expected)")
    planted = {"unregistered-submodule", "unregistered-tensor", "zero-grad"}
    assert {finding["rule"] for finding in on_device.report()["findings"]} <= planted


def test_the_answer(on_device):
    on_device.ok("model, x = nn.Linear(4, 2), torch.ones(4); loss = model(x).sum(); loss.backward()")
    on_device.ok("opt = torch.optim.Adam(model.parameters()); opt.step(); shape = torch.ones(1, device='meta')")
    device = on_device.value("str(DEVICE)")
    assert on_device.ok(MOVE).shown.splitlines() == [
        f"moved to {device}: `model`, `opt` and `x` (9 tensors, 176 B)",
        "still on cpu: `loss` (a result with a graph cannot move; compute it again)",
        "still on meta: `shape` (a meta tensor has no values to move)",
        f"new tensors are still made on cpu; `%torch_device {device}` changes that",
    ]
    assert on_device.ok(f"del loss, shape\n{MOVE}").shown == f"nothing to move to {device}"
    on_device.ok("assert torch.ones(1).is_cpu and all(state['step'].is_cpu for state in opt.state.values())")


def test_names_limit_it_and_take_their_optimizer_state_along(on_device):
    on_device.ok("a, b, x = nn.Linear(2, 2), nn.Linear(2, 2), [torch.ones(2), torch.ones(2)]")
    on_device.ok("opt = torch.optim.Adam([*a.parameters(), *b.parameters()]); b(a(x[0])).sum().backward(); opt.step()")
    on_device.ok(f"{MOVE} a, x[0]")
    on_device.ok("assert_there(a.weight, a.weight.grad, opt.state[a.weight]['exp_avg'], x[0]); opt.step()")
    on_device.ok("assert b.weight.is_cpu and opt.state[b.weight]['exp_avg'].is_cpu and x[1].is_cpu")


def test_state_that_an_earlier_move_left_behind_follows(on_device):
    on_device.ok("w = torch.ones(2, requires_grad=True); w.sum().backward(); opt = torch.optim.Adam([w]); opt.step()")
    on_device.ok(f"{MOVE}\nopt.state[w]['exp_avg'] = opt.state[w]['exp_avg'].cpu()\n{MOVE}\nopt.step()")


@pytest.mark.parametrize("is_in_use", [False, True])
def test_tensors_move_wherever_they_are_held(on_device, is_in_use):
    on_device.ok(f"""
import collections, dataclasses, types
@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    value: object
w = torch.ones(2, requires_grad=True)
w.note, seen = "kept", []
w.register_hook(seen.append)
graph = (w * w).sum() if {is_in_use} else None
read = (lambda held: lambda: held)(w)
places = [((w,),), collections.deque([w]), {{w}}, {{w: w}}, collections.namedtuple("N", "w")(w), Frozen(w)]
places += [types.SimpleNamespace(w=w), collections.OrderedDict({{w: 1, "z": 2}})]
top, normal = torch.eye(2).max(0), torch.distributions.Normal(torch.zeros(2), 1.0)
loader = DataLoader(Subset(TensorDataset(torch.ones(4)), [0, 1]))
""")
    on_device.ok(MOVE)
    on_device.ok("""
found = [places[0][0][0], places[1][0], *places[2], *places[3], places[3][w], places[4].w, places[5].value, places[6].w]
assert all(each is w for each in [*found, next(iter(places[7])), read()]) and w.is_leaf and w.note == "kept"
w.sum().backward()
assert_there(w, w.grad, *seen, top.values, normal.sample(), *next(iter(loader)))
assert len(seen) == 1
""")


def test_what_shared_memory_still_does(on_device):
    on_device.ok("""
encoder, decoder, whole = nn.Linear(2, 3), nn.Linear(3, 2), torch.arange(12.0).view(3, 4)
decoder.weight.data = encoder.weight.data.t()
column, rows, expected = whole[:, 1], whole[1:], whole.clone()
part = torch.arange(1e6)[5:7]
""")
    on_device.ok(f"{MOVE} encoder, whole, column, rows, part")
    on_device.ok("encoder.weight.data.fill_(2); column.zero_(); expected[:, 1] = 0")
    on_device.ok("assert decoder.weight.sum() == 12; assert_same([whole, rows], [expected, expected[1:]])")
    on_device.ok("assert part.tolist() == [5, 6] and part._base is None and part.untyped_storage().nbytes() == 8")


def test_what_works_only_on_the_cpu_stays(on_device):
    on_device.ok("""
state, packed = torch.get_rng_state(), nn.utils.rnn.pack_sequence([torch.ones(2, 1)])
loader = DataLoader(TensorDataset(torch.ones(4)), num_workers=1, sampler=WeightedRandomSampler([1.0] * 4, 2))
recorder = torch.fx.Interpreter(torch.fx.symbolic_trace(nn.Linear(1, 1)))
""")
    assert stayed(on_device) == {
        "loader.dataset.tensors[0]": "`loader` has workers or pins memory, and needs its data there",
        "recorder": "a library's object moves only if you name it",
    }
    on_device.ok(
        "torch.set_rng_state(state); list(loader); assert packed.batch_sizes.is_cpu; assert_there(packed.data)"
    )
    on_device.ok(f"{MOVE} recorder\nassert_there(recorder.module.weight)")


def test_a_module_that_keeps_track_of_its_device_is_told(on_device):
    on_device.ok("""
class Tracking(nn.Linear):
    def to(self, device):
        self.device = device
        return super().to(device)
model, unshaped = nn.Sequential(Tracking(1, 1)), nn.LazyLinear(2)
""")
    on_device.ok(f"{MOVE}\nassert model[0].device == DEVICE\nassert_there(unshaped(torch.ones(3, device=DEVICE)))")


@pytest.mark.accelerator
def test_under_inference_mode_the_model_can_still_be_trained(on_device):
    on_device.ok(f"model = nn.Linear(2, 1)\n%nograd --inference\nfeatures = torch.ones(2)\n{MOVE}\n%nograd off")
    on_device.ok("assert features.is_inference(); model(features.clone()).backward(); assert_there(model.bias.grad)")


@pytest.mark.accelerator
def test_each_tensor_stays_the_object_that_it_was(on_device):
    on_device.ok("""
scripted, w = torch.jit.script(nn.Linear(2, 1)), torch.ones(2, requires_grad=True)
hidden, loss, rnn = iter([w]), (w * w).sum(), nn.RNN(2, 2)
fused = torch.optim.Adam([w], fused=True)
loss.backward(retain_graph=True); fused.step()
""")
    on_device.ok(
        f"{MOVE}\nassert next(hidden) is w\nassert_there(scripted(w), rnn(w[None])[0], fused.state[w]['step'])"
    )


def test_pyro(on_device):
    code = """
import pyro, pyro.distributions as dist
from pyro.infer import SVI, Trace_ELBO
pyro.clear_param_store()
data, bounds, net = torch.tensor([1.0, 2.0, 3.0]), torch.tensor([0.1, 5.0]), filled(nn.Linear(1, 1))
def model():
    pyro.module("net", net)
    loc = pyro.param("loc", lambda: torch.zeros(1))
    scale = pyro.param("scale", lambda: torch.ones(1), constraint=dist.constraints.interval(*bounds.clone()))
    pyro.sample("seen", dist.Normal(net(loc), scale).expand([3]).to_event(1), obs=data)
svi = SVI(model, lambda: None, pyro.optim.Adam({"lr": 0.1}), Trace_ELBO())
losses = [svi.step() for _ in range(3)]
"""
    more = "losses += [svi.step() for _ in range(3)]\n"
    on_device.ok(f"{code}{more}expected = losses")
    on_device.ok(f"{code}{MOVE}\n{more}assert_same(losses, expected)")
    on_device.ok("assert_there(pyro.param('scale'), net.weight); assert len(svi.optim.optim_objs) == 4")


def test_pytorch_geometric(on_device):
    on_device.ok("""
from torch_geometric.data import Batch, Data, HeteroData
graph, mixed = Data(x=torch.ones(3, 2), edge_index=torch.tensor([[0, 1], [1, 2]])), HeteroData()
mixed["user"].x, mixed["user", "knows", "user"].edge_index = torch.ones(2, 1), torch.tensor([[0], [1]])
batch = Batch.from_data_list([graph, graph])
""")
    assert stayed(on_device) == {}
    on_device.ok("assert_there(graph.x, graph.edge_index, mixed['user'].x, mixed['knows'].edge_index, batch.batch)")
    on_device.ok("assert_same(batch[1].edge_index, graph.edge_index)")


@pytest.mark.simulated
def test_float64_is_named_where_there_is_none(on_device):
    on_device.ok("simulated_gpu.configure(has_float64=False); x = torch.ones(1)")
    on_device.ok("w = torch.ones(1).double().requires_grad_(); w.backward(); opt = torch.optim.Adam([w]); opt.step()")
    assert stayed(on_device) == {"w": "sim:0 cannot hold float64 tensors"}
    on_device.ok("assert_there(x); opt.step()")


@pytest.mark.simulated
@pytest.mark.parametrize("line", [MOVE, "%torch_device $DEVICE --move"])
def test_when_memory_runs_out_halfway_everything_is_where_it_was(on_device, line):
    on_device.ok(
        TRAINING.replace("<optimizer>", "torch.optim.Adam") + "gc.collect(); used = torch.sim.memory_allocated()"
    )
    on_device.ok("simulated_gpu.configure(capacity=used + 800); torch.accelerator.reset_peak_memory_stats()")
    assert "ran out of memory" in on_device.refusal(line)
    on_device.ok("assert torch.sim.max_memory_allocated() > used + 700 and torch.sim.memory_allocated() == used")
    on_device.ok("train(); assert loss.is_cpu and torch.ones(1).is_cpu")


@pytest.mark.parametrize("error", ["torch.OutOfMemoryError", "KeyboardInterrupt"])
def test_a_failure_at_the_very_end_is_undone_too(on_device, error):
    code = TRAINING.replace("<optimizer>", "torch.optim.Adam")
    on_device.ok(code + "train(); expected = on_cpu(model.state_dict())")
    on_device.ok(code + "pending = (scale * scale).sum()")
    on_device.ok(f"class Full(nn.Linear):\n    def to(self, device):\n        raise {error}()\nlast = Full(1, 1)")
    assert on_device.run(MOVE).status == "error"
    on_device.ok("train(); assert loss.is_cpu and last.weight.is_cpu; assert_same(model.state_dict(), expected)")


def test_with_the_default_device(on_device):
    on_device.ok("model = nn.Linear(2, 1)")
    assert "note: moved to" in on_device.ok("%torch_device --move $DEVICE").stdout
    on_device.ok("assert_there(model(torch.ones(2)))")
    on_device.ok("%torch_device cpu --move\nassert model(torch.ones(2)).is_cpu")


def test_as_a_function(on_device):
    on_device.ok("""
def run():
    model, other = nn.Linear(2, 1), torch.ones(1)
    moved = ipy_torchenv.move(DEVICE, model)
    assert_there(model.weight)
    assert other.is_cpu and [each.name for each in moved.moved] == ["model"]
    ipy_torchenv.set_device(DEVICE, move=True, plain=True)
    assert_there(other, torch.ones(1))
run()
""")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("%torch_move meta", "would destroy them"),
        ("%torch_device meta --move", "would destroy them"),
        ("%torch_move", "name a device"),
        ("%torch_device --move", "name a device, as in `%torch_device gpu --move`"),
        ("%%torch_device cpu --move\npass", "not undone after the cell"),
        ("%torch_move model cuda", "one device comes first"),
        ("%torch_move model", "`model` is no device; write `%torch_move DEVICE model`"),
        ("%torch_move cdua", "did you mean `cuda`?"),
        ("%torch_move cpu modle", "did you mean `model`?"),
        ("%torch_move cpu model, 3", "`3` (int) is no tensor"),
        ("%torch_move cpu --plain", "unknown option"),
    ],
)
def test_refusals(kernel, line, message):
    kernel.ok("model = nn.Linear(1, 1)")
    assert message in kernel.refusal(line)
    kernel.ok("assert model.weight.is_cpu and torch.ones(1).is_cpu")
