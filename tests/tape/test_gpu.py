"""The tape on a GPU: Triton kernels, offloading and streams."""

import pytest
import torch
from models import Net, rows
from peak import peak_growth
from torch.nn import functional
from twins import both, offloaded, twins

import tightfit

pytestmark = pytest.mark.cuda
uncaptured = torch.compiler.disable


@pytest.fixture(scope="module")
def kernels():
    """Defined here, since torch's CPU build comes without Triton."""
    global tl, sine, slope
    import triton
    import triton.language as tl

    @triton.jit
    def sine(source, target, BLOCK: tl.constexpr):
        places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(target + places, tl.sin(tl.load(source + places)))

    @triton.jit
    def slope(source, tangent, BLOCK: tl.constexpr):
        places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(source + places, tl.cos(tl.load(source + places)) * tl.load(tangent + places))


class Sine(torch.autograd.Function):
    """As in Liger, backward writes its result over what it saved."""

    @staticmethod
    def forward(ctx, x, in_place):
        ctx.save_for_backward(x.clone() if in_place else x)
        out = x if in_place else torch.zeros_like(x)
        sine[(x.numel() // 4096,)](x, out, BLOCK=4096)
        return out.view_as(out)

    @staticmethod
    def backward(ctx, tangent):
        (x,) = ctx.saved_tensors
        slope[(x.numel() // 4096,)](x, tangent.contiguous(), BLOCK=4096)
        return x, None


def train(model):
    model.zero_grad()
    loss = model(rows(4096).cuda())
    loss.backward()
    return loss


def net_of(between, wrap=lambda forward: forward, depth=12):
    def forward(net, x):
        for layer in net.layers:
            x = x + between(layer(x)).tanh()
        return x.square().mean()

    return Net(wrap(forward), depth=depth).cuda()


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("wrap", [uncaptured, lambda forward: forward], ids=["uncaptured", "captured"])
def test_a_triton_kernel_inside_a_function_is_replayed_with_it(kernels, wrap, in_place):
    def between(x):
        return (x + 1).cos() + Sine.apply(x, in_place)

    model, twin = twins(net_of(between, wrap), "min", offload=False, compile=False)
    for seed in range(3):
        both(model, twin, train, seed, captured=False)
    ours, plain = (peak_growth(lambda each=each: train(each), "cuda") for each in (model, twin))
    assert ours < 0.6 * plain


def test_a_triton_kernel_outside_a_function_is_never_replayed(kernels):
    def between(x):
        scale = x.detach() * 2
        before = (x + scale).sin()
        sine[(x.numel() // 4096,)](scale, scale, BLOCK=4096)
        return before + (x + scale).sin()

    model, twin = twins(net_of(between, uncaptured), "min", offload=False)
    for seed in range(3):
        both(model, twin, train, seed, captured=False)


@pytest.mark.parametrize("broken", [False, True], ids=["uncaptured", "broken up"])
def test_dropout_is_replayed_and_activations_go_to_pinned_memory(broken):
    class Block(torch.nn.Linear):
        def forward(self, x):
            return x + dropout(super().forward(x).sin()).tanh()

    dropout = uncaptured(lambda x: functional.dropout(x, 0.5))
    blocks = torch.nn.Sequential(*(Block(16, 16) for _ in range(12)))
    forward = lambda net, x: net.blocks(x).square().mean()  # noqa: E731
    net = Net(forward if broken else uncaptured(forward), blocks=blocks).cuda()
    model, twin = twins(net, "min", compile=False)
    for seed in range(3):
        both(model, twin, train, seed, captured=False)
    assert offloaded(tightfit.plan_of(model)) > 4 * rows(4096).nbytes


def test_what_runs_on_a_side_stream_is_kept():
    side = torch.cuda.Stream()

    def between(x):
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            y = x.sin().exp()
        x.record_stream(side)
        torch.cuda.current_stream().wait_stream(side)
        y.record_stream(torch.cuda.current_stream())
        return y

    model, twin = twins(net_of(between, uncaptured), "min", offload=False)
    for seed in range(3):
        both(model, twin, train, seed, captured=False)
