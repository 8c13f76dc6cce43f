#!/bin/bash
# sbatch --nodes=2 --gpus-per-node=8 --time=04:00:00 trainer.sbatch train.py [ARGUMENTS]
#SBATCH --ntasks-per-node=1 --requeue --open-mode=append

export SAFESTEP_RECOVER=1
# Slurm sets this itself from 23.02.
export SLURM_JOB_END_TIME=$(SLURM_TIME_FORMAT=%s squeue -h -j "$SLURM_JOB_ID" -o %e)

srun safestep run torchrun --nnodes "$SLURM_NNODES" --nproc-per-node "${SLURM_GPUS_ON_NODE:-1}" \
    --rdzv-backend c10d --rdzv-endpoint "$(hostname):29400" --rdzv-id "$SLURM_JOB_ID" "$@"
code=$?
if [ $code -eq 75 ]; then scontrol requeue "$SLURM_JOB_ID"; fi
exit $code
