# Times all-reduce on two pods with eight GPUs each. It needs no operator.
#   kubectl create secret generic allhands-bench --from-literal=secret="$(openssl rand -hex 16)"
#   kubectl apply -f examples/cluster/kubernetes.yaml
#   kubectl logs -f -l job-name=allhands-bench,batch.kubernetes.io/job-completion-index=0
apiVersion: v1
kind: Service
metadata:
  name: allhands-bench
spec:
  # Gives pod 0 the name allhands-bench-0.allhands-bench.
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    job-name: allhands-bench
---
apiVersion: batch/v1
kind: Job
metadata:
  name: allhands-bench
spec:
  completionMode: Indexed
  # Both are the number of pods, as is WORLD_SIZE.
  completions: 2
  parallelism: 2
  backoffLimit: 0
  activeDeadlineSeconds: 900
  template:
    spec:
      subdomain: allhands-bench
      restartPolicy: Never
      containers:
        - name: bench
          # Any image with the allhands command. For RDMA it also needs libibverbs and its providers.
          image: registry.example.com/allhands:latest
          command: [allhands, bench, all_reduce, -b, "8", -e, 8g, -f, "2", -g, "8"]
          env:
            - name: RANK
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
            - name: WORLD_SIZE
              value: "2"
            - name: NCCL_COMM_ID
              value: allhands-bench-0.allhands-bench:29400
            # Waits about eight minutes for pod 0, which may still be pulling its image.
            - name: NCCL_SOCKET_RETRY_CNT
              value: "100"
            - name: ALLHANDS_SECRET
              valueFrom:
                secretKeyRef:
                  name: allhands-bench
                  key: secret
          resources:
            limits:
              nvidia.com/gpu: 8
              # For RDMA, also the resource of the cluster's device plugin, such as rdma/hca: 1.
          securityContext:
            capabilities:
              # Lets RDMA lock memory.
              add: [IPC_LOCK]
