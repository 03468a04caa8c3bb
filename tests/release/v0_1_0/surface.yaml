# The public surface of nbcluster 0.1.0, as its own code reported it. Never edit this file.
subcommands:
  connect: {}
  connect a b:
    target: [a, b]
  connect f.json -n 2 --user ann:
    target: [f.json]
    workers: 2
    user: ann
  connect --workers=3: {workers: 3}
  disconnect: {}
  status: {}
  status --all: {all: true}
  runs: {}
  logs: {}
  logs r --rank 1: {run: r, rank: 1}
  compare: {}
  compare a b:
    runs: [a, b]
  pull a b:
    names: [a, b]
  stop: {}
  stop ann/r:
    run: [ann/r]
  stop my run:
    run: [my, run]
  stop --all: {all: true}
  set epochs=2:
    words: [epochs=2]
  set r epochs=2 learning_rate=0.1:
    words: [r, epochs=2, learning_rate=0.1]
  scale 3: {workers: '3'}
  doctor: {}
  doctor f.json: {target: f.json}
  attach: {}
  attach r: {run: r}
  pause: {}
  pause r: {run: r}
  resume: {}
  resume r: {run: r}
  step: {}
  step r: {run: r}
cell:
  ? ''
  : {}
  -n 2: {workers: '2'}
  --workers 2:4: {workers: '2:4'}
  --name a: {name: a}
  --logdir b: {logdir: b}
  --seed 7: {seed: 7}
  --strategy auto: {strategy: auto}
  --strategy multiworker: {strategy: multiworker}
  --strategy mirrored: {strategy: mirrored}
  --strategy tpu: {strategy: tpu}
  --strategy none: {strategy: none}
  --background: {background: true}
  --step: {step: true}
  -i a b --input c,d:
    input: [a, b, 'c,d']
  -o a b --output c,d:
    output: [a, b, 'c,d']
  --upload a b --upload c:
    upload: [a, b, c]
  --max-restarts 0: {max_restarts: 0}
  --sync-every 8: {sync_every: 8}
  --compress fp16: {compress: fp16}
  --sweep a=1,2 --sweep b=3,4 --trials 5 --metric max:auc:
    sweep: ['a=1,2', 'b=3,4']
    trials: 5
    metric: max:auc
cell_defaults:
  workers: null
  name: null
  logdir: null
  seed: null
  strategy: auto
  input: []
  output: []
  upload: []
  step: false
  max_restarts: 3
  sync_every: 1
  compress: null
launchers:
  ssh:
    needed:
      hosts: [a.invalid, b.invalid]
    spellings: [-n, --workers, --time, --idle, --python, --setup, --key, --known-hosts, --interface, --scheduler-port,
      --dry-run]
    defaults:
      workers: 2
      time: 604800
      idle: 600
      python: null
      setup: []
      key: null
      known_hosts: null
      interface: null
      scheduler_port: null
    examples:
    - {workers: 1}
    - {time: 90m}
    - {idle: 5m}
    - {python: /env/python}
    - setup: [a, b]
    - {key: FILE}
    - {known_hosts: FILE}
    - {interface: ib0}
    - {scheduler_port: 9000}
  slurm:
    needed: {}
    spellings: [-n, --workers, --time, --idle, --partition, --account, --gpus, --cores, --memory, --python,
      --setup, --interface, --sbatch, --dry-run]
    defaults:
      workers: 2
      time: 7200
      idle: 600
      partition: null
      account: null
      gpus: null
      cores: null
      memory: null
      python: null
      setup: []
      interface: null
      sbatch: []
    examples:
    - {workers: 1}
    - {time: 90m}
    - {idle: 5m}
    - {partition: gpu}
    - {account: lab}
    - {gpus: 2}
    - {cores: 4}
    - {memory: 16G}
    - {python: /env/python}
    - setup: [a, b]
    - {interface: ib0}
    - sbatch: [qos=high]
  kubernetes:
    needed: {image: 'r.test/i:1'}
    spellings: [-n, --workers, --time, --idle, --image, --namespace, --context, --gpus, --cores, --memory,
      --service-account, --dry-run]
    defaults: {workers: 2, time: 43200, idle: 600, namespace: null, context: null, gpus: null, cores: null,
      memory: null, service_account: null}
    examples:
    - {workers: 1}
    - {time: 90m}
    - {idle: 5m}
    - {namespace: ml}
    - {context: lab}
    - {gpus: 2}
    - {cores: 4}
    - {memory: 16G}
    - {service_account: trainer}
  gke:
    needed: {image: 'r.test/i:1'}
    spellings: [-n, --workers, --time, --idle, --image, --namespace, --context, --gpus, --cores, --memory,
      --service-account, --machine-type, --spot, --flex-start, --reservation, --dry-run]
    defaults: {workers: 2, time: 43200, idle: 600, namespace: null, context: null, gpus: null, cores: null,
      memory: null, service_account: null, machine_type: null, spot: false, flex_start: false, reservation: null}
    examples:
    - {workers: 1}
    - {time: 90m}
    - {idle: 5m}
    - {namespace: ml}
    - {context: lab}
    - {gpus: 2}
    - {cores: 4}
    - {memory: 16G}
    - {service_account: trainer}
    - {machine_type: g2-standard-8}
    - {spot: true}
    - {flex_start: true, machine_type: g2-standard-8}
    - {reservation: projects/my-project/zones/us-central1-a/reservations/r, machine_type: g2-standard-8}
  vertex:
    needed: {image: 'r.test/i:1', project: my-project, region: us-central1, network: default}
    spellings: [-n, --workers, --time, --idle, --machine-type, --spot, --flex-start, --reservation, --project,
      --region, --image, --network, --zone, --service-account, --interface, --scheduler-port, --dry-run]
    defaults: {workers: 2, time: 43200, idle: 600, machine_type: n1-standard-4, spot: false, flex_start: false,
      reservation: null, zone: null, service_account: null, interface: null, scheduler_port: null}
    examples:
    - {workers: 1}
    - {time: 90m}
    - {idle: 5m}
    - {machine_type: g2-standard-8}
    - {spot: true}
    - {flex_start: true, machine_type: g2-standard-8}
    - {reservation: projects/my-project/zones/us-central1-a/reservations/r, machine_type: g2-standard-8}
    - {zone: us-central1-a, reservation: r}
    - {service_account: a@b.test}
    - {interface: ib0}
    - {scheduler_port: 9000}
names: [Cluster, ClusterError, ClusterWarning, RemoteError, Run, Sweep, Trial, connect, current, epochs,
  rank, start, world_size]
functions:
  connect: [target=None, workers=None, user=None]
  current: []
  epochs: [n, state=None]
  rank: []
  start: [kind, '**flags']
  world_size: []
classes:
  Cluster:
    client: property
    submit: [source, namespace=None, '**flags']
    runs: []
    attach: [name=None]
    pull: [name]
    scale: [n]
    close: []
    __enter__: []
  Run:
    name: property
    logdir: property
    state: property
    epoch: property
    scalars: property
    logs: [rank=0]
    pause: []
    resume: []
    step: []
    stop: []
    set: [epochs=None, learning_rate=None]
    result: [timeout=None]
    checkpoint: []
  Sweep:
    name: property
    trials: property
    best: property
    table: []
    result: [timeout=None]
    stop: []
  Trial: {params: property, run: property, value: property}
errors:
  ClusterError: [Exception, BaseException]
  ClusterWarning: [UserWarning, Warning, Exception, BaseException]
  RemoteError: [ClusterError, Exception, BaseException]
states: {queued: false, starting: false, running: false, paused: false, recovering: false, finished: true,
  stopped: true, failed: true}
commands:
  serve: {file: cluster.json, host: null, port: null, advertise: null, most_workers: null, longest_run: null,
    longest_pause: null}
  serve f.json --host h --port 0 --advertise a:1 --most-workers 2 --longest-run 10m --longest-pause 90s: {
    host: h, port: 0, advertise: 'a:1', most_workers: 2, longest_run: 10m, longest_pause: 1m30s, file: f.json}
  join f.json: {file: f.json, host: null, port: 0}
  join f.json --host h --port 9: {host: h, port: 9, file: f.json}
  status f.json: {file: f.json}
  doctor: {file: null}
  doctor f.json: {file: f.json}
settings: {nbcluster.connect-timeout: 5s, nbcluster.silence-timeout: 60s, nbcluster.start-timeout: 180s,
  nbcluster.stall-timeout: 30s, nbcluster.recovery.wait: 5m, nbcluster.recovery.replay: 2m, nbcluster.checkpoint.interval: 60s,
  nbcluster.checkpoint.share: 0.02, nbcluster.checkpoint.limit: 8 GB, nbcluster.widgets: true, nbcluster.cpu-devices: 1,
  nbcluster.ship.limit: 8 GB, nbcluster.ship.return-limit: 256 MB, nbcluster.output.keep: 8 MB, nbcluster.output.keep-rich: 64
    MB, nbcluster.output.rate: 100 kB, nbcluster.cache: 16 GB, nbcluster.runs-kept: 200, nbcluster.runs-kept-size: 512
    MB, nbcluster.runs-kept-for: 7 days, nbcluster.failure-grace: 2s, nbcluster.idle-trainers: 3, nbcluster.limits.most-workers: null,
  nbcluster.limits.longest-run: null, nbcluster.limits.longest-pause: null}
