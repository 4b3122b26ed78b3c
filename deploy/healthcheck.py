"""A container's health check: gRPC health where there is a port for it, else the metrics page."""

import os
import sys
from http.client import HTTPConnection

SECONDS = 5.0


def is_serving(address: str) -> bool:
    import grpc
    from grpc_health.v1 import health_pb2, health_pb2_grpc

    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        request = health_pb2.HealthCheckRequest(service="millpond.v1.Replay")
        answer = health_pb2_grpc.HealthStub(channel).Check(request, timeout=SECONDS)
    return bool(answer.status == answer.SERVING)


def has_metrics(address: str) -> bool:
    page = HTTPConnection(address, timeout=SECONDS)
    page.request("GET", "/metrics")
    return page.getresponse().status == 200


def main() -> None:
    health = os.environ.get("MILLPOND_HEALTH")
    port = (health or os.environ["MILLPOND_METRICS"]).rpartition(":")[2]
    sys.exit(0 if (is_serving if health else has_metrics)(f"127.0.0.1:{port}") else 1)


if __name__ == "__main__":
    main()
