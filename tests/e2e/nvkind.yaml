# nvkind gives a node the GPUs that are mounted under this path. Both workers see all of the machine's.
apiVersion: kind.x-k8s.io/v1alpha4
kind: Cluster
nodes:
  - role: control-plane
  - &worker
    role: worker
    extraMounts:
      - {hostPath: /dev/null, containerPath: /var/run/nvidia-container-devices/all}
  - *worker
