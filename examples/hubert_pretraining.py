"""HuBERT pretraining under Lightning's manual optimization, with one corrupt recording.

The script knows nothing of safestep. As it stands it hangs: the rank with the NaN loss returns
early, and the other waits for it in all_gather.

    python examples/hubert_pretraining.py                     # hangs until the timeout
    python -m safestep run examples/hubert_pretraining.py     # skips that step
"""

import lightning.pytorch as pl
import torch
from transformers import HubertConfig, HubertModel

CLUSTERS, FRAMES, SAMPLES_PER_FRAME = 8, 24, 16


class Pretraining(pl.LightningModule):
    def __init__(self):
        super().__init__()
        config = HubertConfig(
            hidden_size=32,
            intermediate_size=64,
            num_hidden_layers=2,
            num_attention_heads=2,
            conv_dim=(16, 16),
            conv_kernel=(4, 4),
            conv_stride=(4, 4),
            num_conv_pos_embeddings=8,
            num_conv_pos_embedding_groups=2,
            layerdrop=0.0,
        )
        self.hubert = HubertModel(config)
        self.head = torch.nn.Linear(config.hidden_size, CLUSTERS)
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        audio, clusters = batch
        masked = torch.rand(clusters.shape) < 0.5
        logits = self.head(self.hubert(audio, mask_time_indices=masked).last_hidden_state)
        loss = torch.nn.functional.cross_entropy(logits[masked], clusters[masked], reduction="sum")
        if not loss.isfinite():
            return None

        # Ranks mask different numbers of frames, and each frame should weigh the same.
        frames = self.all_gather(masked.sum())
        loss = loss * len(frames) / frames.sum()
        optimizer = self.optimizers()
        optimizer.zero_grad()
        self.manual_backward(loss)
        optimizer.step()
        self.log("loss", loss, sync_dist=True)
        return None

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=3e-3)


def recordings(count):
    """Tones whose pitch is their cluster, in place of speech and its k-means labels."""
    for index in range(count):
        cluster = index % CLUSTERS
        audio = torch.sin(torch.arange(FRAMES * SAMPLES_PER_FRAME) * 0.3 * (cluster + 1))
        if index == 21:
            audio[100] = torch.nan
        yield audio, torch.full((FRAMES,), cluster)


if __name__ == "__main__":
    pl.seed_everything(0)
    trainer = pl.Trainer(
        accelerator="cpu",
        devices=2,
        strategy="ddp",
        max_epochs=1,
        logger=False,
        enable_checkpointing=False,
    )
    trainer.fit(Pretraining(), torch.utils.data.DataLoader(list(recordings(160)), batch_size=4))
    print(f"final loss {trainer.callback_metrics['loss']:.3f}")
