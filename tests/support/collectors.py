"""An OTLP receiver."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc


class Collector(trace_service_pb2_grpc.TraceServiceServicer):
    def __init__(self, keep):
        self._keep, self.count, self.spans = keep, 0, []

    def Export(self, request, context):
        for batch in request.resource_spans:
            (service,) = (
                a.value.string_value for a in batch.resource.attributes if a.key == "service.name"
            )
            for scope in batch.scope_spans:
                self.count += len(scope.spans)
                self.spans += [(service, span) for span in scope.spans if self._keep]
        return trace_service_pb2.ExportTraceServiceResponse()


@contextmanager
def collector(keep=True):
    server, receiver = grpc.server(ThreadPoolExecutor(1)), Collector(keep)
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(receiver, server)
    receiver.url = f"http://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    try:
        yield receiver
    finally:
        server.stop(None)
