"""`%why_grad`. Whether the subject has really changed is the oracle."""

import pytest

SETUP = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.head = nn.Linear(4, 4), nn.Linear(4, 1)
        self.between = lambda hidden: hidden
    def forward(self, x):
        return self.head(self.between(self.encoder(x)))
model = Net()
opt = torch.optim.SGD(model.parameters(), lr=0.1)
subject = model.encoder.weight
"""
TRAIN = """
before = subject.detach().clone()
loss = model(torch.ones(4)).sum()
loss.backward()
opt.step()
"""
LINKS = ["requires grad", "is a leaf", "is registered", "is reached from `loss`", "got a gradient"]
LINKS += ["is in an optimizer that steps"]


def chain(kernel, arguments):
    kernel.ok(f"_chain = %why_grad -o -q {arguments}")
    return kernel.value("_chain.to_dict()")


@pytest.mark.parametrize(
    ("fault", "broken", "told"),
    [
        ("model.encoder.requires_grad_(False)", 0, "frozen at In ["),
        (
            "layer = model.encoder; del model.encoder; vars(model)['encoder'] = layer\n"
            "opt = torch.optim.SGD(model.parameters())",
            2,
            "missing from `model.parameters()`",
        ),
        ("model.between = lambda hidden: hidden.detach()", 3, "does not lead there"),
        ("model.between = torch.round", 4, "zero everywhere"),
        ("model.between = lambda hidden: (hidden * 0).sqrt()", 4, "NaN"),
        ("opt = torch.optim.SGD(model.head.parameters())", 5, "not in `opt`"),
        ("opt.param_groups[0]['lr'] = 0.0", 5, "learning rate in `opt` is 0"),
    ],
)
def test_it_stops_at_the_broken_link(kernel, fault, broken, told):
    kernel.ok(SETUP + fault)
    kernel.ok(TRAIN)
    assert kernel.value("torch.equal(before, subject) or bool(subject.isnan().any())")
    links = chain(kernel, "model.encoder --of loss")["links"]
    assert [(link["name"], link["holds"]) for link in links] == [
        (name, name != LINKS[broken]) for name in LINKS[: broken + 1]
    ]
    assert told in links[-1]["detail"]


def test_a_layer_that_learns(kernel):
    kernel.ok(SETUP + TRAIN + "assert not torch.equal(before, subject)")
    assert kernel.ok("%why_grad model.encoder").shown.splitlines() == [
        "Nothing was found that keeps `model.encoder` from learning",
        *(f"  yes  {name}" for name in LINKS[:-1]),
        "  yes  is in an optimizer that steps (`opt`, learning rate 0.1)",
    ]
    kernel.ok("opt.zero_grad()")
    assert [link["holds"] for link in chain(kernel, "model")["links"]] == [True] * 6
    kernel.ok("%torch_watch off")
    assert [link["holds"] for link in chain(kernel, "model")["links"]] == [True] * 4 + [None, True]


def test_before_backward_and_before_a_step(kernel):
    kernel.ok(SETUP + "loss = model(torch.ones(4)).sum()")
    assert "`.grad` is None" in kernel.ok("%why_grad model --of loss").shown
    kernel.ok("assert subject.grad is None; loss.backward()")
    assert "`opt.step()` has not been seen to run" in kernel.ok("%why_grad model --of loss").shown


def test_a_tensor_that_is_no_leaf_comes_with_its_finding(kernel):
    kernel.ok("w = torch.randn(2, requires_grad=True) * 0.1")
    answer = chain(kernel, "w")
    assert [link["holds"] for link in answer["links"]] == [True, False]
    assert [finding["rule"] for finding in answer["findings"]] == ["non-leaf-param"]


def test_only_the_part_at_fault_is_named(kernel):
    kernel.ok(SETUP + "model.head.bias.requires_grad = False")
    assert chain(kernel, "model")["links"][0]["detail"].startswith("`model.head.bias`: frozen")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("%why_grad", "name one tensor or layer"),
        ("%why_grad model, opt", "name one tensor or layer"),
        ("%why_grad nn.ReLU()", "has no parameters"),
        ("%why_grad model --of", "needs a value"),
        ("%why_grad model --of model.head", "takes the loss as a tensor"),
        ("%why_grad model --of 0.5", "from before `.item()`"),
    ],
)
def test_refusals(kernel, line, message):
    kernel.ok(SETUP)
    assert message in kernel.refusal(line)


def test_in_a_gan_each_network_is_judged_by_its_own_loss(kernel):
    kernel.ok("""
G, D = nn.Linear(1, 1), nn.Linear(1, 1)
og, od = torch.optim.SGD(G.parameters()), torch.optim.SGD(D.parameters())
for _ in range(3):
    fake = G(torch.randn(8, 1))
    g_loss = -D(fake).mean(); og.zero_grad(); g_loss.backward(); og.step()
    d_loss = D(fake.detach()).mean(); od.zero_grad(); d_loss.backward(); od.step()
""")
    for name, loss in ("G", "g_loss"), ("D", "d_loss"):
        answer = chain(kernel, name)
        assert (answer["loss"], [link["holds"] for link in answer["links"]]) == (loss, [True] * 6)


def test_gradients_that_are_cleared_before_the_step(kernel):
    kernel.ok(
        SETUP + TRAIN.replace("opt.step()", "opt.zero_grad()\nopt.step()") + "assert torch.equal(before, subject)"
    )
    answer = chain(kernel, "model")
    assert "cleared between `backward()` and the step" in answer["links"][-1]["detail"]
    assert [finding["rule"] for finding in answer["findings"]] == ["zero-grad"]


def test_a_scaler_that_has_skipped_every_step(kernel):
    kernel.ok(SETUP + "before, scaler = subject.clone(), torch.amp.GradScaler('cpu', init_scale=2.0**127)")
    kernel.ok("scaler.scale(model(torch.ones(4)).sum() * 1e9).backward()\nscaler.step(opt)")
    kernel.ok("assert torch.equal(before, subject)")
    assert "has skipped every step" in chain(kernel, "model")["links"][-1]["detail"]
