# Generated from client/rollfleet/manifest by `make generate`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: rolloutclusters.rollfleet.dev
spec:
  group: rollfleet.dev
  names:
    kind: RolloutCluster
    plural: rolloutclusters
    singular: rolloutcluster
    shortNames:
    - rfc
  scope: Namespaced
  versions:
  - name: v1alpha1
    served: true
    storage: true
    additionalPrinterColumns:
    - name: Model
      type: string
      jsonPath: .spec.model
    - name: Engines
      type: integer
      jsonPath: .spec.replicas
    - name: Ready
      type: integer
      jsonPath: .status.readyReplicas
    - name: Version
      type: integer
      jsonPath: .status.version
    - name: Status
      type: string
      jsonPath: .status.conditions[?(@.type=='Ready')].reason
    - name: URL
      type: string
      jsonPath: .status.url
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    subresources:
      status: {}
      scale:
        specReplicasPath: .spec.replicas
        statusReplicasPath: .status.replicas
        labelSelectorPath: .status.selector
    schema:
      openAPIV3Schema:
        description: A fleet of vLLM engines behind one URL that always samples from the trainer's weights.
        properties:
          apiVersion:
            type: string
          kind:
            type: string
          metadata:
            type: object
            properties:
              name:
                type: string
                x-kubernetes-validations:
                - rule: self.matches(r'^(?:[a-z]([-a-z0-9]{0,38}[a-z0-9])?)$')
                  message: must be at most 40 lower-case letters, digits or '-', and start with a letter
          spec:
            description: The fleet that you want. Fields about pods, volumes and Secrets do not apply to `rollfleet up`.
            properties:
              model:
                description: 'The model to serve: a Hugging Face hub id, or a folder that the engines and the gateway can
                  read.'
                maxLength: 1024
                type: string
                x-kubernetes-validations:
                - message: must be a hub id or a folder, with no space at either end
                  rule: self.matches(r'^(?:\S(.*\S)?)$')
              replicas:
                default: 1
                description: The number of engines.
                type: integer
                x-kubernetes-validations:
                - message: must be from 0 to 4096
                  rule: self >= 0 && self <= 4096
              tensorParallelSize:
                default: 1
                description: The number of ranks that share each layer. They stay on one host.
                type: integer
                x-kubernetes-validations:
                - message: must be from 1 to 64
                  rule: self >= 1 && self <= 64
              pipelineParallelSize:
                default: 1
                description: The number of stages that the layers are divided into.
                type: integer
                x-kubernetes-validations:
                - message: must be from 1 to 64
                  rule: self >= 1 && self <= 64
              hostsPerEngine:
                default: 1
                description: The number of hosts (pods) that one engine spans. Each holds an equal share of the pipeline's
                  stages.
                type: integer
                x-kubernetes-validations:
                - message: must be from 1 to 64
                  rule: self >= 1 && self <= 64
              device:
                enum:
                - gpu
                - cpu
                type: string
                description: 'What the engines run on. Unset: gpu on Kubernetes, and whatever is there under `rollfleet up`.'
              engineArgs:
                default: {}
                description: Any vLLM engine argument, spelled max_model_len or max-model-len.
                properties:
                  revision:
                    description: The model's branch, tag or commit on the hub.
                    maxLength: 256
                    type: string
                  dtype:
                    description: The type that weights are served in.
                    maxLength: 256
                    type: string
                  model:
                    description: 'Not allowed: set model beside engineArgs.'
                    type: string
                    x-kubernetes-validations:
                    - message: 'model is not allowed in engineArgs: set model beside engineArgs'
                      rule: 'false'
                  tensor_parallel_size:
                    description: 'Not allowed: set tensorParallelSize.'
                    type: integer
                    x-kubernetes-validations:
                    - message: 'tensor_parallel_size is not allowed in engineArgs: set tensorParallelSize'
                      rule: 'false'
                  tensor-parallel-size:
                    description: 'Not allowed: set tensorParallelSize.'
                    type: integer
                    x-kubernetes-validations:
                    - message: 'tensor_parallel_size is not allowed in engineArgs: set tensorParallelSize'
                      rule: 'false'
                  pipeline_parallel_size:
                    description: 'Not allowed: set pipelineParallelSize.'
                    type: integer
                    x-kubernetes-validations:
                    - message: 'pipeline_parallel_size is not allowed in engineArgs: set pipelineParallelSize'
                      rule: 'false'
                  pipeline-parallel-size:
                    description: 'Not allowed: set pipelineParallelSize.'
                    type: integer
                    x-kubernetes-validations:
                    - message: 'pipeline_parallel_size is not allowed in engineArgs: set pipelineParallelSize'
                      rule: 'false'
                  data_parallel_size:
                    description: 'Not allowed: set replicas.'
                    type: integer
                    x-kubernetes-validations:
                    - message: 'data_parallel_size is not allowed in engineArgs: set replicas'
                      rule: 'false'
                  data-parallel-size:
                    description: 'Not allowed: set replicas.'
                    type: integer
                    x-kubernetes-validations:
                    - message: 'data_parallel_size is not allowed in engineArgs: set replicas'
                      rule: 'false'
                  nnodes:
                    description: 'Not allowed: set hostsPerEngine.'
                    type: integer
                    x-kubernetes-validations:
                    - message: 'nnodes is not allowed in engineArgs: set hostsPerEngine'
                      rule: 'false'
                  enable_lora:
                    description: 'Not allowed: set lora.'
                    type: boolean
                    x-kubernetes-validations:
                    - message: 'enable_lora is not allowed in engineArgs: set lora'
                      rule: 'false'
                  enable-lora:
                    description: 'Not allowed: set lora.'
                    type: boolean
                    x-kubernetes-validations:
                    - message: 'enable_lora is not allowed in engineArgs: set lora'
                      rule: 'false'
                  max_lora_rank:
                    description: 'Not allowed: set lora.maxRank.'
                    type: integer
                    x-kubernetes-validations:
                    - message: 'max_lora_rank is not allowed in engineArgs: set lora.maxRank'
                      rule: 'false'
                  max-lora-rank:
                    description: 'Not allowed: set lora.maxRank.'
                    type: integer
                    x-kubernetes-validations:
                    - message: 'max_lora_rank is not allowed in engineArgs: set lora.maxRank'
                      rule: 'false'
                  hf_token:
                    description: 'Not allowed: put the token in a Secret and set hubTokenSecret.'
                    type: string
                    x-kubernetes-validations:
                    - message: 'hf_token is not allowed in engineArgs: put the token in a Secret and set hubTokenSecret'
                      rule: 'false'
                  hf-token:
                    description: 'Not allowed: put the token in a Secret and set hubTokenSecret.'
                    type: string
                    x-kubernetes-validations:
                    - message: 'hf_token is not allowed in engineArgs: put the token in a Secret and set hubTokenSecret'
                      rule: 'false'
                  distributed_executor_backend:
                    description: 'Not allowed: Rollfleet starts the ranks itself.'
                    type: string
                    x-kubernetes-validations:
                    - message: 'distributed_executor_backend is not allowed in engineArgs: Rollfleet starts the ranks itself'
                      rule: 'false'
                  distributed-executor-backend:
                    description: 'Not allowed: Rollfleet starts the ranks itself.'
                    type: string
                    x-kubernetes-validations:
                    - message: 'distributed_executor_backend is not allowed in engineArgs: Rollfleet starts the ranks itself'
                      rule: 'false'
                  worker_cls:
                    description: 'Not allowed: Rollfleet''s own worker updates the weights.'
                    type: string
                    x-kubernetes-validations:
                    - message: 'worker_cls is not allowed in engineArgs: Rollfleet''s own worker updates the weights'
                      rule: 'false'
                  worker-cls:
                    description: 'Not allowed: Rollfleet''s own worker updates the weights.'
                    type: string
                    x-kubernetes-validations:
                    - message: 'worker_cls is not allowed in engineArgs: Rollfleet''s own worker updates the weights'
                      rule: 'false'
                  scheduler_cls:
                    description: 'Not allowed: Rollfleet''s own scheduler switches versions.'
                    type: string
                    x-kubernetes-validations:
                    - message: 'scheduler_cls is not allowed in engineArgs: Rollfleet''s own scheduler switches versions'
                      rule: 'false'
                  scheduler-cls:
                    description: 'Not allowed: Rollfleet''s own scheduler switches versions.'
                    type: string
                    x-kubernetes-validations:
                    - message: 'scheduler_cls is not allowed in engineArgs: Rollfleet''s own scheduler switches versions'
                      rule: 'false'
                  max_loras:
                    description: 'Not allowed: Rollfleet keeps the adapters that running samples need.'
                    type: integer
                    x-kubernetes-validations:
                    - message: 'max_loras is not allowed in engineArgs: Rollfleet keeps the adapters that running samples
                        need'
                      rule: 'false'
                  max-loras:
                    description: 'Not allowed: Rollfleet keeps the adapters that running samples need.'
                    type: integer
                    x-kubernetes-validations:
                    - message: 'max_loras is not allowed in engineArgs: Rollfleet keeps the adapters that running samples
                        need'
                      rule: 'false'
                  max_cpu_loras:
                    description: 'Not allowed: Rollfleet keeps the adapters that running samples need.'
                    type: integer
                    x-kubernetes-validations:
                    - message: 'max_cpu_loras is not allowed in engineArgs: Rollfleet keeps the adapters that running samples
                        need'
                      rule: 'false'
                  max-cpu-loras:
                    description: 'Not allowed: Rollfleet keeps the adapters that running samples need.'
                    type: integer
                    x-kubernetes-validations:
                    - message: 'max_cpu_loras is not allowed in engineArgs: Rollfleet keeps the adapters that running samples
                        need'
                      rule: 'false'
                type: object
                x-kubernetes-preserve-unknown-fields: true
              gpuResourceName:
                maxLength: 253
                type: string
                x-kubernetes-validations:
                - message: must be a resource name such as amd.com/gpu
                  rule: self.matches(r'^(?:[a-z0-9][-a-z0-9.]*/[A-Za-z0-9][-A-Za-z0-9_.]*)$')
                description: 'The Kubernetes resource that stands for one GPU. Unset: nvidia.com/gpu.'
              sharedMemory:
                maxLength: 16
                type: string
                x-kubernetes-validations:
                - message: must be a size with a unit, such as 512Mi or 200Gi
                  rule: self.matches(r'^(?:[1-9][0-9]*(\.[0-9]+)?[MGTP]i?)$')
                description: 'The size of /dev/shm in each engine pod. Unset: 2Gi for each rank in the pod.'
              resources:
                properties:
                  requests:
                    default: {}
                    description: 'What the scheduler reserves, such as `{cpu: 8, memory: 64Gi}`.'
                    type: object
                    additionalProperties:
                      x-kubernetes-int-or-string: true
                  limits:
                    default: {}
                    description: The most that the container may use.
                    type: object
                    additionalProperties:
                      x-kubernetes-int-or-string: true
                type: object
                description: CPU and memory `requests` and `limits` of each engine pod. GPUs are added to them.
              podTemplate:
                properties:
                  metadata:
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                    description: Labels and annotations for the pod.
                  spec:
                    properties:
                      containers:
                        default: []
                        description: Containers, merged by name.
                        items:
                          properties:
                            name:
                              description: The name of the operator's container, to change it, or of a sidecar.
                              maxLength: 63
                              type: string
                            image:
                              type: string
                              description: The container's image.
                            command:
                              items:
                                type: string
                              type: array
                              description: A sidecar's command.
                            args:
                              items:
                                type: string
                              type: array
                              description: A sidecar's arguments.
                          required:
                          - name
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        maxItems: 16
                        type: array
                    type: object
                    default: {}
                    description: Any field of a pod's spec, such as nodeSelector or tolerations.
                    x-kubernetes-preserve-unknown-fields: true
                type: object
                x-kubernetes-validations:
                - message: the engine container's command and args cannot be set
                  rule: self.spec.containers.all(c, c.name != 'engine' || !(has(c.command) || has(c.args)))
                - message: a container must be named engine, or be a sidecar with an image
                  rule: self.spec.containers.all(c, c.name == 'engine' || has(c.image))
                description: A pod template merged over that of the engine pods, whose container is named `engine`.
              lora:
                properties:
                  maxRank:
                    default: 16
                    description: The highest adapter rank that can be published.
                    type: integer
                    x-kubernetes-validations:
                    - message: must be from 1 to 512
                      rule: self >= 1 && self <= 512
                type: object
                description: 'Lets trainers publish LoRA adapters. Unset: a PEFT model publishes merged weights.'
              sleepMode:
                default: false
                description: Lets a client put engines to sleep, which frees their GPU memory.
                type: boolean
              rollout:
                properties:
                  onWeightUpdate:
                    default: recompute
                    description: 'What running samples do when weights change: continue with their KV cache rebuilt (recompute),
                      continue on their old cache (keep), or finish on the version that they started with (drain).'
                    enum:
                    - recompute
                    - keep
                    - drain
                    type: string
                  tokensPerChunk:
                    default: 0
                    description: 'A sample goes back to the queue after this many tokens, so that long samples spread out.
                      0: no chunking.'
                    type: integer
                    x-kubernetes-validations:
                    - message: must be from 0 to 1048576
                      rule: self >= 0 && self <= 1048576
                type: object
                default: {}
                description: How samples are run.
              auxiliary:
                default: []
                description: 'Frozen pools beside the policy: judges, reward models, teachers. Where one sets no device, gpuResourceName
                  or podTemplate, it takes the policy''s.'
                items:
                  description: A pool and its name.
                  properties:
                    model:
                      description: 'The model to serve: a Hugging Face hub id, or a folder that the engines and the gateway
                        can read.'
                      maxLength: 1024
                      type: string
                      x-kubernetes-validations:
                      - message: must be a hub id or a folder, with no space at either end
                        rule: self.matches(r'^(?:\S(.*\S)?)$')
                    replicas:
                      default: 1
                      description: The number of engines.
                      type: integer
                      x-kubernetes-validations:
                      - message: must be from 0 to 4096
                        rule: self >= 0 && self <= 4096
                    tensorParallelSize:
                      default: 1
                      description: The number of ranks that share each layer. They stay on one host.
                      type: integer
                      x-kubernetes-validations:
                      - message: must be from 1 to 64
                        rule: self >= 1 && self <= 64
                    pipelineParallelSize:
                      default: 1
                      description: The number of stages that the layers are divided into.
                      type: integer
                      x-kubernetes-validations:
                      - message: must be from 1 to 64
                        rule: self >= 1 && self <= 64
                    hostsPerEngine:
                      default: 1
                      description: The number of hosts (pods) that one engine spans. Each holds an equal share of the pipeline's
                        stages.
                      type: integer
                      x-kubernetes-validations:
                      - message: must be from 1 to 64
                        rule: self >= 1 && self <= 64
                    device:
                      enum:
                      - gpu
                      - cpu
                      type: string
                      description: 'What the engines run on. Unset: gpu on Kubernetes, and whatever is there under `rollfleet
                        up`.'
                    engineArgs:
                      default: {}
                      description: Any vLLM engine argument, spelled max_model_len or max-model-len.
                      properties:
                        revision:
                          description: The model's branch, tag or commit on the hub.
                          maxLength: 256
                          type: string
                        dtype:
                          description: The type that weights are served in.
                          maxLength: 256
                          type: string
                        model:
                          description: 'Not allowed: set model beside engineArgs.'
                          type: string
                          x-kubernetes-validations:
                          - message: 'model is not allowed in engineArgs: set model beside engineArgs'
                            rule: 'false'
                        tensor_parallel_size:
                          description: 'Not allowed: set tensorParallelSize.'
                          type: integer
                          x-kubernetes-validations:
                          - message: 'tensor_parallel_size is not allowed in engineArgs: set tensorParallelSize'
                            rule: 'false'
                        tensor-parallel-size:
                          description: 'Not allowed: set tensorParallelSize.'
                          type: integer
                          x-kubernetes-validations:
                          - message: 'tensor_parallel_size is not allowed in engineArgs: set tensorParallelSize'
                            rule: 'false'
                        pipeline_parallel_size:
                          description: 'Not allowed: set pipelineParallelSize.'
                          type: integer
                          x-kubernetes-validations:
                          - message: 'pipeline_parallel_size is not allowed in engineArgs: set pipelineParallelSize'
                            rule: 'false'
                        pipeline-parallel-size:
                          description: 'Not allowed: set pipelineParallelSize.'
                          type: integer
                          x-kubernetes-validations:
                          - message: 'pipeline_parallel_size is not allowed in engineArgs: set pipelineParallelSize'
                            rule: 'false'
                        data_parallel_size:
                          description: 'Not allowed: set replicas.'
                          type: integer
                          x-kubernetes-validations:
                          - message: 'data_parallel_size is not allowed in engineArgs: set replicas'
                            rule: 'false'
                        data-parallel-size:
                          description: 'Not allowed: set replicas.'
                          type: integer
                          x-kubernetes-validations:
                          - message: 'data_parallel_size is not allowed in engineArgs: set replicas'
                            rule: 'false'
                        nnodes:
                          description: 'Not allowed: set hostsPerEngine.'
                          type: integer
                          x-kubernetes-validations:
                          - message: 'nnodes is not allowed in engineArgs: set hostsPerEngine'
                            rule: 'false'
                        enable_lora:
                          description: 'Not allowed: set lora.'
                          type: boolean
                          x-kubernetes-validations:
                          - message: 'enable_lora is not allowed in engineArgs: set lora'
                            rule: 'false'
                        enable-lora:
                          description: 'Not allowed: set lora.'
                          type: boolean
                          x-kubernetes-validations:
                          - message: 'enable_lora is not allowed in engineArgs: set lora'
                            rule: 'false'
                        max_lora_rank:
                          description: 'Not allowed: set lora.maxRank.'
                          type: integer
                          x-kubernetes-validations:
                          - message: 'max_lora_rank is not allowed in engineArgs: set lora.maxRank'
                            rule: 'false'
                        max-lora-rank:
                          description: 'Not allowed: set lora.maxRank.'
                          type: integer
                          x-kubernetes-validations:
                          - message: 'max_lora_rank is not allowed in engineArgs: set lora.maxRank'
                            rule: 'false'
                        hf_token:
                          description: 'Not allowed: put the token in a Secret and set hubTokenSecret.'
                          type: string
                          x-kubernetes-validations:
                          - message: 'hf_token is not allowed in engineArgs: put the token in a Secret and set hubTokenSecret'
                            rule: 'false'
                        hf-token:
                          description: 'Not allowed: put the token in a Secret and set hubTokenSecret.'
                          type: string
                          x-kubernetes-validations:
                          - message: 'hf_token is not allowed in engineArgs: put the token in a Secret and set hubTokenSecret'
                            rule: 'false'
                        distributed_executor_backend:
                          description: 'Not allowed: Rollfleet starts the ranks itself.'
                          type: string
                          x-kubernetes-validations:
                          - message: 'distributed_executor_backend is not allowed in engineArgs: Rollfleet starts the ranks
                              itself'
                            rule: 'false'
                        distributed-executor-backend:
                          description: 'Not allowed: Rollfleet starts the ranks itself.'
                          type: string
                          x-kubernetes-validations:
                          - message: 'distributed_executor_backend is not allowed in engineArgs: Rollfleet starts the ranks
                              itself'
                            rule: 'false'
                        worker_cls:
                          description: 'Not allowed: Rollfleet''s own worker updates the weights.'
                          type: string
                          x-kubernetes-validations:
                          - message: 'worker_cls is not allowed in engineArgs: Rollfleet''s own worker updates the weights'
                            rule: 'false'
                        worker-cls:
                          description: 'Not allowed: Rollfleet''s own worker updates the weights.'
                          type: string
                          x-kubernetes-validations:
                          - message: 'worker_cls is not allowed in engineArgs: Rollfleet''s own worker updates the weights'
                            rule: 'false'
                        scheduler_cls:
                          description: 'Not allowed: Rollfleet''s own scheduler switches versions.'
                          type: string
                          x-kubernetes-validations:
                          - message: 'scheduler_cls is not allowed in engineArgs: Rollfleet''s own scheduler switches versions'
                            rule: 'false'
                        scheduler-cls:
                          description: 'Not allowed: Rollfleet''s own scheduler switches versions.'
                          type: string
                          x-kubernetes-validations:
                          - message: 'scheduler_cls is not allowed in engineArgs: Rollfleet''s own scheduler switches versions'
                            rule: 'false'
                        max_loras:
                          description: 'Not allowed: Rollfleet keeps the adapters that running samples need.'
                          type: integer
                          x-kubernetes-validations:
                          - message: 'max_loras is not allowed in engineArgs: Rollfleet keeps the adapters that running samples
                              need'
                            rule: 'false'
                        max-loras:
                          description: 'Not allowed: Rollfleet keeps the adapters that running samples need.'
                          type: integer
                          x-kubernetes-validations:
                          - message: 'max_loras is not allowed in engineArgs: Rollfleet keeps the adapters that running samples
                              need'
                            rule: 'false'
                        max_cpu_loras:
                          description: 'Not allowed: Rollfleet keeps the adapters that running samples need.'
                          type: integer
                          x-kubernetes-validations:
                          - message: 'max_cpu_loras is not allowed in engineArgs: Rollfleet keeps the adapters that running
                              samples need'
                            rule: 'false'
                        max-cpu-loras:
                          description: 'Not allowed: Rollfleet keeps the adapters that running samples need.'
                          type: integer
                          x-kubernetes-validations:
                          - message: 'max_cpu_loras is not allowed in engineArgs: Rollfleet keeps the adapters that running
                              samples need'
                            rule: 'false'
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                    gpuResourceName:
                      maxLength: 253
                      type: string
                      x-kubernetes-validations:
                      - message: must be a resource name such as amd.com/gpu
                        rule: self.matches(r'^(?:[a-z0-9][-a-z0-9.]*/[A-Za-z0-9][-A-Za-z0-9_.]*)$')
                      description: 'The Kubernetes resource that stands for one GPU. Unset: nvidia.com/gpu.'
                    sharedMemory:
                      maxLength: 16
                      type: string
                      x-kubernetes-validations:
                      - message: must be a size with a unit, such as 512Mi or 200Gi
                        rule: self.matches(r'^(?:[1-9][0-9]*(\.[0-9]+)?[MGTP]i?)$')
                      description: 'The size of /dev/shm in each engine pod. Unset: 2Gi for each rank in the pod.'
                    resources:
                      properties:
                        requests:
                          default: {}
                          description: 'What the scheduler reserves, such as `{cpu: 8, memory: 64Gi}`.'
                          type: object
                          additionalProperties:
                            x-kubernetes-int-or-string: true
                        limits:
                          default: {}
                          description: The most that the container may use.
                          type: object
                          additionalProperties:
                            x-kubernetes-int-or-string: true
                      type: object
                      description: CPU and memory `requests` and `limits` of each engine pod. GPUs are added to them.
                    podTemplate:
                      properties:
                        metadata:
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                          description: Labels and annotations for the pod.
                        spec:
                          properties:
                            containers:
                              default: []
                              description: Containers, merged by name.
                              items:
                                properties:
                                  name:
                                    description: The name of the operator's container, to change it, or of a sidecar.
                                    maxLength: 63
                                    type: string
                                  image:
                                    type: string
                                    description: The container's image.
                                  command:
                                    items:
                                      type: string
                                    type: array
                                    description: A sidecar's command.
                                  args:
                                    items:
                                      type: string
                                    type: array
                                    description: A sidecar's arguments.
                                required:
                                - name
                                type: object
                                x-kubernetes-preserve-unknown-fields: true
                              maxItems: 16
                              type: array
                          type: object
                          default: {}
                          description: Any field of a pod's spec, such as nodeSelector or tolerations.
                          x-kubernetes-preserve-unknown-fields: true
                      type: object
                      x-kubernetes-validations:
                      - message: the engine container's command and args cannot be set
                        rule: self.spec.containers.all(c, c.name != 'engine' || !(has(c.command) || has(c.args)))
                      - message: a container must be named engine, or be a sidecar with an image
                        rule: self.spec.containers.all(c, c.name == 'engine' || has(c.image))
                      description: A pod template merged over that of the engine pods, whose container is named `engine`.
                    name:
                      description: The name that clients pass as `pool`.
                      maxLength: 63
                      type: string
                      x-kubernetes-validations:
                      - message: must be at most 20 lower-case letters, digits or '-', and start with a letter
                        rule: self.matches(r'^(?:[a-z]([-a-z0-9]{0,18}[a-z0-9])?)$')
                  required:
                  - model
                  - name
                  type: object
                  x-kubernetes-validations:
                  - message: pipelineParallelSize must be a multiple of hostsPerEngine, because tensor-parallel ranks stay
                      on one host
                    rule: self.hostsPerEngine < 1 || self.pipelineParallelSize % self.hostsPerEngine == 0
                  - message: the name policy belongs to the pool that is trained
                    rule: self.name != 'policy'
                  - message: the name nccl belongs to the NCCL receiver
                    rule: self.name != 'nccl'
                maxItems: 16
                type: array
                x-kubernetes-validations:
                - message: each pool needs a name of its own
                  rule: self.all(pool, self.exists_one(other, other.name == pool.name))
              weightStore:
                properties:
                  size:
                    default: 200Gi
                    description: The size of the volume that the operator claims.
                    maxLength: 16
                    type: string
                    x-kubernetes-validations:
                    - message: must be a size with a unit, such as 512Mi or 200Gi
                      rule: self.matches(r'^(?:[1-9][0-9]*(\.[0-9]+)?[MGTP]i?)$')
                  storageClassName:
                    maxLength: 253
                    type: string
                    x-kubernetes-validations:
                    - message: 'must be a Kubernetes name: lower-case letters, digits, ''-'' and ''.'''
                      rule: self.matches(r'^(?:[a-z0-9]([-a-z0-9.]*[a-z0-9])?)$')
                    description: 'The class of the volume that the operator claims. Unset: the cluster''s default.'
                  existingClaim:
                    maxLength: 253
                    type: string
                    x-kubernetes-validations:
                    - message: 'must be a Kubernetes name: lower-case letters, digits, ''-'' and ''.'''
                      rule: self.matches(r'^(?:[a-z0-9]([-a-z0-9.]*[a-z0-9])?)$')
                    description: A PersistentVolumeClaim of yours to use instead. The operator never changes or deletes it.
                  url:
                    maxLength: 1024
                    type: string
                    x-kubernetes-validations:
                    - message: must be a URL such as s3://bucket/run
                      rule: self.matches(r'^(?:[a-z][a-z0-9+]*://.+)$')
                    - message: 'must not hold a password: put credentials in a Secret and set secretName'
                      rule: '!self.matches(r''://[^/@]*:[^/@]*@'')'
                    description: An fsspec URL, such as s3://bucket/run, to use instead of a volume.
                  secretName:
                    maxLength: 253
                    type: string
                    x-kubernetes-validations:
                    - message: 'must be a Kubernetes name: lower-case letters, digits, ''-'' and ''.'''
                      rule: self.matches(r'^(?:[a-z0-9]([-a-z0-9.]*[a-z0-9])?)$')
                    description: A Secret whose keys become the gateway's environment, such as AWS_ACCESS_KEY_ID for `url`.
                  keepVersions:
                    default: 64
                    description: How many of the latest versions can be rolled back to or exported.
                    type: integer
                    x-kubernetes-validations:
                    - message: must be from 1 to 1000000
                      rule: self >= 1 && self <= 1000000
                  whenDeleted:
                    default: Retain
                    description: What happens to the claimed volume when the RolloutCluster is deleted. A new RolloutCluster
                      of the same name resumes from a retained one.
                    enum:
                    - Retain
                    - Delete
                    type: string
                type: object
                default: {}
                description: Where published versions are kept.
                x-kubernetes-validations:
                - message: set existingClaim or storageClassName, not both
                  rule: '!(has(self.existingClaim) && has(self.storageClassName))'
                - message: url replaces the volume, so it cannot be set with existingClaim or storageClassName
                  rule: '!(has(self.url) && (has(self.existingClaim) || has(self.storageClassName)))'
              sharedPaths:
                default: []
                description: Folders that a client may name in a request.
                items:
                  maxLength: 1024
                  type: string
                  x-kubernetes-validations:
                  - message: must be an absolute path
                    rule: self.matches(r'^(?:/.*)$')
                maxItems: 64
                type: array
              suspend:
                default: false
                description: Removes every pod and keeps the weights. Set it back to resume at the same version.
                type: boolean
              image:
                maxLength: 512
                type: string
                x-kubernetes-validations:
                - message: must be an image name, with no spaces
                  rule: self.matches(r'^(?:\S+)$')
                description: 'The runtime image of every pod. Unset: the operator''s default when the fleet was created, so
                  that upgrading the operator restarts no engine. Changing it restarts the whole fleet, since Ray needs one
                  version on all nodes.'
              imagePullSecrets:
                default: []
                description: Secrets for pulling the image.
                items:
                  properties:
                    name:
                      description: The Secret's name.
                      maxLength: 253
                      type: string
                      x-kubernetes-validations:
                      - message: 'must be a Kubernetes name: lower-case letters, digits, ''-'' and ''.'''
                        rule: self.matches(r'^(?:[a-z0-9]([-a-z0-9.]*[a-z0-9])?)$')
                  required:
                  - name
                  type: object
                maxItems: 16
                type: array
              env:
                default: []
                description: Environment variables of the engines and the gateway, as in a container.
                items:
                  properties:
                    name:
                      description: The variable's name.
                      type: string
                    value:
                      type: string
                      description: Its value. Quote numbers and booleans.
                    valueFrom:
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                      description: Where to read its value, such as `secretKeyRef`.
                  required:
                  - name
                  type: object
                type: array
              volumes:
                default: []
                description: Volumes of the engine pods and the gateway pod, as in a pod. Use them for a model folder or sharedPaths.
                items:
                  properties:
                    name:
                      description: The volume's name. Its source, such as `persistentVolumeClaim`, goes beside it.
                      type: string
                  required:
                  - name
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                type: array
              volumeMounts:
                default: []
                description: Where the engines and the gateway see `volumes`, as in a container.
                items:
                  properties:
                    name:
                      description: The name of one of `volumes`.
                      type: string
                    mountPath:
                      description: Where it is mounted.
                      maxLength: 1024
                      type: string
                      x-kubernetes-validations:
                      - message: must be an absolute path
                        rule: self.matches(r'^(?:/.*)$')
                  required:
                  - name
                  - mountPath
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                maxItems: 64
                type: array
              modelCache:
                properties:
                  size:
                    default: 200Gi
                    description: The size of the volume that the operator claims.
                    maxLength: 16
                    type: string
                    x-kubernetes-validations:
                    - message: must be a size with a unit, such as 512Mi or 200Gi
                      rule: self.matches(r'^(?:[1-9][0-9]*(\.[0-9]+)?[MGTP]i?)$')
                  storageClassName:
                    maxLength: 253
                    type: string
                    x-kubernetes-validations:
                    - message: 'must be a Kubernetes name: lower-case letters, digits, ''-'' and ''.'''
                      rule: self.matches(r'^(?:[a-z0-9]([-a-z0-9.]*[a-z0-9])?)$')
                    description: 'The class of the volume that the operator claims. Unset: the cluster''s default.'
                  existingClaim:
                    maxLength: 253
                    type: string
                    x-kubernetes-validations:
                    - message: 'must be a Kubernetes name: lower-case letters, digits, ''-'' and ''.'''
                      rule: self.matches(r'^(?:[a-z0-9]([-a-z0-9.]*[a-z0-9])?)$')
                    description: A PersistentVolumeClaim of yours to use instead. The operator never changes or deletes it.
                type: object
                x-kubernetes-validations:
                - message: set existingClaim or storageClassName, not both
                  rule: '!(has(self.existingClaim) && has(self.storageClassName))'
                description: 'A ReadWriteMany volume for hub downloads, shared by the fleet''s pods. Unset: each pod downloads
                  its own copy.'
              hubTokenSecret:
                properties:
                  name:
                    description: The Secret's name.
                    maxLength: 253
                    type: string
                    x-kubernetes-validations:
                    - message: 'must be a Kubernetes name: lower-case letters, digits, ''-'' and ''.'''
                      rule: self.matches(r'^(?:[a-z0-9]([-a-z0-9.]*[a-z0-9])?)$')
                  key:
                    default: token
                    description: The key that holds the token.
                    maxLength: 253
                    type: string
                    x-kubernetes-validations:
                    - message: must be a Secret's key
                      rule: self.matches(r'^(?:[-._A-Za-z0-9]+)$')
                required:
                - name
                type: object
                description: The Hugging Face token, for gated or private models.
              tokenSecret:
                properties:
                  name:
                    description: The Secret's name.
                    maxLength: 253
                    type: string
                    x-kubernetes-validations:
                    - message: 'must be a Kubernetes name: lower-case letters, digits, ''-'' and ''.'''
                      rule: self.matches(r'^(?:[a-z0-9]([-a-z0-9.]*[a-z0-9])?)$')
                  key:
                    default: token
                    description: The key that holds the token.
                    maxLength: 253
                    type: string
                    x-kubernetes-validations:
                    - message: must be a Secret's key
                      rule: self.matches(r'^(?:[-._A-Za-z0-9]+)$')
                required:
                - name
                type: object
                description: 'The token that clients must send. Unset: the operator makes one, in the Secret NAME-token.'
              nccl:
                properties:
                  trainerPods:
                    default: {}
                    description: 'The labels of the pods in this namespace that may connect. Empty: none may.'
                    type: object
                    additionalProperties:
                      type: string
                type: object
                description: Adds a receiver for trainers that broadcast weights over NCCL. It takes one GPU, apart from the
                  engines.
              colocate:
                properties:
                  trainerPods:
                    default: {}
                    description: 'The labels of the pods in this namespace that may connect. Empty: none may.'
                    type: object
                    additionalProperties:
                      type: string
                type: object
                description: Lets a trainer run as a Ray job on the engines' GPUs. Setting or removing it restarts the whole
                  fleet.
              head:
                properties:
                  resources:
                    properties:
                      requests:
                        default: {}
                        description: 'What the scheduler reserves, such as `{cpu: 8, memory: 64Gi}`.'
                        type: object
                        additionalProperties:
                          x-kubernetes-int-or-string: true
                      limits:
                        default: {}
                        description: The most that the container may use.
                        type: object
                        additionalProperties:
                          x-kubernetes-int-or-string: true
                    type: object
                    description: CPU and memory of Ray's head.
                  podTemplate:
                    properties:
                      metadata:
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                        description: Labels and annotations for the pod.
                      spec:
                        properties:
                          containers:
                            default: []
                            description: Containers, merged by name.
                            items:
                              properties:
                                name:
                                  description: The name of the operator's container, to change it, or of a sidecar.
                                  maxLength: 63
                                  type: string
                                image:
                                  type: string
                                  description: The container's image.
                                command:
                                  items:
                                    type: string
                                  type: array
                                  description: A sidecar's command.
                                args:
                                  items:
                                    type: string
                                  type: array
                                  description: A sidecar's arguments.
                              required:
                              - name
                              type: object
                              x-kubernetes-preserve-unknown-fields: true
                            maxItems: 16
                            type: array
                        type: object
                        default: {}
                        description: Any field of a pod's spec, such as nodeSelector or tolerations.
                        x-kubernetes-preserve-unknown-fields: true
                    type: object
                    x-kubernetes-validations:
                    - message: the head container's command and args cannot be set
                      rule: self.spec.containers.all(c, c.name != 'head' || !(has(c.command) || has(c.args)))
                    - message: a container must be named head, or be a sidecar with an image
                      rule: self.spec.containers.all(c, c.name == 'head' || has(c.image))
                    description: A pod template merged over that of the head, whose container is named `head`.
                type: object
                default: {}
                description: Ray's head pod. Changing it restarts the whole fleet.
              gateway:
                properties:
                  resources:
                    properties:
                      requests:
                        default: {}
                        description: 'What the scheduler reserves, such as `{cpu: 8, memory: 64Gi}`.'
                        type: object
                        additionalProperties:
                          x-kubernetes-int-or-string: true
                      limits:
                        default: {}
                        description: The most that the container may use.
                        type: object
                        additionalProperties:
                          x-kubernetes-int-or-string: true
                    type: object
                    description: CPU and memory of the gateway.
                  podTemplate:
                    properties:
                      metadata:
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                        description: Labels and annotations for the pod.
                      spec:
                        properties:
                          containers:
                            default: []
                            description: Containers, merged by name.
                            items:
                              properties:
                                name:
                                  description: The name of the operator's container, to change it, or of a sidecar.
                                  maxLength: 63
                                  type: string
                                image:
                                  type: string
                                  description: The container's image.
                                command:
                                  items:
                                    type: string
                                  type: array
                                  description: A sidecar's command.
                                args:
                                  items:
                                    type: string
                                  type: array
                                  description: A sidecar's arguments.
                              required:
                              - name
                              type: object
                              x-kubernetes-preserve-unknown-fields: true
                            maxItems: 16
                            type: array
                        type: object
                        default: {}
                        description: Any field of a pod's spec, such as nodeSelector or tolerations.
                        x-kubernetes-preserve-unknown-fields: true
                    type: object
                    x-kubernetes-validations:
                    - message: the gateway container's command and args cannot be set
                      rule: self.spec.containers.all(c, c.name != 'gateway' || !(has(c.command) || has(c.args)))
                    - message: a container must be named gateway, or be a sidecar with an image
                      rule: self.spec.containers.all(c, c.name == 'gateway' || has(c.image))
                    description: A pod template merged over that of the gateway, whose container is named `gateway`.
                type: object
                default: {}
                description: The gateway's pod. Changing it restarts the gateway and no engine.
            required:
            - model
            type: object
            x-kubernetes-validations:
            - message: pipelineParallelSize must be a multiple of hostsPerEngine, because tensor-parallel ranks stay on one
                host
              rule: self.hostsPerEngine < 1 || self.pipelineParallelSize % self.hostsPerEngine == 0
          status:
            description: What the operator last saw.
            properties:
              observedGeneration:
                type: integer
                description: The generation of the spec that the operator last acted on.
              url:
                type: string
                description: The fleet's URL inside the Kubernetes cluster.
              version:
                type: integer
                description: The latest published version; the manifest's model is 0. Unset until the fleet has served.
              replicas:
                default: 0
                description: Policy engines that have pods.
                type: integer
              readyReplicas:
                default: 0
                description: Policy engines that are serving.
                type: integer
              selector:
                type: string
                description: The label selector of the policy's pods, for a HorizontalPodAutoscaler.
              pools:
                default: []
                description: Each pool's engines.
                items:
                  properties:
                    name:
                      description: The pool's name.
                      type: string
                    replicas:
                      description: Engines that have pods.
                      type: integer
                    readyReplicas:
                      description: Engines that are serving.
                      type: integer
                    updatedReplicas:
                      description: Engines whose pods have the current settings.
                      type: integer
                  required:
                  - name
                  - replicas
                  - readyReplicas
                  - updatedReplicas
                  type: object
                type: array
              defaultImages:
                default: {}
                description: The image for each device where the spec names none, fixed when the fleet was created.
                type: object
                additionalProperties:
                  type: string
              conditions:
                default: []
                description: Ready, Available and Stalled.
                items:
                  properties:
                    type:
                      description: 'Ready: every engine that the spec asks for is serving with its settings. Available: the
                        policy can sample. Stalled: something must be fixed.'
                      type: string
                    status:
                      description: Whether the condition holds.
                      enum:
                      - 'True'
                      - 'False'
                      - Unknown
                      type: string
                    reason:
                      description: The cause, in one word.
                      type: string
                    message:
                      description: The cause, in full.
                      type: string
                    observedGeneration:
                      description: The generation of the spec that this describes.
                      type: integer
                    lastTransitionTime:
                      description: When `status` last changed.
                      type: string
                  required:
                  - type
                  - status
                  - reason
                  - message
                  - observedGeneration
                  - lastTransitionTime
                  type: object
                type: array
                x-kubernetes-list-type: map
                x-kubernetes-list-map-keys:
                - type
            type: object
        required:
        - spec
        type: object
        x-kubernetes-validations:
        - rule: '!has(oldSelf.status) || !has(oldSelf.status.version) || (has(self.spec.model) == has(oldSelf.spec.model)
            && (!has(self.spec.model) || self.spec.model == oldSelf.spec.model))'
          message: 'cannot change once the fleet has served: the stored weights depend on it; create another RolloutCluster'
          fieldPath: .spec.model
        - rule: '!has(oldSelf.status) || !has(oldSelf.status.version) || (has(self.spec.engineArgs.revision) == has(oldSelf.spec.engineArgs.revision)
            && (!has(self.spec.engineArgs.revision) || self.spec.engineArgs.revision == oldSelf.spec.engineArgs.revision))'
          message: 'cannot change once the fleet has served: the stored weights depend on it; create another RolloutCluster'
          fieldPath: .spec.engineArgs.revision
        - rule: '!has(oldSelf.status) || !has(oldSelf.status.version) || (has(self.spec.engineArgs.dtype) == has(oldSelf.spec.engineArgs.dtype)
            && (!has(self.spec.engineArgs.dtype) || self.spec.engineArgs.dtype == oldSelf.spec.engineArgs.dtype))'
          message: 'cannot change once the fleet has served: the stored weights depend on it; create another RolloutCluster'
          fieldPath: .spec.engineArgs.dtype
        - rule: '!has(oldSelf.status) || !has(oldSelf.status.version) || (has(self.spec.weightStore.url) == has(oldSelf.spec.weightStore.url)
            && (!has(self.spec.weightStore.url) || self.spec.weightStore.url == oldSelf.spec.weightStore.url))'
          message: 'cannot change once the fleet has served: the stored weights would be left behind'
          fieldPath: .spec.weightStore.url
        - rule: '!has(oldSelf.status) || !has(oldSelf.status.version) || (has(self.spec.weightStore.existingClaim) == has(oldSelf.spec.weightStore.existingClaim)
            && (!has(self.spec.weightStore.existingClaim) || self.spec.weightStore.existingClaim == oldSelf.spec.weightStore.existingClaim))'
          message: 'cannot change once the fleet has served: the stored weights would be left behind'
          fieldPath: .spec.weightStore.existingClaim
        - rule: '!has(oldSelf.status) || !has(oldSelf.status.version) || (has(self.spec.weightStore.storageClassName) == has(oldSelf.spec.weightStore.storageClassName)
            && (!has(self.spec.weightStore.storageClassName) || self.spec.weightStore.storageClassName == oldSelf.spec.weightStore.storageClassName))'
          message: 'cannot change once the fleet has served: the stored weights would be left behind'
          fieldPath: .spec.weightStore.storageClassName
        - rule: '!has(oldSelf.status) || !has(oldSelf.status.version) || (!has(oldSelf.spec.lora) || (has(self.spec.lora)
            && self.spec.lora.maxRank >= oldSelf.spec.lora.maxRank))'
          message: 'cannot be removed or given a lower maxRank once the fleet has served: stored adapters need it'
          fieldPath: .spec.lora
