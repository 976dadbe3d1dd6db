description: RetinaNet as MLPerf Storage 3.0 sizes it, one JPEG file a sample. For emulation only.
dataset: retinanet
format: jpeg
sample_bytes: 322957
batch_size: 24
loader: pytorch
read_threads: 8
busy_threshold: 0.85
step_times:
  b200: {seconds: 0.04755, source: MLPerf Storage 3.0}
  mi355: {seconds: 0.0634, batch_size: 32, source: MLPerf Storage 3.0}
