# ray up cluster/gcp.yaml    Replace each YOUR_… first: docs/cluster.md says with what.
cluster_name: keblm
auth_mode: token
max_workers: 5
idle_timeout_minutes: 5

provider:
  type: gcp
  region: us-central1
  availability_zone: us-central1-a
  project_id: YOUR_PROJECT
auth:
  ssh_user: ubuntu
docker:
  image: YOUR_REGISTRY/keblm-ray:0.1.0
  container_name: keblm
  run_options: [--ulimit nofile=65536:65536]
initialization_commands:
  - >-
    gcloud auth print-access-token |
    docker login --username oauth2accesstoken --password-stdin "$(echo YOUR_REGISTRY | cut -d/ -f1)"

head_node_type: head
available_node_types:
  head: # Runs the driver. Without CPUs, it gets no tasks and no workers.
    resources: {CPU: 0}
    node_config:
      machineType: n2-standard-8
      disks: &disks
        - boot: true
          autoDelete: true
          type: PERSISTENT
          initializeParams:
            diskSizeGb: 300
            diskType: zones/us-central1-a/diskTypes/pd-balanced
            sourceImage: YOUR_IMAGE
      serviceAccounts:
        - email: keblm-head@YOUR_PROJECT.iam.gserviceaccount.com
          scopes: &scopes [https://www.googleapis.com/auth/cloud-platform]
  data: # Prepares and tokenizes.
    min_workers: 1
    max_workers: 4
    resources: {CPU: 32}
    node_config:
      machineType: n2-standard-32
      disks: *disks
      serviceAccounts: &accounts
        - email: keblm-node@YOUR_PROJECT.iam.gserviceaccount.com
          scopes: *scopes
  gpu: # Without CPUs, or the autoscaler would rent it to parse files.
    min_workers: 0
    max_workers: 1
    resources: {CPU: 0, GPU: 8}
    node_config:
      machineType: a3-highgpu-8g
      disks: *disks
      serviceAccounts: *accounts
      scheduling:
        provisioningModel: SPOT
        instanceTerminationAction: DELETE
        onHostMaintenance: TERMINATE

# The dashboard stays on the head's loopback address. `ray dashboard` reaches it through SSH.
head_start_ray_commands:
  - ray stop
  - >-
    ulimit -n 65536; ray start --head --port=6379 --dashboard-host=127.0.0.1
    --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ray start --address=$RAY_HEAD_IP:6379

# The image has everything. Ray's defaults would install into it.
setup_commands: []
head_setup_commands: []
