# Defaults. Override them as you would any Dask setting: in ~/.config/dask/*.yaml, with a
# variable such as DASK_NBCLUSTER__SHIP__LIMIT="20 GB", or with dask.config.set.
nbcluster:
  # Read in the notebook.
  connect-timeout: 5s     # to reach a scheduler
  silence-timeout: 60s    # a scheduler that is silent this long counts as lost
  start-timeout: 180s     # for all ranks to meet, once each has the inputs
  widgets: true           # false shows a text progress line in place of the panel
  cpu-devices: 1          # logical devices on a worker with no GPU, to try multi-device code
  ship:
    limit: 8 GB           # the most that one cell may send: values and files together
    return-limit: 256 MB  # a larger value, other than a model, stays on the workers
  output:
    keep: 8 MB            # of printed text, for each rank of a run
    rate: 100 kB          # of printed text shown in the cell each second

  # Read on the scheduler and on each worker.
  cache: 16 GB            # of inputs and results on disk, beyond what live runs need
  runs-kept: 200          # ended runs whose events the scheduler holds
  failure-grace: 2s       # for other ranks to end by themselves after one fails
  idle-trainers: 3        # warm trainers on a worker; always 1 on a worker with GPUs
