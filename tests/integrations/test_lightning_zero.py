"""ZeRO fills its buckets as gradients come, so all ranks must give them in one order."""

import pytest
import torch
from torch import nn

import safestep
from tests.harness import cpu_shims, run_ranks

pytest.importorskip("deepspeed")


def fit(zero):
    import lightning.pytorch as pl

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            # Not in the order of their use.
            self.last, self.first = nn.Linear(12, 3), nn.Linear(8, 12)

        def training_step(self, batch, index):
            if (index, self.global_rank) == (2, 1):
                return None
            return self.last(self.first(batch)).square().mean()

        def on_train_batch_end(self, *_):
            weights.append(self.first.weight.tolist())

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    safestep.patch_all()
    cpu_shims.deepspeed_on_cpu()
    config, weights = cpu_shims.deepspeed_config(0, "fp32"), []
    config["zero_optimization"] |= {"reduce_bucket_size": 100, **zero}
    del config["gradient_accumulation_steps"]
    strategy = cpu_shims.lightning_deepspeed_on_cpu(pl)
    pl.Trainer(
        accelerator="cpu",
        devices=2,
        strategy=strategy(config=config, parallel_devices=[torch.device("cpu", 0)] * 2),
        max_epochs=1,
        use_distributed_sampler=False,
        logger=False,
        enable_checkpointing=False,
    ).fit(Module(), torch.utils.data.DataLoader(torch.randn(8, 8), batch_size=2))
    return weights


@pytest.mark.parametrize("zero", [{"stage": 2}, {"stage": 1, "overlap_comm": True}], ids=str)
def test_an_early_return_on_one_rank_is_skipped_with_several_buckets(zero):
    weights, others = run_ranks(fit, zero)
    assert weights == others
    assert weights[0] != weights[1] == weights[2] != weights[3]
