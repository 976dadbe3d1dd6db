description: Rows of HDF5 files in random order, with the size and the step time of CosmoFlow's. For emulation only.
dataset: hdf5
format: hdf5
content: other
sample_bytes: 2828486
samples_per_file: 32
batch_size: 1
loader: pytorch
shuffle: records
read_threads: 4
busy_threshold: 0.7
step_times:
  v100: {seconds: 0.00936, source: "DLIO's cosmoflow_v100"}
  a100: {seconds: 0.00551, source: MLPerf Storage 2.0 (cosmoflow)}
  h100: {seconds: 0.00350, source: MLPerf Storage 2.0 (cosmoflow)}
