#!/bin/bash
#SBATCH --job-name=lightning
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gres=gpu:1
#SBATCH --mem=4G
#SBATCH --time=0-00:10:00
#SBATCH --signal=SIGUSR1@90
#SBATCH --output=logs/%x-%j.out

srun python fit.py
