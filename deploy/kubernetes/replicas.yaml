# Replicas are interchangeable. A StatefulSet is used only so that a replacement pod mounts the same journal volume.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: rulewood
spec:
  replicas: 2
  serviceName: rulewood-replicas
  podManagementPolicy: Parallel
  persistentVolumeClaimRetentionPolicy: {whenDeleted: Retain, whenScaled: Retain}
  template:
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 60
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch  # Otherwise each mount makes the journal files group-accessible.
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: rulewood}
      containers:
        - name: rulewood
          image: rulewood
          args:
            - serve
            - --host=0.0.0.0
            - --workers=2
            - --tokens=/run/secrets/tokens.toml
            - --tls-cert=/run/tls/tls.crt
            - --tls-key=/run/tls/tls.key
          env:
            - {name: RULEWOOD_STORE_FILE, value: /run/secrets/store-url}
            - {name: RULEWOOD_THREADS, value: "2"}  # The default is the node's core count.
          ports:
            - {name: grpc, containerPort: 50051}
            - {name: https, containerPort: 8080}
          startupProbe:
            httpGet: {path: /v2/health/live, port: https, scheme: HTTPS}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 90
          readinessProbe:
            httpGet: {path: /v2/health/ready, port: https, scheme: HTTPS}
            periodSeconds: 5
            timeoutSeconds: 3
          livenessProbe:
            httpGet: {path: /v2/health/live, port: https, scheme: HTTPS}
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            preStop:  # Requests arrive until the endpoint removal has propagated to every node.
              exec: {command: [sleep, "10"]}
          resources:
            requests: {cpu: "2", memory: 1Gi}
            limits: {memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: journal, mountPath: /var/lib/rulewood}
            - {name: scratch, mountPath: /tmp}
            - {name: secrets, mountPath: /run/secrets, readOnly: true}
            - {name: tls, mountPath: /run/tls, readOnly: true}
      volumes:
        - {name: scratch, emptyDir: {}}
        - {name: secrets, secret: {secretName: rulewood}}
        - {name: tls, secret: {secretName: rulewood-tls}}
  volumeClaimTemplates:
    - metadata:
        name: journal
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 10Gi}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: rulewood
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: rulewood}
