"""Programs that are far from one transformer with one optimizer, and do almost no arithmetic.

Each function takes a variant and a size, and returns the step to measure.
"""

import torch
from torch import nn

import safestep
from benchmarks.hand_written import hand_written_guard


def training_step(variant, model, compute_loss, parts=None, micro_batches=1, policy=None):
    """`parts` get an optimizer each. By default the whole model has one."""
    optimizers = [torch.optim.SGD(part.parameters(), lr=1e-4) for part in parts or [model]]
    guard = safestep.protect(model, optimizers, policy=policy) if variant == "safestep" else None
    parameters = list(model.parameters())

    def step():
        for _ in range(micro_batches):
            loss = compute_loss()
            (guard.check(loss) if guard else loss).backward()
        if variant == "hand-written":
            hand_written_guard(loss, (each.grad for each in parameters), "cpu")
        for optimizer in optimizers:
            optimizer.step()
        model.zero_grad()

    return step


class WithRawIds(nn.Linear):
    def forward(self, features, raw_ids):
        return super().forward(features)


def python_lists(variant, length):
    model, features = WithRawIds(4, 4), torch.ones(4)
    raw_ids = [list(range(length // 32)) for _ in range(32)]
    return training_step(variant, model, lambda: model(features, raw_ids).sum(), micro_batches=4)


class Sum(nn.ModuleList):
    def forward(self, ids):
        return sum(part(ids) for part in self)


def _tables(number):
    return Sum(nn.Embedding(50, 4) for _ in range(number))


def tables(variant, number, micro_batches=1):
    model, ids = _tables(number), torch.arange(32)
    return training_step(variant, model, lambda: model(ids).sum(), micro_batches=micro_batches)


def clamped_tables(variant, number):
    """As on several ranks or a GPU. By default, one process on a CPU leaves it to the kernel."""
    model, ids, policy = _tables(number), torch.arange(32), safestep.Policy(on_bad_index="skip")
    return training_step(variant, model, lambda: model(ids).sum(), policy=policy)


def accumulated_tables(variant, number):
    return tables(variant, number, micro_batches=32)


def compiled_tables(variant, number, backend="inductor", block=12):
    """Block by block, since one graph of thousands of tables takes many minutes to compile."""
    blocks = [_tables(block) for _ in range(number // block)]
    model = Sum(torch.compile(each, backend=backend, fullgraph=True) for each in blocks)
    ids = torch.arange(32)
    return training_step(variant, model, lambda: model(ids).sum())


def optimizers(variant, number):
    model, features = Sum(nn.Linear(4, 4) for _ in range(number)), torch.ones(4)
    return training_step(variant, model, lambda: model(features).sum(), parts=list(model))


def models(variant, number):
    """An ensemble: each has its own loss, backward pass and optimizer."""
    features = torch.ones(4)

    def member(model):
        return training_step(variant, model, lambda: model(features).sum())

    steps = [member(nn.Linear(4, 4)) for _ in range(number)]
    return lambda: [step() for step in steps]


def constant_buffer(variant, mebibytes):
    model = nn.Linear(64, 64)
    model.register_buffer("features", torch.ones(mebibytes * 2**12, 64))
    return training_step(variant, model, lambda: model(model.features[:64]).sum())


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(50, 16), nn.Linear(16, 50)
        self.cell = nn.GRUCell(16, 16)

    def forward(self, token, state):
        state = self.cell(self.table(token), state)
        return self.head(state), state


def decoding_loop(variant, tokens):
    model, first = Recurrent(), torch.zeros(1, dtype=torch.long)
    optimizer = _kept_optimizer(variant, model)

    @torch.no_grad()
    def decode(_=optimizer):
        token, state = first, None
        for _ in range(tokens):
            scores, state = model(token, state)
            token = scores.argmax(-1)

    model.eval()
    return decode


def generate(variant, tokens):
    import transformers

    size = {"n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": tokens + 1, "vocab_size": 50}
    config = transformers.GPT2Config(bos_token_id=None, eos_token_id=None, **size)
    model, prompt = transformers.GPT2LMHeadModel(config).eval(), torch.ones(1, 1, dtype=torch.long)
    optimizer = _kept_optimizer(variant, model)
    return lambda _=optimizer: model.generate(prompt, max_new_tokens=tokens, pad_token_id=0)


def _kept_optimizer(variant, model):
    """A guard lives only as long as its optimizer."""
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    if variant == "safestep":
        safestep.protect(model, optimizer)
    return optimizer
