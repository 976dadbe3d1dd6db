# This is Stoker's stack for a GPU cluster. docs/installing.md says how to use it, and gives the variant for CPUs.
# Each name, version and variant is checked against the recipes at the tag below. It has not been concretized.
spack:
  repos:
    stoker: $env/env/spack_repo/stoker  # adds what the recipe of py-tensorflow-estimator 2.15 lacks
    builtin:
      tag: v2026.06.0
  config:
    deprecated: true  # every version of py-horovod is deprecated
  concretizer:
    unify: true
  view: true

  specs:
    # Horovod sets no upper bounds, and breaks from TensorFlow 2.16 on.
    - python@3.11
    - py-horovod@0.28.1 frameworks=tensorflow,keras controllers=mpi tensor_ops=nccl +cuda
    - py-tensorflow@2.15.1 +cuda +nccl
    - py-tensorflow-estimator@2.15.0
    - py-keras@2.15.0
    - cuda@12.2.2  # needs GCC 12 or older
    - cudnn@8.9.7.29-12
    - nccl +cuda

    # For --framework pytorch. A B200 needs CUDA 12.8, and so this stack without TensorFlow: see docs/installing.md.
    - py-torch@2.9.1 +cuda +nccl +gloo +distributed +custom-protobuf ~mpi  # later ones need CUDA 12.6
    - py-torchvision@0.24.1

    - openmpi@4.1.8 fabrics=ucx schedulers=slurm +legacylaunchers
    # srun and Open MPI must agree on PMIx. Change this to the major version in `srun --mpi=list`.
    - pmix@4.2
    - ucx@1.20.1 +verbs +rc +dc +ud +mlx5_dv +rdmacm +thread_multiple
    - py-mpi4py@4.1.1
    - darshan-runtime@3.5.0 +mpi +mmap_logs scheduler=slurm  # add +lustre where the site has Lustre
    - py-darshan@3.5.0

    # Stoker itself needs these. Spack has no fastcrc, obstore or hdfs-native; pip adds them.
    - py-botocore@1.43.17
    - py-h5py@3.16.0 ~mpi
    - py-hatchling@1.29.0
    - py-jinja2@3.1.6
    - py-matplotlib@3.10
    - py-numpy@1.26
    - py-pillow@12
    - py-pip
    - py-protobuf@4.25.3  # TensorFlow 2.15 needs one below 5
    - py-psutil@7.2.2
    - py-pyarrow@19.0.1 ^arrow +parquet +filesystem +snappy +zstd +lz4 +zlib +brotli
    - py-pydantic@2.12.5
    - py-pyyaml@6.0.3
    - py-typer@0.20.1

    # Probes and mounts need these.
    - elbencho@3.0-37
    - fio@3.37
    - rclone@1.74.3

  packages:
    all:
      variants: cuda_arch=70,80,90  # V100, A100, H100
      providers:
        mpi: [openmpi]
    # The site provides these: `spack external find slurm lustre`. BeeGFS has no recipe, and the site installs it.
    slurm:
      buildable: false
    lustre:
      buildable: false
