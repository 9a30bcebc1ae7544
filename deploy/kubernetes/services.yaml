apiVersion: v1
kind: Service
metadata:
  name: rulewood
spec:
  ports:
    - {name: grpc, port: 50051, targetPort: grpc}
    - {name: https, port: 8080, targetPort: https}
---
# Headless Service that resolves to every ready replica, for Prometheus and client-side gRPC load balancing.
apiVersion: v1
kind: Service
metadata:
  name: rulewood-replicas
spec:
  clusterIP: None
  ports:
    - {name: grpc, port: 50051, targetPort: grpc}
    - {name: https, port: 8080, targetPort: https}
