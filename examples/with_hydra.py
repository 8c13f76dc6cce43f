"""Lightning under Hydra, with safestep's options in the config. Run: python with_hydra.py"""

import hydra
import lightning.pytorch as pl
import torch
from hydra.core.hydra_config import HydraConfig
from omegaconf import OmegaConf

import safestep


class Regressor(pl.LightningModule):
    def __init__(self, lr):
        super().__init__()
        self.save_hyperparameters()
        self.layer = torch.nn.Linear(4, 1)

    def training_step(self, batch):
        return (self.layer(batch) - 1).square().mean()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=self.hparams.lr)


@hydra.main(version_base="1.3", config_path=".", config_name="with_hydra")
def main(config):
    safestep.patch_all(**OmegaConf.to_container(config.safestep, resolve=True))
    pl.seed_everything(config.seed)
    rows = torch.randn(160, 4)
    rows[42, 2] = torch.nan  # one corrupt row
    model = Regressor(config.lr)
    trainer = pl.Trainer(**config.trainer, default_root_dir=HydraConfig.get().runtime.output_dir)
    trainer.fit(model, torch.utils.data.DataLoader(rows, batch_size=8))
    print(f"After {trainer.global_step} steps, the bias is {model.layer.bias.item():.4f}")


if __name__ == "__main__":
    main()
