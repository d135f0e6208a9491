# From the repository's root: micromamba create -f environment.yml (or conda env create -f environment.yml)
name: raysweep
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.11
  - pip
  - pip:
      - .
