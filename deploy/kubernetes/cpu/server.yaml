apiVersion: apps/v1
kind: Deployment
metadata:
  name: coldrank-server
spec:
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  template:
    spec:
      tolerations: null
      containers:
        - name: server
          image: coldrank-cpu
          env:
            - {name: COLDRANK_DEVICE, value: cpu}
          resources:
            requests: {nvidia.com/gpu: null}
            limits: {nvidia.com/gpu: null}
