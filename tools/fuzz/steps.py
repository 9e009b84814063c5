"""Templates for the steps of a training loop, and for the choices that hold for a whole program.

`loop` is the prelude's `Loop`. `$one` and `$two` are calls of it, each on a batch of its own.
"""

from fuzz.templates import listed

PLAIN = "loss_of($one).backward()"

STEPS = listed("""
    loss_of($one).backward()
    loss_of($one).backward();
    loop.update();
    model.zero_grad({{|set_to_none=False}})
    model.zero_grad();
    $one[{{0|-1}}].{{sum|mean}}().backward()
    (loss_of($one) / 2).backward();
    (loss_of($two) / 2).backward()
    (loss_of($one) + loss_of($two)).backward()
    losses = [loss_of($one), loss_of($two)];
    losses.pop({{0|1}}).backward();
    {{losses.pop().backward()|losses.clear()}}
    outputs = $one;
    loss_of(outputs[{{:1|-1:|:}}]).backward(retain_graph=True);
    loss_of(outputs[{{:1|-1:|:}}]).backward()
    model.eval();
    with torch.{{no_grad|enable_grad}}():
        $one;
    model.train();
    loss_of($two).backward()
    loss = loss_of($one);
    with torch.no_grad():
        $two;
    loss.backward()
    model.eval();
    loss = loss_of($one);
    model.train();
    loss.backward()
    with torch.autocast("cpu"):
        loss = loss_of($one)
        {{pass|pass|loss.backward(retain_graph=True)}};
    loss.backward()
    weights = [weight for weight in model.parameters() if weight.requires_grad][{{:|:1|-1:}}];
    loop.note("autograd.grad", torch.autograd.grad(loss_of($one), weights, allow_unused=True))
    weights = [weight for weight in model.parameters() if weight.requires_grad];
    loss = loss_of($one);
    first = torch.autograd.grad(loss, weights, create_graph=True, allow_unused=True);
    (loss + sum(gradient.square().mean() for gradient in first if gradient is not None)).backward()
    outputs = $one;
    outputs[0]{{|[..., :2]}}.{{mul_(2)|relu_()}};
    loss_of(outputs).backward()
    outputs = $one;
    outputs[0].{{retain_grad()|register_hook(lambda gradient: gradient * 2)}};
    loss_of(outputs).backward();
    loop.note("the output's gradient", outputs[0].grad if outputs[0].retains_grad else None)
    loss = loss_of($one);
    {{loop.inputs[0].detach().mul_(2)|loop.inputs[1].zero_()|torch.rand(3)|torch.manual_seed(1)}};
    loss.backward()
    weight = list(model.parameters())[{{0|-1}}];
    weight.requires_grad_(not weight.requires_grad);
    loss_of($one).backward();
    weight.requires_grad_(not weight.requires_grad)
""")

# The first argument of `forward`, from `x`.
INPUTS = listed("""
    x
    x.requires_grad_()
    x.requires_grad_() * 1
    x.transpose(0, 1).contiguous().transpose(0, 1){{|.requires_grad_()}}
    x.mT.contiguous().mT{{|.requires_grad_()}}
    x.repeat(1, 1, 2)[..., {{::2|D:}}]{{|.requires_grad_()}}
    x[:1].expand(B, T, D)
""")

# How `h` and `a` begin.
OPENINGS = listed("""
    h, a = x * self.gain, x
    h, a = x, x * self.gain
    h = a = x * self.gain
    h, a = x + self.gain, x.cos()
""")

# What is passed to `fit` as its target.
TARGETS = ["model", "model", "model", "lambda **inputs: model(**inputs)"]
