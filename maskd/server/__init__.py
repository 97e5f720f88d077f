"""The process that speaks gRPC. It loads no grammar library."""
