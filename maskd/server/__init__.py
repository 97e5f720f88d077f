"""The daemon's main process. It speaks gRPC, and loads no grammar library that could crash it."""
