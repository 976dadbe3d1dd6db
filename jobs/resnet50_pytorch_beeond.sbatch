#!/bin/bash
# ResNet-50 on ImageNet with PyTorch, staged onto BeeOND.
#   source env/activate SITE && sbatch [--nodes=N] jobs/resnet50_pytorch_beeond.sbatch [flags of stoker run]
#SBATCH --job-name=resnet50_pytorch_beeond
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gres=gpu:8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=02:00:00
#SBATCH --signal=B:USR1@180
: "${STOKER_SITE:?run 'source env/activate SITE' before sbatch}"
exec stoker run --storage beeond --workload resnet50 --mode train --framework pytorch "$@"
