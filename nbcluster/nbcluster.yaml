# Defaults. Override them as you would any Dask setting: in ~/.config/dask/*.yaml, with a
# variable such as DASK_NBCLUSTER__SHIP__LIMIT="20 GB", or with dask.config.set.
nbcluster:
  # Read in the notebook. `nbcluster join` and the scheduler use the first two as well.
  connect-timeout: 5s     # to reach a scheduler
  silence-timeout: 60s    # a scheduler that is silent this long counts as lost
  start-timeout: 180s     # for all ranks to meet, once each has the inputs
  stall-timeout: 30s      # a rank that is frozen or cut off this long counts as lost
  prompt-timeout: 10m     # for each answer to `input` or a debugger; a failed cell's frames last as long
  recovery:
    wait: 5m              # for workers to replace lost ones, where the run cannot do with fewer
    replay: 2m            # for reading an input again, up to where the checkpoint left it
    scheduler: 60s        # for a lost scheduler to come back, or a new one at its address
  checkpoint:
    interval: 60s         # within an epoch
    share: 0.02           # of the training time, at most; 1 saves at every chance, and waits for it
    limit: 8 GB           # beyond it, a cell's earlier loops are trained again on recovery
  store:
    runs: true            # false leaves only event files in the log folder
    keep: 1 GB            # of a run's checkpoints; the latest and the best stay whatever their size
  widgets: true           # false shows a text progress line in place of the panel
  cpu-devices: 1          # logical devices on a worker with no GPU, to try multi-device code
  ship:
    packages: true        # false uses only what the workers have installed
    limit: 8 GB           # the most that one cell may send: values and files together
    return-limit: 256 MB  # a larger value, other than a model, stays on the workers
  output:
    keep: 8 MB            # of printed text, for each rank of a run
    keep-rich: 64 MB      # of a run's latest plots and other displays; the scheduler reads it too
    rate: 100 kB          # of printed text shown in the cell each second

  # Read on the scheduler and on each worker.
  cache: 16 GB            # of inputs and results on disk, beyond what live runs need; and of packages
  runs-kept: 200          # ended runs whose events the scheduler holds
  runs-kept-size: 512 MB  # of those events together, in memory
  runs-kept-for: 7 days   # after its end, a run and its results are dropped
  failure-grace: 2s       # for other ranks to end by themselves after one fails
  idle-trainers: 3        # warm trainers on a worker; always 1 on a worker with GPUs

  # Read on the scheduler: a teacher's limits for each run. null is no limit; a time is as 10m.
  limits:
    most-workers: null
    longest-run: null
    longest-pause: null
