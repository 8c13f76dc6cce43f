"""Where parameters and gradients live. The private names of DDP, FSDP and DeepSpeed are here."""
