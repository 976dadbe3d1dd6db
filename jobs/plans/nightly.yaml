# What jobs/nightly_sweep.sbatch runs. A change to a setting starts a new history for its runs.
settings:
  workload: resnet50
  nodes: 2
  duration: 2min
  experiments: false
  time_limit: 30min  # staging included
matrix:
  storage: all  # each one of the site, or a list of names
  step_time: [0, default]  # 0 reads flat out: GPUs that are still fed would hide a slower storage
# To watch writes, and a contract, too:
# include:
#   - {storage: lustre, probe: checkpoint, model: llama3-8b}
#   - {storage: lustre, contract: acceptance.yaml, time_limit: 3h}
budget_node_hours: 20
# check: --threshold 15% --prometheus /var/lib/node_exporter/stoker.prom
