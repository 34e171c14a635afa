# dgcytof with RAPIDS, from conda:  conda env create -f environment.yml
#
# This file has not been solved: the project's test machines cannot reach the rapidsai channel. Its bounds
# are those of the `cuda` extra, which the tests run with. For CUDA 12, set cuda-version=12.9.
name: dgcytof
channels:
  - rapidsai
  - conda-forge
dependencies:
  - python=3.12
  - cuda-version=13.3
  - cudf=26.10
  - cuml=26.10
  - rmm=26.10
  - dask-cuda=26.10
  - cupy>=14.0.1,!=14.1.0
  - numba>=0.63,<0.65
  - numba-cuda>=0.30.4,<0.31
  - pytorch-gpu>=2.13,<2.16
  - hydra-core>=1.3.2,<1.4
  - pip
  # pip adds the remaining dependencies, which hold no CUDA code.
  - pip:
      - --editable .
