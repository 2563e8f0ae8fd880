# The data stages. Each hoplite has a copy of this file in its own DVC repository, data/NAME in the workspace.
# User input reaches the stages only through their dependencies, never through a command or an interpolation.
stages:
  ingest:
    desc: Decode and resize new images.
    cmd: python -P -m hoplite_tasks.data_stages ingest
    deps:
      - request.json # the sources, a fingerprint of their files, and the input format in the settings
    outs:
      - ingested:
          cache: false # the dataset contains the same pixels
          persist: true
      - default-size.json:
          persist: true

  clean:
    desc: Remove duplicate, blank and poisoned images, flag likely label errors, and assign new images to splits.
    cmd: python -P -m hoplite_tasks.data_stages clean
    deps:
      - ingested
      - decisions.csv # written by the user
      - backbone.json # the path and hash of the pretrained model, if any
    outs:
      - dataset
      - cleaning.json:
          persist: true # known poison stays excluded in later runs
      - card:
          cache: false
      - splits.csv:
          persist: true
