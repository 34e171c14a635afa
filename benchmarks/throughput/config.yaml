# python -m benchmarks.throughput key=value ...
out: build/throughput     # throughput.json, .md and .png; a run replaces only the tables of its own studies
work: ${out}/work         # simulated files and models, which the next run reuses
page: null                # a Markdown file whose tables between `<!-- study -->` and `<!-- end -->` are rewritten
studies: [whole_job, file_count, parquet, first_run, tuned_script, memory]   # others: see __main__.py
pairs: 3                  # interleaved pairs of runs behind each ratio
device: cpu
overrides: []             # dgcytof settings for training and annotation
pythonpath: null          # the directory of an installed dgcytof to measure instead of the importable one
other_pythonpath: null    # the directory of the installed dgcytof that `other_version` compares with

scale: 1.0                # multiplies the number of cells in every simulated file
file_size: 1000000        # cells in a file
distinct_files: 10        # a cohort's further files are hard links to these
markers: 32
whole_job_markers: 21     # with fewer markers, labelling is a smaller part of the job
small_files: 2000         # the files that `files.file_count` are split into
files:                    # the size of each study's cohorts, in files
  whole_job: 100
  file_count: 10
  parquet: 10
  scripts: 24             # the scripts' studies, and other_version
  memory: [10, 100]
  scaling: 4              # markers and workers
  cells: [0.01, 0.1, 1, 10, 100]
  devices: [400, 10, 200, 100]
marker_counts: [13, 32, 64]
worker_counts: null       # 1, 2, 4, ... up to every core or GPU
pairwise_cells: [1000, 3000, 10000]
devices: [cuda, cpu, auto]   # of agreement (the first two), devices and small_files
device_repeats: 1
data: ${oc.env:DGCYTOF_DATA,../shared/data}
