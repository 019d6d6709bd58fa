apiVersion: apps/v1
kind: Deployment
metadata:
  name: coldrank-learner
spec:
  replicas: 1
  strategy: {type: Recreate}  # a MODELS folder has one learner
  selector:
    matchLabels: {app.kubernetes.io/component: learner}
  template:
    metadata:
      labels: {app.kubernetes.io/component: learner}
    spec:
      initContainers:
        - name: wait-for-run  # and meanwhile, a place to copy it to
          image: coldrank-train
          command:
            - sh
            - -c
            - |
              if [ ! -w /shared ]; then
                echo "User 10001 cannot write to /shared, since this storage class ignores fsGroup. See docs/kubernetes.md" >&2
                exit 1
              fi
              until [ -d /shared/run ]; do sleep 1; done
          securityContext: &confined
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: shared, mountPath: /shared}
      containers:
        - name: learner
          image: coldrank-train
          args: [learn, /shared/run, --output, /shared/models]
          env:
            - {name: HOME, value: /tmp}
            - name: REDIS_PASSWORD
              valueFrom:
                secretKeyRef: {name: coldrank, key: redis-password}
            - {name: COLDRANK_STATE, value: "redis://:$(REDIS_PASSWORD)@coldrank-redis:6379"}
          resources:
            requests: {cpu: "1", memory: 4Gi}
            limits: {memory: 4Gi}
          securityContext: *confined
          volumeMounts:
            - {name: shared, mountPath: /shared}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: shared
          persistentVolumeClaim: {claimName: coldrank-shared}
        - {name: tmp, emptyDir: {}}
