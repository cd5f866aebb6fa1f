#!/usr/bin/env bash
# sbatch examples/cluster/slurm.sbatch examples/cluster/config.yaml run_dir=runs/first
# Submit it with Ramet's venv active, from a folder that all nodes share.
#SBATCH --nodes=3
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --time=04:00:00
#SBATCH --signal=B:TERM@300
set -euo pipefail

# Without this file Ray asks the clouds' metadata services where it runs, even with its reports off.
[[ -e ~/ray_bootstrap_config.yaml ]] || echo '{}' > ~/ray_bootstrap_config.yaml
export RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=disabled
ray get-auth-token --generate >/dev/null    # kept in the home folder, where every node reads it

# The batch script runs on the first node, which is Ray's head and trains.
head=$(hostname --ip-address | awk '{print $1}')
export RAY_ADDRESS=$head:6379
ray start --head --block --node-ip-address "$head" --port 6379 --include-dashboard false &
until ray health-check --address "$RAY_ADDRESS" 2>/dev/null; do sleep 1; done
others=$((SLURM_JOB_NUM_NODES - 1))
srun --nodes "$others" --ntasks "$others" --exclude "$SLURMD_NODENAME" ray start --block --address "$RAY_ADDRESS" &

# With exec, Slurm's warning reaches Ramet, which saves a checkpoint. Submitting again resumes from it.
exec ramet train "$@"
