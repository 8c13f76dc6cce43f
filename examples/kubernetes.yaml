# Two pods of eight GPUs each. The Service gives the first pod the name train-0.train.
apiVersion: v1
kind: Service
metadata:
  name: train
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {batch.kubernetes.io/job-name: train}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  backoffLimit: 6  # a crash fails every pod, so this is three crashes
  podFailurePolicy:
    rules:
      - action: Ignore  # the pod that was evicted
        onPodConditions: [{type: DisruptionTarget, status: "True"}]
      - action: Ignore  # the other pods, which saved and stopped with it
        onExitCodes: {operator: In, values: [75]}
  template:
    spec:
      subdomain: train
      restartPolicy: Never
      terminationGracePeriodSeconds: 120
      containers:
        - name: train
          image: my-image
          command: [safestep, run, torchrun]
          args:
            - --nnodes=2
            - --nproc-per-node=8
            - --node-rank=$(NODE_RANK)
            - --master-addr=train-0.train
            - --shutdown-timeout=110
            - train.py
          env:
            - {name: SAFESTEP_RECOVER, value: "1"}
            - name: NODE_RANK
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
          resources:
            limits: {nvidia.com/gpu: 8}
          workingDir: /work
          volumeMounts:
            - {name: work, mountPath: /work}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: work
          persistentVolumeClaim: {claimName: train}
        - name: shm
          emptyDir: {medium: Memory}
