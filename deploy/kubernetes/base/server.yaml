apiVersion: apps/v1
kind: Deployment
metadata:
  name: coldrank-server
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}  # a surge would wait for a spare GPU
  selector:
    matchLabels: {app.kubernetes.io/component: server}
  template:
    metadata:
      labels: {app.kubernetes.io/component: server}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8000", prometheus.io/path: /metrics}
    spec:
      terminationGracePeriodSeconds: 40  # COLDRANK_DRAIN_S, and then up to 20 s for open requests
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/component: server}
      containers:
        - name: server
          image: coldrank-cuda
          args: [serve, /shared/models]
          env:
            - {name: COLDRANK_HOST, value: 0.0.0.0}
            - {name: COLDRANK_PORT, value: "8000"}
            - {name: COLDRANK_DEVICE, value: cuda}
            - {name: COLDRANK_DRAIN_S, value: "10"}  # it goes on answering while the Service forgets the pod
            - name: COLDRANK_TOKEN
              valueFrom:
                secretKeyRef: {name: coldrank, key: token}
            - name: COLDRANK_SCORE_TOKEN
              valueFrom:
                secretKeyRef: {name: coldrank, key: score-token, optional: true}
            - name: REDIS_PASSWORD
              valueFrom:
                secretKeyRef: {name: coldrank, key: redis-password}
            - {name: COLDRANK_STATE, value: "redis://:$(REDIS_PASSWORD)@coldrank-redis:6379"}
          ports:
            - {name: http, containerPort: 8000}
          startupProbe:  # the port opens once a model is warm, and the first one has to be published
            httpGet: {path: /readyz, port: http}
            periodSeconds: 2
            failureThreshold: 300
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
            timeoutSeconds: 3
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            requests: {cpu: "2", memory: 4Gi, nvidia.com/gpu: 1}
            limits: {cpu: "2", memory: 4Gi, nvidia.com/gpu: 1}  # the server counts its threads from the CPU limit
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: shared, mountPath: /shared, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: shared
          persistentVolumeClaim: {claimName: coldrank-shared}
        - {name: tmp, emptyDir: {}}  # holds the copy of the bundle that is served, and of the next one during a swap
---
apiVersion: v1
kind: Service
metadata:
  name: coldrank
spec:
  selector: {app.kubernetes.io/component: server}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: coldrank-server
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/component: server}
