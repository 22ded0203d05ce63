# kubectl apply -f cluster/rayjob.yaml    For KubeRay 1.6 or later. Replace each YOUR_… first.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: keblm
spec:
  entrypoint: >-
    keblm run keblm-ray/jobs/paper.yaml --out s3://YOUR_BUCKET/runs/paper
    sources.umls.path=s3://YOUR_BUCKET/sources/umls/META
    sources.pubchem.path=s3://YOUR_BUCKET/sources/pubchem
    sources.msi.path=s3://YOUR_BUCKET/sources/msi
    sources.pubmed.path=s3://YOUR_BUCKET/sources/pubmed
  backoffLimit: 0 # KubeRay would try a mistake in the recipe again too, each time on a new cluster.
  shutdownAfterJobFinishes: true
  submitterPodTemplate: # KubeRay's own would lack the registry's secret.
    spec:
      restartPolicy: Never
      imagePullSecrets: &registry [{name: YOUR_REGISTRY_SECRET}]
      containers:
        - name: submitter
          image: &image YOUR_REGISTRY/keblm-ray:0.1.0
          resources: {limits: {cpu: "1", memory: 1Gi}}
  rayClusterSpec:
    rayVersion: 2.61.0
    authOptions: {mode: token}
    enableInTreeAutoscaling: true
    autoscalerOptions: {version: v2, idleTimeoutSeconds: 300}
    headGroupSpec: # Runs the driver. Without CPUs, it gets no tasks and no workers.
      serviceType: ClusterIP
      rayStartParams: {num-cpus: "0"}
      template:
        spec:
          imagePullSecrets: *registry
          containers:
            - name: ray
              image: *image
              envFrom: &credentials [{secretRef: {name: YOUR_STORE_SECRET}}]
              resources: {limits: {cpu: "8", memory: 32Gi}}
    workerGroupSpecs:
      - groupName: data # Prepares and tokenizes.
        replicas: 1
        minReplicas: 1
        maxReplicas: 4
        rayStartParams: {}
        template:
          spec:
            imagePullSecrets: *registry
            containers:
              - name: ray
                image: *image
                envFrom: *credentials
                resources: {limits: {cpu: "30", memory: 110Gi}}
      - groupName: gpu # Without CPUs, or the autoscaler would rent it to parse files.
        replicas: 0
        minReplicas: 0
        maxReplicas: 1
        rayStartParams: {num-cpus: "0"}
        template:
          spec:
            imagePullSecrets: *registry
            nodeSelector: {YOUR_SPOT_LABEL: YOUR_SPOT_VALUE}
            tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
            containers:
              - name: ray
                image: *image
                envFrom: *credentials
                resources: {limits: {cpu: "64", memory: 512Gi, nvidia.com/gpu: "8"}}
