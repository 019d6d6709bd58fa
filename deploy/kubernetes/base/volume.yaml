# run/ is what the learner starts from, and models/ is the MODELS folder.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: coldrank-shared
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 20Gi}
