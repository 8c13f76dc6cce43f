seed: 0
lr: 0.1
trainer:
  accelerator: cpu
  devices: 1
  max_epochs: 1
  enable_progress_bar: false
safestep:
  recover: true
  log_dir: ${hydra:runtime.cwd}/safestep-logs
