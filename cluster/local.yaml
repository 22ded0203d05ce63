# A rehearsal on one machine: Ray's real autoscaler, whose nodes are processes. The GPUs are only
# declared, so the workers that hold them train on the CPU. docs/cluster.md has the command.
# A job finds this file through KEBLM_AUTOSCALING_CONFIG, since Ray does not tell it these limits.
cluster_name: keblm
auth_mode: token
max_workers: 3
idle_timeout_minutes: 1

provider:
  type: fake_multinode
  use_node_id_as_ip: true
  disable_node_updaters: true
  disable_launch_config_check: true

head_node_type: ray.head.default # This provider knows no other name.
available_node_types:
  ray.head.default:
    resources: {CPU: 0}
    node_config: {}
  data:
    min_workers: 1
    max_workers: 1
    resources: {CPU: 2, object_store_memory: 500000000}
    node_config: {}
  gpu:
    min_workers: 0
    max_workers: 2
    resources: {CPU: 0, GPU: 2, object_store_memory: 200000000}
    node_config: {}

auth: {}
docker: {}
file_mounts: {}
cluster_synced_files: []
initialization_commands: []
setup_commands: []
head_setup_commands: []
worker_setup_commands: []
head_start_ray_commands: []
worker_start_ray_commands: []
