"""The Hugging Face Trainer. Run: torchrun --nproc-per-node 2 examples/with_trainer.py"""

import torch
from transformers import GPT2Config, GPT2LMHeadModel, TrainingArguments

from safestep import Policy, SafeTrainer

config = GPT2Config(vocab_size=64, n_embd=32, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
rows = [(torch.arange(16) + start) % 64 for start in range(160)]
rows[7][3] = 70  # no such token

trainer = SafeTrainer(
    GPT2LMHeadModel(config),
    TrainingArguments("out", use_cpu=True, num_train_epochs=1, save_strategy="no", report_to=[]),
    train_dataset=[{"input_ids": row, "labels": row} for row in rows],
    policy=Policy(on_bad_index="skip"),
)
print(f"final loss {trainer.train().training_loss:.3f}")
