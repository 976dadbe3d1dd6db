#!/bin/bash
# The acceptance test of a storage. It needs no GPU, and exits 3 if the storage falls short.
#   source env/activate SITE && sbatch [--nodes=N] jobs/validate_storage.sbatch --storage NAME --gpu h100 --gpus 256
# For several requirements, give --contract FILE --out DIR. If the job is cut off, the same command resumes it.
#SBATCH --job-name=validate_storage
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=02:00:00
#SBATCH --signal=B:USR1@180
: "${STOKER_SITE:?run 'source env/activate SITE' before sbatch}"
exec stoker validate "$@"
