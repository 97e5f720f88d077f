#!/bin/sh
# Usage: generate_stubs.sh VENV OUT_DIR
# VENV holds the oldest supported protobuf: newer stubs would not import on it.
set -eu
bin=$(cd "$1/bin" && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

PATH="$bin:$PATH" "$bin/python" -m grpc_tools.protoc -I proto \
    --python_out="$scratch" --grpc_python_out="$scratch" \
    --mypy_out="quiet:$scratch" --mypy_grpc_out="quiet:$scratch" \
    maskd/v1/maskd.proto

# protoc names modules after the proto's path, but the stubs ship inside the client.
mkdir -p "$2"
for file in "$scratch"/maskd/v1/*; do
    sed -e 's/^from maskd\.v1 import/from maskd_client._wire.proto import/' \
        -e 's/maskd\.v1\.maskd_pb2/maskd_client._wire.proto.maskd_pb2/g' \
        "$file" >"$2/$(basename "$file")"
done
echo '"""Generated from proto/maskd/v1 by `make proto`."""' >"$2/__init__.py"
