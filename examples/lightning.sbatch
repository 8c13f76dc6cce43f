#!/bin/bash
# sbatch --nodes=2 --ntasks-per-node=8 --gpus-per-node=8 --time=04:00:00 lightning.sbatch train.py [ARGUMENTS]
#SBATCH --requeue --open-mode=append

export SAFESTEP_RECOVER=1
# Slurm sets this itself from 23.02.
export SLURM_JOB_END_TIME=$(SLURM_TIME_FORMAT=%s squeue -h -j "$SLURM_JOB_ID" -o %e)

srun safestep run "$@"
code=$?
if [ $code -eq 75 ]; then scontrol requeue "$SLURM_JOB_ID"; fi
exit $code
