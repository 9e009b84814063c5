"""Templates for the statements of a `forward`.

Two variables, `h` and `a`, carry tensors of shape (B, T, D), in any layout and perhaps sharing storage.
A statement reads `$s` and `$r` and writes `$d`, which each stand for one of them, so any subset of a
program's statements is a program too. `t` and `u` last for one statement. The arguments `ids`, `mask`,
`scale` and `count` are in reach, and `extra` collects further losses. A line that begins with `init` goes
into `__init__`, and `$n` makes its names unique. Attributes named `own_*` are compared with eager's.
"""

from fuzz.templates import listed

RULES = {
    # The same values and shape, at other strides.
    "layout": listed("""
        .transpose(0, 1).contiguous().transpose(0, 1)
        .transpose(1, 2).contiguous().transpose(1, 2)
        .permute(2, 0, 1).contiguous().permute(1, 2, 0)
        .repeat_interleave(2, -1)[..., ::2]
        .repeat(1, 1, 2)[..., D:]
        .repeat(1, 2, 1)[:, T:]
        .contiguous()
        .clone()
    """),
    "source": ["$s", "$s", "$s@layout"],
    "other": ["$r", "$r", "$r@layout", "$r[:, :1]", "$r[:1].expand(B, T, D)", "$r.mean(-1, keepdim=True)"],
    "axis": ["0", "1", "-1", "-2"],
    # Of `t`, whatever its shape.
    "unary": listed("""
        t.{{sin|cos|tanh|sigmoid|relu|abs|neg|erf|atan|square}}()
        F.{{gelu|silu|mish|softplus|elu|hardswish|leaky_relu|logsigmoid|softsign|hardtanh|selu}}(t)
        F.gelu(t, approximate="tanh")
        t.{{softmax|log_softmax|cumsum}}(@axis)
        t.tanh().{{exp|expm1|sinh}}()
        (t.square() + 1).{{log|sqrt|rsqrt|reciprocal}}()
        t.clamp(-0.5, 0.8)
        t.{{flip|roll}}({{1|-1}})
        t.roll(2, @axis)
        t.{{sort|cummax}}(@axis)[0]
        t.{{tril|triu}}()
        t - t.{{mean|amax|amin|logsumexp}}(@axis, keepdim=True)
        t - t.{{max|median}}(@axis, keepdim=True).values
        t / (t.{{var|std}}(-1, correction=0, keepdim=True) + 1)
        F.normalize(t, dim=@axis, eps=0.1)
        F.{{layer_norm|rms_norm}}(t, t.shape[-1:], eps=0.01)
        torch.where(t > 0, t, {{0.0|t * 0.1|t.detach()}})
        t + (t.round() - t).detach()
        t.{{float|double|bfloat16}}().sin().to(t.dtype)
        F.dropout(t, 0.3, self.training)
        t * torch.{{rand|randn}}_like(t)
    """),
    "inplace": listed("""
        .{{mul_|add_|sub_|div_}}({{0.5|2|scale}})
        .{{relu_|tanh_|sigmoid_|neg_|sin_|zero_}}()
        .clamp_(-1, 1)
        .fill_(0.25)
        .{{normal_|uniform_|bernoulli_}}()
    """),
    "part": listed("""
        [..., : D // 2]
        [..., 1::2]
        [:, {{0|-1}}]
        [:, T // 2 :]
        [{{0|-1}}]
        .transpose(1, 2)[:, :3]
        .narrow(2, 1, 4)
        .diagonal(0, 1, 2)
        .unflatten(2, (4, -1))[:, :, 1]
        .view(-1)[::3]
    """),
    "size": ["B", "T", "T", "(B * T)", "$s.size(1)", "$s.numel()", "len($s)", "(T + count)", "$s.stride(0)"],
    "whole": listed("""
        @size {{+|-|*|//|%}} {{2|3|@size}}
        {{min|max}}(@size, {{4|16|@size}})
        math.{{ceil|floor|trunc}}(@size {{/ 3|* 0.3|/ -4}})
        {{int|round}}(@size {{/ 2|* 0.7|** 0.5|* scale}})
        -(-@size // 4)
        abs(7 - @size)
        @size {{>>|<<|&|^}} 1
        divmod(@size, 3)[{{0|1}}]
        math.prod($s.shape[:2])
        int(@size > 4)
    """),
    "number": listed("""
        @whole
        @size / {{3|@size}}
        (@size + 1) ** {{-0.5|0.5|-1|2}}
        math.{{sqrt|log|log2|log10|log1p|sin|cos|tanh|atan}}(@size + 1)
        math.exp(-@size / 50)
        {{min|max}}(1.0, @size / 8)
        float(@size) {{%|//}} 2.5
        round(@size / 7, 2)
        scale {{*|+|/}} (@size + 1)
        0.9 ** count
    """),
    "break": listed("""
        torch._dynamo.graph_break()
        print(end="")
        float(h.detach().sum())
    """),
}

LAYERS = listed("""
    init self.m$n = nn.Linear(D, D, bias={{True|False}});
    t = self.m$n(@source);
    $d = {{|$r + }}(@unary)
    init self.m$n = nn.Sequential(nn.Linear(D, 4 * D), nn.{{GELU(|ReLU(True|SiLU(|Dropout(0.2}}));
    init self.m$n.append(nn.Linear(4 * D, D));
    $d = {{|$r + }}self.m$n(@source)
    init self.m$n, self.k$n = nn.Linear(D, 4 * D), nn.Linear(2 * D, D);
    t, u = self.m$n(@source).{{chunk(2, -1)|split(2 * D, -1)|unflatten(-1, (-1, 2)).unbind(-1)}};
    $d = self.k$n((@unary) * u)
    init self.m$n = nn.Linear(D, 3 * D);
    t = self.m$n($s).view(B, T, 3, 2, D // 2).permute(2, 0, 3, 1, 4);
    u = {{None|mask[:, None, None]|torch.ones(T, T, dtype=torch.bool).tril()|$r[:, None, :, :1].mT}};
    t = F.scaled_dot_product_attention(*t, {{u|u|is_causal=True}}{{||, dropout_p=0.2|, scale=scale}});
    $d = $r + t.transpose(1, 2).reshape(B, T, D)
    t = torch.matmul(@source, $r.mT) / D;
    t = t.masked_fill{{|_}}(~mask[:, None], {{-1e4|-math.inf}}).softmax(-1);
    $d = torch.{{bmm(|einsum("bij,bjd->bid", }}{{t|F.dropout(t, 0.1)}}, $s)
    init self.m$n = nn.MultiheadAttention(D, 2, dropout={{0.0|0.1}}, batch_first={{True|False}});
    $d = self.m$n($s, $r, $r, need_weights={{True|False}})[0]
    init self.m$n = nn.{{LayerNorm(D|RMSNorm(D|LayerNorm(D, bias=False|PReLU(|AlphaDropout(0.2|RReLU(}});
    $d = self.m$n(@source)
    init self.m$n = nn.BatchNorm1d(D, momentum={{0.1|None}}, affine={{True|False}});
    $d = {{self.m$n(@source.mT).mT|self.m$n(@source.flatten(0, 1)).unflatten(0, (B, T))}}
    init self.m$n = nn.{{GroupNorm(4, D|InstanceNorm1d(D, track_running_stats=True|Dropout1d(0.2}});
    $d = self.m$n(@source.mT).mT
    init self.m$n = nn.{{Conv1d|ConvTranspose1d}}(D, D, 3, padding=1, groups={{1|2|D}});
    $d = self.m$n(@source.mT).mT
    init self.m$n = nn.{{Conv2d(4, 4, 3, padding=1|BatchNorm2d(4|GroupNorm(2, 4|MaxPool2d(3, 1, 1}});
    t = @source.unflatten(2, (-1, 4)).permute(0, 3, 1, 2);
    t = self.m$n(t{{|.contiguous()|.contiguous(memory_format=torch.channels_last)}});
    $d = (@unary).permute(0, 2, 3, 1).flatten(2)
    t = F.{{avg_pool1d(|max_pool1d(}}@source.mT, 2, ceil_mode=True);
    $d = F.interpolate(t, size=T, mode="{{nearest|linear}}").mT
    init self.m$n = nn.Embedding(V, D, padding_idx={{None|0}}{{||, max_norm=1.0|, sparse=True}});
    $d = $s + self.m$n(ids)
    init self.m$n = nn.{{GRU|LSTM}}(D, D, batch_first=True);
    $d = self.m$n($s)[0]
    init self.m$n = nn.utils.{{parametrizations.|}}{{weight_norm|spectral_norm}}(nn.Linear(D, D));
    $d = self.m$n($s)
    init self.w$n = nn.Parameter(torch.randn(D, D){{|.T}} / D**0.5, requires_grad={{True|True|False}});
    $d = F.linear(torch.matmul(@source, self.w$n).tanh(), self.w$n{{|.T|.detach()}})
    init self.m$n = nn.Linear(D, V);
    t = self.m$n($s){{|.float()|.tanh()}}.flatten(0, 1);
    extra.append(F.cross_entropy(t, ids.flatten(){{|, ignore_index=0|, label_smoothing=0.1}}))
""")

VIEWS = listed("""
    t = @source;
    $d = @unary
    $d = @source {{+|-|*}} @other
    $d = torch.{{maximum(|lerp($s, |addcmul($s, |where(mask[..., None], }}@source.tanh(), @other.sigmoid())
    $d = $s@layout
    $d = $s{{|.view_as($s)|[:]|.detach()|.data|[:, :1].expand(B, T, D)|.to($r.dtype)|[None].squeeze(0)}}
    t = @source.transpose(0, 2);
    t = @unary;
    $d = (@unary).transpose(0, 2)
    t = @source.{{reshape(-1, D)|reshape(B, -1)|view(B * T, 4, -1)|unflatten(2, (2, -1)).transpose(1, 2)}};
    $d = (@unary).reshape(B, T, D)
    t, u = @source.{{chunk(2, -1)|split([3, D - 3], 2)|tensor_split(2, 1)}};
    $d = torch.cat([u.flatten(1), (@unary).flatten(1)], 1).view(B, T, D)
    $d = torch.stack([$s[..., ::2], -$r[..., 1::2]], {{-1|-2}}).flatten(2)
    $d = F.pad(@source, (0, 0, 2, 0)).unfold(1, 3, 1).{{mean|amax}}(-1)
    $d = F.pad(@source, (2, 1), mode="{{reflect|replicate|circular}}")[..., 1:-2]
    $d = $s.contiguous().as_strided((B, T, D), (T * D, 1, T))
    t = torch.view_as_complex($s.{{float|double}}().contiguous().view(B, T, -1, 2));
    $d = torch.view_as_real(t * {{t.conj()|1j|t.flip(1)}}).flatten(2).to($s.dtype)
    $d = torch.fft.irfft(torch.fft.rfft($s.double(), dim=1) * 0.5, n=T, dim=1).to($s.dtype)
    $d = @source.gather(1, (ids % T)[..., None].expand(B, T, D))
    $d = @source[{{:, torch.randperm(T)|torch.arange(B)[:, None], ids % T|..., list(range(D))[::-1]}}]
    t, u = @source.topk(3, -1);
    $d = $r.{{scatter|scatter_add}}(-1, u, t.to($r.dtype))
    $d = $s.index_add(1, ids[0] % T, $r.to($s.dtype))
    extra.append({{$s.square().mean()|$s@part.sum() / D|F.smooth_l1_loss($s, $r.detach())|$s.norm()}})
""")

WRITES = listed("""
    $d@inplace
    $d@part@inplace
    $d = $s {{* 2|+ $r}};
    $d@part@inplace
    $d = @source.clone();
    t = $d@part;
    $d@inplace;
    extra.append(t.sin().mean())
    $d {{+=|-=|*=}} @other{{|.detach()|.sigmoid()}}
    $d = $s.clone();
    $d[{{:, 0|..., :2|mask|:, ids[0, :1] % T}}] = {{0.0|scale|$r.mean()}}
    t = torch.{{zeros|empty}}_like($s);
    t[..., :4] = $r[..., -4:];
    t[..., 4:].copy_($s[..., 4:].tanh());
    $d = t
    $d.masked_fill_(mask[..., None], 0.5)
    $d = $s + 1;
    $d.{{transpose_(0, 1)|unsqueeze_(0)|swapaxes_(1, 2)}};
    $d = $d.sin().reshape(B, T, D)
    $d = F.{{relu|silu|dropout|leaky_relu|hardtanh}}($s {{+ 1|* $r}}, inplace=True)
    with torch.no_grad():
        $d@part@inplace
    $d.{{detach()|data}}@inplace
    t = torch.empty(B, T, D, dtype=$s.dtype);
    torch.mul($s.detach(), 2, out=t);
    $d = $r * t
    {{ids.add_(1).remainder_(V)|mask[:, 1:].logical_not_()|ids[:, 0] = 1}}
    init self.register_buffer("b$n", torch.ones(D));
    $d = $s {{+|*}} self.b$n{{|.clone()}};
    self.b$n{{|.data|[:]}}.{{lerp_($r.detach().mean((0, 1)).to(DTYPE), 0.1)|mul_(0.9)|uniform_()}}
    init self.register_buffer("b$n", torch.ones(D));
    self.b$n {{= 0.9 * self.b$n +|+=}} 0.1 * $r.detach().mean((0, 1)).tanh();
    $d = ($s {{+|*}} self.b$n).sin()
    init self.register_buffer("b$n", torch.zeros((), dtype=torch.long));
    self.b$n += 1;
    $d = ($s / self.b$n.sqrt()).tanh()
    init self.w$n = nn.Parameter(torch.randn(D));
    with torch.no_grad():
        self.w$n{{|.data}}.{{clamp_(-1, 1)|mul_(0.9)}};
    $d = ($s {{+|*}} self.w$n).tanh()
""")

SIZES = listed("""
    $d = $s * math.tanh(@number) + $r
    $d = ($s + (@number) / 64).sin()
    $d = $s / (1 + abs(@number)) + $r
    $d = $s.roll(@whole, 1)
    u = (@whole) % T;
    $d = torch.cat([$s[:, u:], $r[:, :u].tanh()], 1)
    u = -T % {{2|4|8}};
    t = F.pad($s, (0, 0, 0, u)).reshape(B, -1, 2, D);
    $d = (@unary).flatten(1, 2)[:, :T]
    $d = $s + torch.{{arange(T|linspace(0, 1, T|full((T,), @number|ones(T}}, dtype=$s.dtype).cos()[:, None]
    $d = $s * torch.tensor(@number).cos()
    if {{T % 2|T > 20|B == 1|B * T >= 64|count % 2|scale > 0.6|$s.is_contiguous()|$s.requires_grad}}:
        $d = $s.tanh() * $r
    for _ in range({{count % 3|B % 3|min(T, 2)}}):
        $d = $s.sin() + $r
    $d = torch.stack([row.{{tanh()|cumsum(0)}} for row in $s])
    $d = $s + $r.topk(max(1, T // 4), 1).values.mean(1, keepdim=True)
    $d = {{F.dropout($s, scale / 4|F.leaky_relu($s, scale|$s.add($r, alpha=scale|$s.clamp(max=scale}})
""")

STATE = listed("""
    init self.own_$n = {{0|0.5}};
    self.own_$n += 1;
    $d = ($s * {{min(1.0, self.own_$n / 5)|(1 / self.own_$n)|(self.own_$n % 3 + 1)}}).sin()
    init self.own_$n = 1.0;
    $d = $s.tanh() * self.own_$n;
    self.own_$n *= 0.9
    init self.own_$n = False;
    self.own_$n = not self.own_$n;
    $d = $s.sin() if self.own_$n else $r.cos()
    init self.own_$n = [];
    self.own_$n[:] = [*self.own_$n[-1:], {{T|$s.detach().mean()|$s.shape|T / 3|$s.detach()}}]
    init self.own_$n = {};
    self.own_$n["latest"] = $s{{|.detach()|[:, 0]|.argmax(-1)}}
    init self.own_$n = None;
    if self.own_$n is None or len(self.own_$n) < T:
        self.own_$n = torch.arange(T, dtype=DTYPE).cos();
    $d = $s * self.own_$n[:T, None]
    init self.own_$n = torch.zeros(D, dtype=DTYPE);
    $d = ($s + self.own_$n).tanh();
    self.own_$n = $d.detach()[0, -1]
    $d = ($s * {{random.random()|random.uniform(0.5, 1)|random.randint(1, 3)|random.gauss(1, 0.1)}}).sin()
    $d = ($s * {{random.choice([1, 2])|np.random.rand()|float(np.random.beta(2, 2))|np.sqrt(2.0)}}).sin()
    if {{random.random()|np.random.rand()|torch.rand(())}} < 0.6:
        $d = $s + $r.tanh()
    u = [$s, $r.sin()];
    {{random.shuffle(u)|u = random.sample(u, 2)}};
    $d = u[0] - 0.5 * u[1]
    init self.own_$n = {{random.Random|np.random.default_rng}}($n);
    $d = ($s * self.own_$n.{{random()|uniform(0.5, 1)}}).sin()
    init self.own_$n = torch.Generator().manual_seed($n);
    $d = ($s * torch.{{rand|randn}}(B, T, {{1|D}}, generator=self.own_$n, dtype=$s.dtype)).tanh()
    init self.own_$n = torch.Generator().manual_seed($n);
    $d = $s.sin() * torch.empty_like($s).bernoulli_(0.7, generator=self.own_$n)
    $d = $s * torch.{{bernoulli($r.detach().sigmoid())|randint(0, 3, (B, 1, 1))|rand(B, 1, D)}}.to($s.dtype)
    $d = $s + F.gumbel_softmax($r, hard={{True|False}})
    with torch.random.fork_rng():
        torch.manual_seed($n)
        $d = F.dropout($s, 0.3).sin()
    init self.m$n, self.own_$n = nn.Linear(D, D), [];
    init self.m$n.register_{{forward_hook|full_backward_hook}}(lambda *_: self.own_$n.append(1));
    $d = self.m$n($s).tanh()
""")

BREAKS = listed("""
    @break
    t = $s@part;
    @break;
    extra.append(t.cos().mean())
    $d = $s * 2;
    t = $d@part;
    @break;
    t@inplace
    if $s.flatten()[0] > 0:
        $d = $r.tanh()
    $d = $s / (1 + {{mask.sum().item()|ids.max().item()|ids[0].tolist()[0]|int(ids[0, 0])}} % 3)
    extra.append($s[{{mask|mask.nonzero(as_tuple=True)|0, ids.unique() % T}}].tanh().mean())
    $d = uncaptured(@source)
    $d = $s * torch.from_numpy(np.cos(ids.numpy()))[..., None].to($s.dtype)
    try:
        $d = $s.tanh() + {"known": $r}["{{known|unknown}}"];
    except KeyError:
        $d = $s.cos()
""")

MODES = listed("""
    with torch.{{no_grad()|set_grad_enabled(count % 2 == 0)|enable_grad()}}:
        t = $r.sigmoid()
        {{pass|pass|@break}};
    $d = $s * t
    init self.m$n = nn.Linear(D, D);
    with torch.autocast("cpu", enabled={{True|False}}):
        t = self.m$n($s.to(DTYPE))
        {{pass|pass|@break}}
        $d = self.m$n(@unary).to(DTYPE)
    init self.m$n = nn.Sequential(nn.Linear(D, D), nn.{{Dropout(0.2)|Tanh()}}, nn.GELU());
    $d = checkpoint(self.m$n, $s, use_reentrant={{False|False|True}})
    $d = $s.sin();
    if $d.requires_grad:
        $d.register_hook(lambda gradient: {{gradient * 0.5|gradient.flip(1)|None}})
    $d = torch.{{vmap(torch.sin)|vmap(torch.tanh, 1, 1)|func.grad(lambda t: t.sin().sum())}}($s)
    t = $s if $s.requires_grad else $s.detach().requires_grad_();
    with torch.enable_grad():
        $d = torch.autograd.grad(t.sin().sum(), t, create_graph={{True|False}})[0] * $r
""")

FUNCTIONS = listed("""
    $d = {{Cube|SavesOutput|Noisy|Rounded|Separate|Reruns}}.apply(@source)
    $d = Reversed.apply($s, {{0.5|scale|1 / T}})
    $d = Doubled.apply($s + 1)
    t, u, _ = Several.apply($s, $r);
    $d = {{t|u|t * u}}
    $d = Blocks.apply($s, $r)
    init self.own_$n = [1.0];
    self.own_$n[0] = scale;
    $d = ReadsState.apply($s, self.own_$n)
    init self.register_buffer("b$n", torch.zeros(()));
    $d = CountsPasses.apply($s, self.b$n)
    $d = custom_operator(@source)
""")

# Layers come up most often, since they are what a plan has to choose between.
FAMILIES = [
    LAYERS,
    LAYERS,
    LAYERS,
    VIEWS,
    VIEWS,
    WRITES,
    WRITES,
    SIZES,
    SIZES,
    STATE,
    BREAKS,
    MODES,
    FUNCTIONS,
]
