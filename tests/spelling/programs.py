"""Programs as PyTorch's users write them. The tests run this file with either library behind the import lines."""

import math
from collections import defaultdict

import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.optim.lr_scheduler import StepLR
from torch.utils.data import DataLoader, TensorDataset


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = [nn.Conv2d(1, 4, 3, bias=False), nn.BatchNorm2d(4), nn.ReLU(inplace=True)]
        self.layers = nn.Sequential(*self.layers)
        self.head = nn.Linear(36, 3)
        self.head.bias.data.zero_()
        nn.init.kaiming_normal_(self.layers[0].weight.data, mode="fan_out")

    def forward(self, x):
        x = F.max_pool2d(self.layers(x), 2)
        return F.log_softmax(self.head(x.view(x.size(0), -1)), dim=1)


def classify(model, x, y):
    device = next(model.parameters()).device
    loader = DataLoader(TensorDataset(x.view(-1, 1, 8, 8), y[:, 0] % 3), batch_size=5, num_workers=0)
    optimizer = optim.SGD(model.parameters(), lr=0.1, momentum=0.9, foreach=False)
    schedule = StepLR(optimizer, step_size=1, gamma=0.5)
    for _ in range(2):
        for data, target in loader:
            optimizer.zero_grad()
            loss = F.nll_loss(model(data.to(device)), target.to(device))
            loss.backward()
            nn.utils.clip_grad_value_(model.parameters(), 0.5)
            optimizer.step()
            yield loss
        schedule.step()
    model.eval()
    with torch.no_grad():
        _, predicted = model(data).max(1)
        yield predicted.eq(target.view_as(predicted)).sum()


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.parts = nn.ModuleDict({"words": nn.Embedding(7, 8), "mix": nn.Linear(8, 24, bias=False)})
        self.out = nn.Linear(8, 7, bias=False)
        self.parts.words.weight = self.out.weight
        self.register_buffer("mask", torch.tril(torch.ones(9, 9)).view(1, 1, 9, 9))

    def forward(self, tokens):
        batch, length = tokens.size()
        x = self.parts.words(tokens)
        q, k, v = (one.view(batch, length, 2, 4).transpose(1, 2) for one in self.parts.mix(x).split(8, dim=2))
        scores = (q @ k.transpose(-2, -1)) / math.sqrt(k.size(-1))
        scores = scores.masked_fill(self.mask[:, :, :length, :length] == 0, float("-inf"))
        x = x + (scores.softmax(-1) @ v).transpose(1, 2).contiguous().view(batch, length, 8)
        return self.out((x - x.mean(-1, keepdim=True)) / x.std(-1, keepdim=True))


def generate(model, x, y):
    optimizer = optim.AdamW([{"params": [p for p in model.parameters() if p.dim() >= 2]}], lr=0.01, fused=False)
    for _ in range(3):
        logits = model(y[:, :-1])
        loss = F.cross_entropy(logits.view(-1, logits.size(-1)), y[:, 1:].reshape(-1), ignore_index=-1)
        loss.backward()
        yield nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad(set_to_none=True)
    with torch.inference_mode():
        logits = model(y)[:, -1, :]
        best, _ = torch.topk(logits, 1)
        logits[logits < best[:, [-1]]] = -float("inf")
        yield torch.cat((y, torch.multinomial(F.softmax(logits, dim=-1), num_samples=1)), dim=1)


def Critic():
    return nn.Sequential(nn.utils.spectral_norm(nn.Linear(64, 5)), nn.LeakyReLU(0.2, True), nn.Linear(5, 1))


class Signum(optim.Optimizer):
    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr, "keep": 0.9})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                state = self.state[p]
                if len(state) == 0:
                    state["mean"] = torch.zeros_like(p)
                state["mean"].mul_(group["keep"]).add_(p.grad.data, alpha=1 - group["keep"])
                p.data.add_(state["mean"].sign(), alpha=-group["lr"])


def criticise(model, x, y):
    optimizer = Signum(model.parameters(), lr=0.01)
    schedule = optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    for _ in range(3):
        mixed = torch.autograd.Variable(x, requires_grad=True)
        scores = model(mixed)
        (slopes,) = torch.autograd.grad(scores, mixed, torch.ones_like(scores), create_graph=True, only_inputs=True)
        loss = model(-x).mean() + ((slopes.norm(2, dim=1) - 1) ** 2).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        optimizer.load_state_dict(optimizer.state_dict())
        for p in model.parameters():
            p.data.clamp_(-0.2, 0.2)
        yield loss


def filled(module, x):
    for number, parameter in enumerate(module.parameters()):
        parameter.data.copy_(x.flatten()[number:][: parameter.numel()].view_as(parameter) / 2)
    return module


def overriding(x):
    class Doubled(nn.Conv1d):
        def _conv_forward(self, x, weight, bias):
            return super()._conv_forward(x, 2 * weight, bias)

        def _load_from_state_dict(self, saved, prefix, *rest):
            saved[f"{prefix}bias"] = saved[f"{prefix}bias"] + 1
            super()._load_from_state_dict(saved, prefix, *rest)

        def _apply(self, convert):
            self.grid = convert(self.grid)
            return super()._apply(convert)

    class Gated(nn.TransformerDecoderLayer):
        def _ff_block(self, x):
            return super()._ff_block(x) * self._sa_block(x, None, None)

    class Halved(nn.LayerNorm):
        def reset_parameters(self):
            nn.init.constant_(self.weight, 0.5)
            nn.init.zeros_(self.bias)

    class Exponential(torch.autograd.Function):
        forward = staticmethod(lambda x: x.exp())
        setup_context = staticmethod(lambda ctx, inputs, output: ctx.save_for_backward(output))
        backward = staticmethod(lambda ctx, grad: grad * ctx.saved_tensors[0])

    (x,) = torch.autograd.grad(Exponential.apply(x.requires_grad_()).sum() / 4, x)
    model = filled(nn.Sequential(Doubled(12, 2, 3, padding=1, padding_mode="reflect"), nn.Tanh()), x)
    model[0].grid = x
    model._modules.pop("1")
    model.load_state_dict(model.state_dict())
    return model(x), model.double()[0].grid, filled(Gated(4, 2, 8, 0.0), x)(x[:, :4], x[:, 4:8]), Halved(64)(x)


def restarting(x):
    layer = filled(nn.Linear(64, 2), x)
    optimizer = torch.optim.Adam(layer.parameters(), 0.1)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.5)
    changes = [
        lambda: optimizer.state[layer.weight].update(exp_avg=torch.ones(2, 64)),
        lambda: optimizer.state.pop(layer.bias),
        lambda: optimizer.state.clear(),
        lambda: setattr(optimizer, "state", defaultdict(dict)),
        lambda: None,
    ]
    for epoch, change in enumerate(changes):
        schedule.step(2 * epoch)
        optimizer.zero_grad()
        layer(x).square().mean().backward()
        optimizer.step()
        change()
    return [*layer.parameters()]


def initialising(x):
    patches, critic = nn.Conv2d(2, 3, 2), nn.utils.spectral_norm(nn.Linear(3, 2))
    nn.init.constant_(patches.weight.view(3, -1), 2)
    critic.weight.data.fill_(3)
    return patches.weight, critic.weight_orig


def padding(source):
    layer = nn.TransformerEncoderLayer(4, 2, 8, 0.0, batch_first=True)
    model, x = filled(nn.TransformerEncoder(layer, 1, nn.LayerNorm(4)), source).eval(), source[:2, :12].reshape(2, 3, 4)
    last, first = (torch.tensor([row, [0, 0, 0]]).bool() for row in ([0, 1, 1], [1, 0, 0]))
    tracked = model(x, src_key_padding_mask=last)
    with torch.no_grad():
        whole = filled(nn.Transformer(4, 2, 1, 1, 8, 0.0, batch_first=True), source).eval()
        return tracked, whole.encoder(x, None, last), *(model(x, src_key_padding_mask=one) for one in (last, first))
