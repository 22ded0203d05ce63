# ray up cluster/aws.yaml    Replace each YOUR_… first: docs/cluster.md says with what.
cluster_name: keblm
auth_mode: token
max_workers: 5
idle_timeout_minutes: 5

provider:
  type: aws
  region: us-east-2
  cache_stopped_nodes: false
auth:
  ssh_user: ubuntu
docker:
  image: YOUR_REGISTRY/keblm-ray:0.1.0
  container_name: keblm
  run_options: [--ulimit nofile=65536:65536]
initialization_commands:
  - >-
    aws ecr get-login-password --region us-east-2 |
    docker login --username AWS --password-stdin YOUR_REGISTRY

head_node_type: head
available_node_types:
  head: # Runs the driver. Without CPUs, it gets no tasks and no workers.
    resources: {CPU: 0}
    node_config:
      InstanceType: m6i.2xlarge
      ImageId: &image YOUR_AMI
      BlockDeviceMappings: &disk [{DeviceName: /dev/sda1, Ebs: {VolumeSize: 300, VolumeType: gp3}}]
      IamInstanceProfile: {Name: keblm-head}
  data: # Prepares and tokenizes.
    min_workers: 1
    max_workers: 4
    resources: {CPU: 32}
    node_config:
      InstanceType: m6i.8xlarge
      ImageId: *image
      BlockDeviceMappings: *disk
      IamInstanceProfile: &profile {Name: keblm-node}
  gpu: # Without CPUs, or the autoscaler would rent it to parse files.
    min_workers: 0
    max_workers: 1
    resources: {CPU: 0, GPU: 8}
    node_config:
      InstanceType: p5.48xlarge
      InstanceMarketOptions: {MarketType: spot}
      ImageId: *image
      BlockDeviceMappings: *disk
      IamInstanceProfile: *profile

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
