# This site is the throw-away Slurm of `stoker sandbox`, whose nodes have pretend GPUs and run on this machine.
slurm:
  partition: gpu
gpus:
  model: v100
  pretend: true
storages:
  beeond:
    kind: beeond
    stand_in: true  # the sandbox puts a stand-in `beeond` on the path; what it mounts is not BeeGFS
    command: beeond
    disk: $STOKER_SANDBOX/local
  local:
    kind: local
    path: $STOKER_SANDBOX/local
  shared:
    kind: folder
    path: $STOKER_SANDBOX/shared
datasets:
  imagenet: data/imagenet  # stoker data make data/imagenet --files 16 --samples-per-file 100
