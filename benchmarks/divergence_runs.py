"""Small training runs, healthy and ruined, whose losses ``benchmarks.divergence`` replays.

They run without safestep. Steps that are not finite are left out, as safestep would leave them.
"""

from __future__ import annotations

import copy
import functools
import inspect
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch import Tensor, nn

STEPS, FAULT = 1024, 512
# Each step's loss and gradient norm.
Steps = Iterator[tuple[float, float]]


def mlp(*widths: int) -> nn.Sequential:
    layers = [each for pair in zip(widths, widths[1:]) for each in (nn.Linear(*pair), nn.ReLU())]  # noqa: B905, RUF007
    return nn.Sequential(*layers[:-1])


def adam(model: nn.Module, lr: float) -> torch.optim.Optimizer:
    return torch.optim.Adam(model.parameters(), lr, fused=True)


def update(optimizer: torch.optim.Optimizer, loss: Tensor) -> tuple[float, float]:
    optimizer.zero_grad()
    loss.backward()
    gradients = [each.grad for each in optimizer.param_groups[0]["params"]]
    norm = float(torch.stack(torch._foreach_norm(gradients)).norm())
    if math.isfinite(loss.item() + norm):
        optimizer.step()
    return loss.item(), norm


class Language(nn.Module):
    """A transformer that learns Python's documentation byte by byte. Its other data is code."""

    lr, batch_size, length, width = 5e-3, 8, 24, 32

    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.head = nn.Embedding(128, self.width), nn.Linear(self.width, 128)
        self.places = nn.Parameter(torch.randn(self.length, self.width))
        self.block = nn.TransformerEncoderLayer(self.width, 2, 96, 0, "gelu", batch_first=True)
        self.mask = nn.Transformer.generate_square_subsequent_mask(self.length)

    @staticmethod
    @functools.cache
    def text(is_other: bool) -> Tensor:
        text = inspect.getsource(inspect) if is_other else "".join(topics.values())
        return torch.tensor(list(" ".join(text.split()).encode("ascii", "ignore")))

    def batch(self, size: int, data: str) -> tuple[Tensor, Tensor]:
        text = self.text(data == "other")
        rows = text[torch.randint(len(text) - 99, (size, 1)) + torch.arange(self.length + 1)]
        rows = torch.randint_like(rows, 128) if data == "noise" else rows
        return rows[:, :-1], rows[:, 1:]

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        hidden = self.block(self.tokens(x) + self.places, self.mask, is_causal=True)
        return F.cross_entropy(self.head(hidden).flatten(0, 1), y.flatten())


class Classifier(nn.Module):
    """It learns a random teacher's answers. Its other data has a teacher that partly disagrees."""

    lr, batch_size = 5e-3, 32

    def __init__(self) -> None:
        super().__init__()
        self.net, self.inputs = mlp(16, 48, 48, 8), torch.randn(2048, 16)
        self.teacher = torch.randn(16, 8) / 4
        self.other_teacher = self.teacher + torch.randn(16, 8) / 8

    def batch(self, size: int, data: str) -> tuple[Tensor, Tensor]:
        x = self.inputs[torch.randint(len(self.inputs), (size,))]
        y = torch.tanh(x @ (self.other_teacher if data == "other" else self.teacher))
        return x, 3 * torch.randn_like(y) if data == "noise" else y

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        return F.cross_entropy(self.net(x), y.argmax(1))


class Regressor(Classifier):
    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        return F.mse_loss(self.net(x), y)


@dataclass
class Recipe:
    # By step: the factor on the task's learning rate, and "own", "other" or "noise".
    rate: Callable[[int], float] = lambda _: 1
    data: Callable[[int], str] = lambda _: "own"
    batch_size: int | None = None


def between(start: int, end: float, within: object, outside: object) -> Callable:
    return lambda step: within if start < step <= end else outside


def supervised(task: type[Language | Classifier], recipe: Recipe, held_out: list[float]) -> Steps:
    """``held_out`` gets the loss on one large batch at the start, at ``FAULT`` and at the end."""
    model = task()
    optimizer, large = adam(model, model.lr), model.batch(256, "own")
    for step in range(STEPS + 1):
        if step:
            optimizer.param_groups[0]["lr"] = model.lr * recipe.rate(step)
            batch = model.batch(recipe.batch_size or model.batch_size, recipe.data(step))
            yield update(optimizer, model(*batch))
        if step in (0, FAULT, STEPS):
            held_out.append(model(*large).item())


def ring(size: int) -> Tensor:
    angle = torch.randint(8, (size,)) * math.pi / 4
    return 2 * torch.stack([angle.cos(), angle.sin()], 1) + 0.05 * torch.randn(size, 2)


def gan(side: int) -> Steps:
    """The generator's losses (0) or the critic's (1), on a ring of eight Gaussians."""
    generator, critic = mlp(4, 48, 48, 2), mlp(2, 48, 48, 1)
    first, second = adam(generator, 1e-3), adam(critic, 3e-3)
    for _ in range(STEPS):
        fake = generator(torch.randn(32, 4))
        loss = (F.softplus(-critic(ring(32))) + F.softplus(critic(fake.detach()))).mean()
        critics = update(second, loss)
        yield (update(first, F.softplus(-critic(fake)).mean()), critics)[side]


def autoencoder() -> Steps:
    """A variational one. The weight of its KL term rises from 0 to 1, twice."""
    model = nn.ModuleList([mlp(2, 48, 4), mlp(2, 48, 2)])
    optimizer = adam(model, 5e-3)
    for step in range(STEPS):
        x = ring(32)
        mean, log_variance = model[0](x).chunk(2, 1)
        error = model[1](mean + torch.randn_like(mean) * (log_variance / 2).exp()) - x
        kl = (mean.square() + log_variance.exp() - 1 - log_variance).sum(1).mean() / 2
        weight = min(1, max(0, step % 512 - 128) / 256)
        yield update(optimizer, error.square().sum(1).mean() + weight * kl)


def diffusion() -> Steps:
    model = mlp(3, 48, 48, 2)
    optimizer = adam(model, 5e-3)
    for _ in range(STEPS):
        share, noise = torch.rand(2, 1), torch.randn(2, 2)
        noisy = (1 - share).sqrt() * ring(2) + share.sqrt() * noise
        yield update(optimizer, F.mse_loss(model(torch.cat([noisy, share], 1)), noise))


def push_carts(state: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
    """One step of the cart-pole task: the next states, and which poles are still up."""
    _, speed, angle, spin = state.unbind(1)
    push = (20 * action - 10 + 0.05 * spin.square() * angle.sin()) / 1.1
    turn = (9.8 * angle.sin() - angle.cos() * push) / (2 / 3 - angle.cos().square() / 22)
    state = state + 0.02 * torch.stack([speed, push - turn * angle.cos() / 22, spin, turn], 1)
    is_up = (state[:, 0].abs() < 2.4) & (state[:, 2].abs() < 0.21)
    return torch.where(is_up[:, None], state, 0.1 * torch.rand_like(state) - 0.05), is_up


def q_learning() -> Steps:
    model, state = mlp(4, 48, 48, 2), torch.zeros(8, 4)
    optimizer, memory = adam(model, 2e-3), torch.zeros(8 * STEPS, 10)
    for step in range(STEPS):
        if step % 32 == 0:
            target = copy.deepcopy(model).requires_grad_(False)
        explores = torch.rand(8) < max(0.05, 1 - step / 400)
        action = torch.where(explores, torch.randint(2, (8,)), model(state).argmax(1))
        after, is_up = push_carts(state, action)
        memory[8 * step : 8 * step + 8] = torch.column_stack([state, after, action, is_up])
        state, rows = after, memory[torch.randint(8 * step + 8, (32,))]
        wanted = 1 + 0.99 * rows[:, 9] * target(rows[:, 4:8]).amax(1)
        values = model(rows[:, :4]).gather(1, rows[:, 8:9].long())[:, 0]
        yield update(optimizer, F.mse_loss(values, wanted))


def actor_critic(critic_weight: float) -> Steps:
    model, state = nn.ModuleList([mlp(4, 48, 2), mlp(4, 48, 1)]), torch.zeros(32, 4)
    optimizer = adam(model, 5e-3)
    for _ in range(STEPS):
        chances = model[0](state).log_softmax(1)
        action = torch.multinomial(chances.exp(), 1)
        after, is_up = push_carts(state, action[:, 0])
        advantage = 1 + 0.99 * is_up * model[1](after)[:, 0].detach() - model[1](state)[:, 0]
        loss = critic_weight * advantage.square() - chances.gather(1, action)[:, 0] * advantage.data
        state = after
        yield update(optimizer, loss.mean())


def cosine(share: float) -> float:
    return (1 + math.cos(math.pi * share)) / 2


# By the row of the table that they belong to.
HEALTHY = {
    "Warm-up": {"warm-up": Recipe(lambda step: 2 * min(step / 400, cosine(step / STEPS) / 0.67))},
    "Cyclic rates": {
        "restarts": Recipe(lambda step: 4 * cosine(step % 256 / 256)),
        "triangles": Recipe(lambda step: 0.1 + 6 * (1 - abs(step % 384 / 192 - 1))),
    },
    "A change of data": {
        "other-data": Recipe(data=between(FAULT, STEPS, "other", "own")),
        "data-in-turns": Recipe(data=lambda step: ("own", "other")[step // 150 % 2]),
    },
    "Batches of 1 or 4": {"batch-1": Recipe(batch_size=1), "batch-4": Recipe(batch_size=4)},
}
# Whether one of these has healed or is ruined is read from its held-out loss.
FAULTS = {
    "short-burst": Recipe(between(FAULT, FAULT + 3, 20, 1)),
    "long-burst": Recipe(between(FAULT, FAULT + 10, 100, 1)),
    "noise-for-16": Recipe(data=between(FAULT, FAULT + 16, "noise", "own")),
    "noise-for-good": Recipe(data=between(FAULT, STEPS, "noise", "own")),
    "rate-x40": Recipe(between(FAULT, STEPS, 40, 1)),
    "rate-x400": Recipe(between(FAULT, STEPS, 400, 1)),
    "rate-x400-batch-1": Recipe(between(FAULT, STEPS, 400, 1), batch_size=1),
    "rate-grows": Recipe(lambda step: 1000 ** max(0, step / FAULT - 1)),
}
TASKS = {"language": Language, "classifier": Classifier, "regressor": Regressor}
UNSUPERVISED: dict[str, dict[str, Callable[[], Steps]]] = {
    "GANs": {"generator": functools.partial(gan, 0), "critic": functools.partial(gan, 1)},
    "Reinforcement learning": {
        "q-learning": q_learning,
        "actor-critic": functools.partial(actor_critic, 0.5),
        "mostly-actor": functools.partial(actor_critic, 0.01),
    },
    "A VAE with a rising KL weight, diffusion": {"vae": autoencoder, "diffusion": diffusion},
}
