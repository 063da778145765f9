"""`%gradcheck`. The oracles are torch's own gradcheck and derivatives that are known."""

import pytest
import torch
from torch import nn

from ipy_torchenv import TorchEnvError, gradcheck


def function(forward, backward, name="MyFn"):
    def saving(ctx, *inputs):
        ctx.save_for_backward(*inputs)
        return forward(*inputs)

    methods = {"forward": saving, "backward": lambda ctx, grad: backward(grad, *ctx.saved_tensors)}
    return type(name, (torch.autograd.Function,), {key: staticmethod(each) for key, each in methods.items()}).apply


@pytest.fixture
def a():
    return torch.tensor([[0.5, -1.0, 2.0], [1.5, 3.0, -0.25]], requires_grad=True)


def test_a_right_backward_passes_and_nothing_changes():
    torch.manual_seed(0)
    a = torch.randn(5, 3, requires_grad=True)
    layer = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout())
    before = [each.clone() for each in (a, *layer.state_dict().values(), torch.get_rng_state())]
    with torch.inference_mode(), torch.autocast("cpu"):
        result = gradcheck(layer, a, second_order=True)
    assert (result.verdict, result.order, result.inputs[:2]) == ("passed", 2, ("a", "layer.0.weight"))
    assert gradcheck(torch.relu_, a).ok
    assert all(map(torch.equal, before, (a, *layer.state_dict().values(), torch.get_rng_state())))
    assert [(each.grad, each.dtype) for each in (a, layer[0].weight)] == [(None, torch.float32)] * 2


def test_it_names_the_input_the_element_and_the_amount(a):
    b = (a + 1).detach().requires_grad_()
    result = gradcheck(function(lambda a, b: a * b**2, lambda g, a, b: (g * b**2, g * a * b)), a, b)
    (found,) = result.mismatches
    assert (found.input, found.element, found.output_element, found.wrong) == ("b", (1, 1), (1, 1), 5)
    assert (found.backward, found.numerical) == pytest.approx((3 * 4, 2 * 3 * 4))
    assert "0.5 times" in found.pattern
    assert "Those by `a` are right" in repr(result)
    assert result.to_dict()["verdict"] == "failed"


@pytest.mark.parametrize(
    ("forward", "backward", "words"),
    [
        (torch.cos, lambda g, x: g * x.sin(), "wrong sign"),
        (torch.exp, lambda g, x: None, "no gradient"),
        (torch.exp, lambda g, x: g * x.log(), "not finite"),
        (lambda x: (x + 0.1).round(), lambda g, x: g, "straight-through"),
        (torch.sum, lambda g, x: torch.ones_like(x), "does not multiply by its incoming gradient"),
        (lambda x: x.float().sin().double(), lambda g, x: g * x.sin(), "are off"),
    ],
)
def test_wrong_backwards_fail_as_they_do_for_torch(a, forward, backward, words):
    result = gradcheck(function(forward, backward), a)
    assert not torch.autograd.gradcheck(function(forward, backward), a.double(), raise_exception=False)
    assert result.verdict == "failed"
    assert words in repr(result)


@pytest.mark.parametrize(
    "write", [lambda g, x: g.mul_(2), lambda g, x: g.data.mul_(2), lambda g, x: g.clamp_(-1e9) * 2]
)
def test_a_backward_that_writes_into_its_incoming_gradient(a, write):
    doubled = function(lambda x: 2 * x, write, "Doubled")
    for call in (doubled, lambda x: doubled(x).sin() + x):
        result = gradcheck(call, a)
        assert (result.overwriting, result.mismatches, result.ok) == (("Doubled",), (), False)


def test_the_second_order_on_request(a):
    square = function(torch.square, lambda g, x: 2 * g * x.detach())
    assert not torch.autograd.gradgradcheck(square, a.double(), raise_exception=False)
    assert gradcheck(square, a).ok
    (found,) = gradcheck(square, a, second_order=True).mismatches
    assert (found.order, found.input, found.output, found.backward) == (2, "a", "a.grad", 0)
    assert gradcheck(function(torch.square, lambda g, x: 2 * g * x), a, second_order=True).ok


@pytest.mark.parametrize("call", [torch.relu, torch.sign, torch.sqrt, lambda x: (x + 1).float().sin().double()])
def test_what_finite_differences_cannot_tell_is_not_blamed_on_backward(call):
    assert gradcheck(call, torch.tensor([0.0, 0.7])).verdict == "unclear"


def test_lists_keywords_several_outputs_and_complex_numbers(a):
    assert gradcheck(torch.cat, [a, a * 2], dim=1).ok
    assert gradcheck(torch.max, a, 1).ok
    assert gradcheck(torch.fft.fft, a * 1j).ok
    assert not gradcheck(function(torch.exp, lambda g, z: g * z.exp()), a * 1j).ok  # it lacks the conjugate


def test_refusals(a):
    calls = []
    for arguments, words in [
        ((calls.append, torch.ones(300, 300)), "90,000 elements"),
        ((torch.Tensor.repeat, a, 100, 100), "the outputs have"),
        ((torch.Tensor.float, a), "returns torch.float32"),
        ((torch.ones(2, 2).mm, a), "does not run in float64"),
        ((torch.argmax, a), "no floating-point tensor"),
        ((torch.sin, torch.arange(3)), "nothing to vary"),
        ((torch.sin, a / 0), "no finite values"),
    ]:
        with pytest.raises(TorchEnvError, match=words):
            gradcheck(*arguments)
    assert not calls


def test_the_magic_evaluates_each_argument_once(on_device):
    on_device.ok("""
class MyFn(torch.autograd.Function):
    forward = staticmethod(lambda ctx, a, b: a - b)
    backward = staticmethod(lambda ctx, grad: (grad, grad))
made = [torch.ones(2).to(DEVICE) for _ in range(3)]
""")
    shown = on_device.ok("%gradcheck MyFn.apply(made.pop(), *made[:1])").shown
    assert "By `made[:1][0]`, 2 of 2 derivatives are off: each has the wrong sign" in shown
    assert on_device.value("len(made)") == 2
    assert "wrong sign" in on_device.ok("first, second = made\n%gradcheck torch.sum(MyFn.apply(first, second))").shown
    assert "give one call" in on_device.refusal("%gradcheck MyFn.apply")
    assert "through `apply`" in on_device.refusal("%gradcheck MyFn(*made)")


def test_a_layer_that_caches_and_counts_stays_as_it_was(a):
    class Stateful(nn.RNN):
        def forward(self, x):
            self.state, _ = super().forward(x + self.state.detach())
            self.calls.append(x.dtype)
            self.register_buffer("cache", x.detach())
            return self.state

    layer = Stateful(3, 3)
    layer.state, layer.calls = (state := torch.zeros(2, 3)), []
    assert gradcheck(layer, a).ok
    assert (layer.state is state, layer.calls, list(layer.buffers())) == (True, [], [])
    assert layer(a).dtype == torch.float32


def test_torchs_own_ops_never_fail(a):
    assert gradcheck(nn.Embedding(4, 2, sparse=True), torch.tensor([1, 1])).ok
    assert gradcheck(torch.log, torch.tensor([1e-5])).verdict == "unclear"
    assert gradcheck(lambda x: (x**3).sum(), torch.tensor([3e4, 1, 3])).verdict == "unclear"
    assert gradcheck(function(lambda x: 1e-7 * x, lambda g, x: 0 * g), a).verdict == "unclear"
    with pytest.raises(TorchEnvError, match="only the arguments to check"):
        gradcheck(nn.functional.binary_cross_entropy, torch.tensor([0.5]), torch.ones(1))
