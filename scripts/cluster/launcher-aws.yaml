# A head and 0 to 4 GPU workers on AWS. Fill in the names in capitals, then:
#   ray get-auth-token --generate >/dev/null         `ray up` copies this token to every node
#   ray up scripts/cluster/launcher-aws.yaml
#   ray dashboard scripts/cluster/launcher-aws.yaml   forwards port 8265
#   raysweep submit vit_snacks --address http://127.0.0.1:8265 --out s3://BUCKET/snacks
#   ray down scripts/cluster/launcher-aws.yaml
#
# WORKER_PROFILE is an instance profile whose role can read and write the bucket.
# HEAD_PROFILE's role needs that too, AmazonEC2FullAccess, and iam:PassRole on WORKER_PROFILE's role. The head launches
# the workers, and the role that Ray creates by default lacks iam:PassRole.
# UBUNTU_GPU_AMI is an Ubuntu image in the region with Docker, the NVIDIA Container Toolkit and a driver for the CUDA
# version of the image's torch, such as a current Deep Learning Base GPU AMI. Ray's default image is for CUDA 11.2.
cluster_name: raysweep
max_workers: 4
idle_timeout_minutes: 5

provider:
  type: aws
  region: us-west-2
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

docker:
  image: REGISTRY/raysweep # Built from the Dockerfile in this directory.
  container_name: raysweep

head_node_type: head
available_node_types:
  head:
    resources: { CPU: 0 } # The head runs the driver and holds the source cache, but runs no trials.
    node_config:
      InstanceType: m6i.xlarge
      ImageId: &ami UBUNTU_GPU_AMI
      IamInstanceProfile: { Name: HEAD_PROFILE }
      BlockDeviceMappings: &disk
        - DeviceName: /dev/sda1
          Ebs: { VolumeSize: 200 }
  gpu:
    min_workers: 0
    max_workers: 4
    resources: { CPU: 8, GPU: 1 }
    node_config:
      InstanceType: g5.2xlarge
      ImageId: *ami
      IamInstanceProfile: { Name: WORKER_PROFILE }
      BlockDeviceMappings: *disk

initialization_commands: [] # For a private registry, run `docker login` here.
setup_commands: []
head_setup_commands: []

head_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ray start --head --port=6379 --autoscaling-config=~/ray_bootstrap_config.yaml --disable-usage-stats
worker_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ray start --address=$RAY_HEAD_IP:6379
