"""ONNX files: from nodes to protobuf and back. Importing this folder needs the extra `onnx`."""

try:
    import onnx  # noqa: F401
except ImportError as error:
    raise ImportError(
        "ONNX files need the package onnx. Install it with: pip install 'nbtensor[onnx]'"
    ) from error
